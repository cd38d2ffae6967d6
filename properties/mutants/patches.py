"""Faults inside our real Triton and TileLang kernels. Each is applied to a copy of the source."""

import itertools
import tomllib
from collections.abc import Iterator
from importlib import resources
from typing import NamedTuple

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


def _patches() -> Iterator[Patch]:
    """Each language has a folder, with a file for each operator."""
    for op, language in itertools.product(OPERATORS, LANGUAGES):
        file = resources.files(__package__).joinpath(language, f"{op}.toml")
        prefix = language if op == "nsa" else f"{language}-{op}"
        for name, fields in tomllib.loads(file.read_text("utf-8")).items():
            yield Patch(f"{prefix}-{name}", language, op=op, **fields)


PATCHES = tuple(_patches())
