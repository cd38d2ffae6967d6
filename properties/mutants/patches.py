"""Faults inside our real Triton and TileLang kernels. Each is applied to a copy of the source."""

import tomllib
from collections.abc import Iterator
from importlib import resources
from typing import Any, NamedTuple

from sparsecheck.spec.operators import OPERATORS

LANGUAGES = ("triton", "tilelang")


class Patch(NamedTuple):
    name: str  # the language, any operator but nsa, and the table's name
    language: str
    kind: str
    mistake: str  # what the kernel now computes, in a few plain words
    file: str
    old: str  # occurs exactly once in the file
    new: str
    # Model-labelled: a right diagnosis holds one of these. Empty if none is precise enough.
    causes: list[str]
    op: str = "nsa"
    simulates: bool = False  # it is in mask1d's other kernel


def _read(name: str) -> dict[str, Any]:
    return tomllib.loads(resources.files(__package__).joinpath(f"{name}.toml").read_text("utf-8"))


def _patches() -> Iterator[Patch]:
    """NSA's are in a file for each language, and the others in one for each operator."""
    for language in LANGUAGES:
        for name, fields in _read(language).items():
            yield Patch(f"{language}-{name}", language, **fields)
    for op in list(OPERATORS)[1:]:
        for language, tables in _read(op).items():
            for name, fields in tables.items():
                yield Patch(f"{language}-{op}-{name}", language, op=op, **fields)


PATCHES = tuple(_patches())
