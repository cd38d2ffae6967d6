"""Faults inside our real Triton and TileLang kernels. Each is applied to a copy of the source."""

import itertools
import tomllib
from collections.abc import Iterator
from importlib import resources
from typing import NamedTuple

from sparsecheck.spec.operators import OPERATORS

LANGUAGES = ("triton", "tilelang")
TUNED = "tuned"  # the set that the diagnosis has been fitted to


class Patch(NamedTuple):
    name: str  # the language, any operator but nsa, and the table's name; or a set and a table
    language: str
    kind: str
    mistake: str  # what the kernel now computes, in a few plain words
    file: str
    old: str  # occurs exactly once in the file
    new: str
    causes: list[str]  # model-labelled: the ids of those that compute what it does, if any
    op: str = "nsa"
    simulates: bool = False  # it is in mask1d's other kernel
    plain_softmax: bool = False  # a mistake of the usual online softmax, which is put in first
    of_set: str = TUNED


def _patches() -> Iterator[Patch]:
    """Each language has a folder, with a file for each operator."""
    for op, language in itertools.product(OPERATORS, LANGUAGES):
        file = resources.files(__package__).joinpath(language, f"{op}.toml")
        prefix = language if op == "nsa" else f"{language}-{op}"
        for name, fields in tomllib.loads(file.read_text("utf-8")).items():
            yield Patch(f"{prefix}-{name}", language, op=op, **fields)


def patches_of_set(name: str, text: str) -> Iterator[Patch]:
    """One file, whose tables each name their `language`, and their `op` if it is not nsa."""
    for table, fields in tomllib.loads(text).items():
        yield Patch(f"{name}-{table}", of_set=name, **fields)


def _sets() -> Iterator[Patch]:
    """Each file beside this module is a set, which is scored apart."""
    for file in sorted(resources.files(__package__).iterdir(), key=lambda file: file.name):
        if file.name.endswith(".toml"):
            yield from patches_of_set(file.name.removesuffix(".toml"), file.read_text("utf-8"))


PATCHES = (*_patches(), *_sets())
