"""One key of a domain: what it means to a plan and a search, and how its values are read."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from sparsecheck.spec.arguments import LARGEST
from sparsecheck.spec.errors import invalid, one_of, require_positive, require_scale
from sparsecheck.spec.mods import name_of
from sparsecheck.spec.precision import PRECISIONS, canonical_dtype

Options = tuple[Any, ...]
_FLAG_WORDS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_REAL = re.compile(r"[+-]?(\d+\.?|\d*\.\d+)(e[+-]?\d+)?")
_RANGE = re.compile(r"(\d+)\.\.(\d+)(?::([1-9]\d*))?")


@dataclass(frozen=True)
class Key:
    """A feature picks a kernel's path, and a family only its numbers. Kernels tile a count."""

    name: str
    meaning: str
    default: Options
    words: Options = ()  # the legal values that are not sizes, plainest first
    kind: Literal["feature", "family", "size", "count", "function"] = "feature"
    usual: Any = None  # in a case that is about other keys; by default the plainest
    paired: bool = False  # a plan pairs two kinds of its sizes, like a feature's values
    needs: Mapping[str, Any] = field(default_factory=dict)  # other keys' values, for it to matter
    extremes: Options = ()  # values under which another key's fault may not show
    weight: int = 0  # more draws of the plainest value, or nearly every case would be extreme
    static: bool = False  # a kernel may be compiled for one value
    least: int = 1  # of its sizes
    is_real: bool = False  # it also takes any number
    phrase: str = ""  # for a case in one line, where "{}" is a value other than the plainest

    @property
    def has_sizes(self) -> bool:
        return self.kind in ("size", "count")

    def read(self, given: Any) -> Options:
        """Accept one value, a collection, or text such as "16,32" and "16..128:16"."""
        if isinstance(given, str):
            given = [part for part in given.split(",") if part.strip()]
        items = list(given) if isinstance(given, Iterable) else [given]
        values = {value for item in items for value in self._read_item(item)}
        if not values and self.name != "static":
            raise invalid(self.name, given, "at least one value")
        words = [word for word in self.words if word in values]
        return (*words, *sorted(values.difference(words)))

    def read_one(self, given: Any) -> Any:
        first, *others = self.read([given])
        if others:
            raise invalid(self.name, given, "one value")
        return first

    def _read_item(self, item: Any) -> Iterable[Any]:
        text = str(item).strip().lower()
        if self.kind == "function" and text != "none":
            return [name_of(self.name, item)]
        if self.is_real and _REAL.fullmatch(text):
            number = require_scale(float(text)) if self.name == "scale" else float(text)
            is_size = self.has_sizes and require_positive(self.name, number).is_integer()
            return [int(number) if is_size else number]
        if self.name == "dtype":
            return [canonical_dtype(item, allowed=PRECISIONS)]
        if True in self.words and text in _FLAG_WORDS:
            return [_FLAG_WORDS[text]]
        if text in self.words:
            return [text]
        if text == "all" and not self.has_sizes:
            return self.words
        if set(self.words) == {False, True}:
            raise invalid(self.name, item, "true or false")
        if not self.has_sizes:
            expected = one_of(format_options(self.words).split(","), text)
            raise invalid(self.name, item, expected + ", or a number" * self.is_real)
        bounds = _RANGE.fullmatch(f"{text}..{text}" if text.isdecimal() else text)
        if not bounds or not self.least <= int(bounds[1]) <= int(bounds[2]) <= LARGEST:
            words = "".join(f"{word}, " for word in self.words)
            expected = f"{words}a size from {self.least} to {LARGEST} or a range like 16..128"
            raise invalid(self.name, item, expected)
        return range(int(bounds[1]), int(bounds[2]) + 1, int(bounds[3] or 1))


def sizes(name: str, meaning: str, default: Iterable[Any], *names: str, **traits: Any) -> Key:
    traits.setdefault("kind", "size")
    return Key(name, meaning, (*names[:1], *default), names, static=True, **traits)


def counts(name: str, meaning: str, default: Iterable[Any], **traits: Any) -> Key:
    return sizes(name, meaning, default, kind="count", **traits)


def words(
    name: str, meaning: str, names: Iterable[Any], default: Options | None = None, **traits: Any
) -> Key:
    names = tuple(names)
    return Key(name, meaning, default or names, names, **traits)


def by_name(*keys: Key) -> dict[str, Key]:
    return {key.name: key for key in keys}


def read_knob(key: str, given: Any) -> Options:
    """Numbers, flags or words, in the order given. The first is the plainest."""
    if isinstance(given, str):
        given = [_literal(part.strip()) for part in given.split(",") if part.strip()]
    options = tuple(given) if isinstance(given, Iterable) else (given,)
    if not options or not all(isinstance(option, int | float | str) for option in options):
        raise invalid(key, given, "numbers, true or false, or words")
    return options


def _literal(text: str) -> Any:
    try:
        return json.loads(text.lower())
    except ValueError:
        return text


def format_options(options: Options) -> str:
    """The text that `Key.read` would read back."""
    sizes = [option for option in options if type(option) is int]
    others = (option for option in options if type(option) is not int)
    parts = [option if isinstance(option, str) else str(option).lower() for option in others]
    while sizes:
        step = sizes[1] - sizes[0] if len(sizes) > 1 else 0
        run = next((n for n, size in enumerate(sizes) if size != sizes[0] + n * step), len(sizes))
        run = run if run > 3 and step > 0 else 1
        last = f"..{sizes[run - 1]}" + (f":{step}" if step > 1 else "")
        parts.append(f"{sizes[0]}{last * (run > 1)}")
        sizes = sizes[run:]
    return ",".join(parts)
