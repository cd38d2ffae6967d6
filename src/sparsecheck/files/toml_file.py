"""Read TOML as editors save it."""

import tomllib
from pathlib import Path
from typing import Any

from sparsecheck.files.text import read_text
from sparsecheck.spec.errors import InputError, invalid


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not a TOML file: {error}") from None


def lower_case_keys(table: dict[str, Any]) -> dict[str, Any]:
    lowered = {key.strip().lower().replace("-", "_"): value for key, value in table.items()}
    if len(lowered) < len(table):
        raise invalid("the keys", list(table), "each key once, in any letter case")
    return lowered
