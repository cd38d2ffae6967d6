"""Text as editors save it: UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""

import json
from pathlib import Path
from typing import TextIO


def decode(raw: bytes, errors: str = "strict") -> str:
    return raw.decode(json.detect_encoding(raw), errors)


def read_text(path: Path, errors: str = "strict") -> str:
    return decode(path.read_bytes(), errors)


def open_text(path: Path, errors: str = "strict") -> TextIO:
    """For results, which are too large to hold whole."""
    with path.open("rb") as file:
        return path.open(encoding=json.detect_encoding(file.read(4)), errors=errors)
