"""The case file: a recipe and its kernel as small, versioned JSON."""

import json
import os
from dataclasses import MISSING, asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from sparsecheck.files.digests import digest_of, version_1_digest
from sparsecheck.files.text import decode
from sparsecheck.recipes.build import build_case
from sparsecheck.recipes.domain import KNOB
from sparsecheck.recipes.encoding import Encoding
from sparsecheck.recipes.kernel import KernelRef
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.recipes.stored_tensors import recipe_holding
from sparsecheck.spec.case import Case
from sparsecheck.spec.conventions import Conventions
from sparsecheck.spec.errors import InputError, invalid, require_choice, require_integer
from sparsecheck.spec.operators import OPERATORS

FORMAT = "sparsecheck-case"
VERSION = 3  # a file without an origin is still written as version 2
_KEYS = ("format", "version", "op", "kernel", "finding", "launches", "relation", "sha256", "recipe")


@dataclass(frozen=True)
class Origin:
    """The call of a live model that a case was taken from."""

    module: str
    step: int
    rank: int | None = None
    part: str = ""  # of the call, if not all of it was taken

    def __post_init__(self) -> None:
        object.__setattr__(self, "step", require_integer("origin.step", _word(self.step), 0))
        if self.rank is not None:
            object.__setattr__(self, "rank", require_integer("origin.rank", _word(self.rank), 0))

    @property
    def when(self) -> str:
        return f"at step {self.step}" + f" on rank {self.rank}" * (self.rank is not None)

    def __str__(self) -> str:
        return f"{self.module} {self.when}" + f" ({self.part})" * bool(self.part)


@dataclass(frozen=True)
class SavedCase:
    kernel: KernelRef
    recipe: Recipe
    finding: str = ""
    launches: int = 1  # how many it takes to show a flaky failure
    relation: str | None = None  # the property that failed, if the oracle saw nothing
    origin: Origin | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "kernel", replace(self.kernel, op=self.recipe.op))


def format_case(saved: SavedCase) -> str:
    digest = digest_of(build_case(saved.recipe))
    kernel, recipe = asdict(saved.kernel), asdict(saved.recipe)
    del kernel["op"]
    values = (
        FORMAT,
        VERSION if saved.origin else 2,
        recipe.pop("op"),
        kernel,
        saved.finding,
        saved.launches,
        saved.relation,
        digest,
        recipe,
    )
    *head, last = zip(_KEYS, values, strict=True)  # stored tensors are too long to read past
    origin = [("origin", asdict(saved.origin))] if saved.origin else []
    return json.dumps(dict([*head, *origin, last]), indent=2) + "\n"


def save_case(case: Case, path: str | os.PathLike[str]) -> None:
    """Save a case made of your own tensors, for `sparsecheck replay CASE_FILE KERNEL`."""
    if not isinstance(case, Case):
        raise invalid("case", case, "a sparsecheck.Case, as Case.of returns")
    Path(path).write_text(format_case(SavedCase(KernelRef(""), recipe_holding(case))), "utf-8")


def read_case(path: Path) -> SavedCase:
    try:
        return parse_case(path.read_bytes(), path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def parse_case(raw: bytes, path: Path) -> SavedCase:
    try:
        return _parse(json.loads(decode(raw), object_pairs_hook=_lower_case_keys))
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not a JSON case file: {error}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _lower_case_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        name = key if key.startswith(KNOB) else key.strip().lower()  # a knob's case matters
        if name in found and found[name] != value:
            raise InputError(f"the key {key!r} is given twice, with different values")
        found[name] = value
    return found


def _parse(document: Any) -> SavedCase:
    name = document.get("format") if isinstance(document, dict) else None
    if _word(name) != FORMAT:
        raise invalid("format", name, repr(FORMAT))
    version = require_integer("version", _word(document.get("version")), 1)
    if version > VERSION:
        expected = f"at most {VERSION}: this {FORMAT} file needs a newer sparsecheck"
        raise invalid("version", document["version"], expected)
    for key in document:
        require_choice("a key of the file", key, (*_KEYS, "origin"))
    op = _word(document.get("op"))
    require_choice("op", op, OPERATORS)

    stored = _words(_section("recipe", document.get("recipe"), Recipe))
    for key, kind in (("encoding", Encoding), ("conventions", Conventions)):
        section = _words(_section(key, stored.get(key, {}), kind))
        if "pad" in section:
            section["pad"] = str(section["pad"])
        stored[key] = kind(**section)
    recipe = Recipe(**stored | {"op": op})
    digest = document.get("sha256")
    if digest is not None and str(digest).strip().lower() != _digest_in(version, recipe):
        raise InputError(
            "the recipe does not give the tensors that sha256 records. "
            "If you edited the recipe, delete the sha256 key"
        )
    origin = document.get("origin")
    return SavedCase(
        _kernel(document.get("kernel")),
        recipe,
        str(document.get("finding") or ""),
        require_integer("launches", _word(document.get("launches", 1)), 1),
        _word(document.get("relation")),
        None if origin is None else Origin(**_section("origin", origin, Origin)),
    )


def _digest_in(version: int, recipe: Recipe) -> str:
    return version_1_digest(recipe) if version == 1 else digest_of(build_case(recipe))


def _kernel(stored: Any) -> KernelRef:
    section = _section("kernel", stored, KernelRef)
    if not isinstance(section["name"], str):
        raise invalid("kernel.name", section["name"], "text")
    for key in ("domain", "conventions"):
        if not isinstance(section.get(key, {}), dict):
            raise invalid(f"kernel.{key}", section[key], "an object")
    return KernelRef(**{**section, "like": _word(section.get("like"))})


def _section(name: str, stored: Any, kind: Any) -> dict[str, Any]:
    if not isinstance(stored, dict):
        raise invalid(name, stored, "an object")
    for key in stored:
        require_choice(f"a key of {name}", key, [field.name for field in fields(kind)])
    for field in fields(kind):
        is_required = field.default is MISSING and field.default_factory is MISSING
        if is_required and field.name not in stored:
            raise InputError(f"{name}.{field.name} is missing")
    return stored


def _words(section: dict[str, Any]) -> dict[str, Any]:
    is_text = ("knobs", "tensors")  # their letter case matters
    return {key: value if key in is_text else _word(value) for key, value in section.items()}


def _word(value: Any) -> Any:
    """Undo what editors and other JSON writers do: letter case, stray spaces, 16.0 for 16."""
    if isinstance(value, list):
        return [_word(item) for item in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, str):
        return value
    return value.strip() if ":" in value else value.strip().lower()  # a function's case matters
