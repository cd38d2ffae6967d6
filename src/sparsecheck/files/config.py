"""Defaults from `[tool.sparsecheck]`, in the nearest pyproject.toml."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sparsecheck.files.overrides import read_reference
from sparsecheck.files.text import read_text
from sparsecheck.files.toml_file import lower_case_keys, read_toml
from sparsecheck.spec.errors import InputError, invalid, require_choice, require_integer

VERSION = 1
KERNEL_KEYS = "kernels", "like", "domain", "convention"
_PATHS = "out", "known_failures", "wheelhouse", "cache"
_PLURALS = {"kernel": "kernels", "conventions": "convention", "ops": "op"}


def read_config(start: Path) -> dict[str, Any]:
    """Values by the names of the flags, with paths made relative to the working folder."""
    files = (folder / "pyproject.toml" for folder in (start, *start.parents))
    path = next((file for file in files if os.access(file, os.R_OK)), None)
    # Another tool's mistake in that file is none of our business.
    if path is None or "sparsecheck" not in read_text(path, errors="replace").lower():
        return {}
    document = read_toml(path)
    try:
        return _parse(_table(_table(document, "tool"), "sparsecheck"), path.parent)
    except InputError as error:
        raise InputError(f"{path}, [tool.sparsecheck]: {error}") from None


def _table(parent: dict[str, Any], name: str) -> dict[str, Any]:
    tables = [table for key, table in parent.items() if key.lower() == name]
    if not all(isinstance(table, dict) for table in tables):
        raise invalid(name, tables[0], "a table")
    return {key: value for table in tables for key, value in table.items()}


def _parse(table: dict[str, Any], folder: Path) -> dict[str, Any]:
    table = {_PLURALS.get(key, key): value for key, value in lower_case_keys(table).items()}
    if _integer("version", table.pop("version", VERSION), 1) > VERSION:
        raise InputError(f"version is above {VERSION}: this config needs a newer sparsecheck")
    values = {}
    for key, value in table.items():
        require_choice("a key", key, _READERS)
        values[key] = _READERS[key](key, value)
    for key in values.keys() & set(_PATHS):
        values[key] = os.path.relpath(folder / Path(values[key]).expanduser())
    for position, kernel in enumerate(values.get("kernels", ())):
        file, _, name = kernel.rpartition(":")
        if file.endswith(".py") and not Path(file).expanduser().is_absolute():
            values["kernels"][position] = f"{os.path.relpath(folder / file)}:{name}"
    _check_kernel_keys(values)
    return values


def _check_kernel_keys(values: dict[str, Any]) -> None:
    """Here, so that the error names the file."""
    if values.keys() & {"domain", "convention"}:
        read_reference("", None, values.get("domain"), values.get("convention"))


def _text(key: str, value: Any) -> str:
    if not isinstance(value, str):
        raise invalid(key, value, "text in quotes")
    return value.strip()


def _word(key: str, value: Any) -> str:
    return _text(key, value).lower()


def _texts(key: str, value: Any) -> list[str]:
    return [_text(key, item) for item in (value if isinstance(value, list) else [value])]


def _number(key: str, value: Any) -> float:
    try:
        return float(str(value))
    except ValueError:
        raise invalid(key, value, "a number") from None


def _integer(key: str, value: Any, minimum: int = 0) -> int:
    number = _number(key, value)
    return require_integer(key, int(number) if number.is_integer() else value, minimum)


def _flag(key: str, value: Any) -> bool:
    if str(value).strip().lower() not in ("true", "false"):
        raise invalid(key, value, "true or false")
    return str(value).strip().lower() == "true"


def _pairs(key: str, value: Any) -> list[str]:
    """A table, or a list of KEY=VALUE as on the command line."""
    if not isinstance(value, dict):
        return _texts(key, value)
    pairs = []
    for name, given in value.items():
        if isinstance(given, dict) and name.lower() in ("knob", "knobs", "backward"):
            pairs += [f"{name.lower().removesuffix('s')}.{pair}" for pair in _pairs(key, given)]
        else:
            pairs.append(
                f"{name}={','.join(map(str, given if isinstance(given, list) else [given]))}"
            )
    return pairs


_READERS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(("kernels", "op"), _texts),
    **dict.fromkeys(("domain", "convention"), _pairs),
    **dict.fromkeys(("like", "device", "profile", "package"), _word),
    **dict.fromkeys(_PATHS, _text),
    **dict.fromkeys(("budget", "max_time", "timeout", "compile_timeout", "confidence"), _number),
    **dict.fromkeys(("seed", "jobs"), _integer),
    **dict.fromkeys(("large", "require_gpu"), _flag),
}
