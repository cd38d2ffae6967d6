"""Faults inside our real Triton and TileLang kernels. Each is applied to a copy of the source."""

import tomllib
from collections.abc import Iterator
from importlib import resources
from typing import NamedTuple

LANGUAGES = ("triton", "tilelang")


class Patch(NamedTuple):
    name: str  # the language, then the table's name in that language's file
    language: str
    kind: str
    mistake: str  # what the kernel now computes, in a few plain words
    file: str
    old: str  # occurs exactly once in the file
    new: str
    # Model-labelled: a right diagnosis holds one of these. Empty if none is precise enough.
    causes: list[str]


def _read(language: str) -> Iterator[Patch]:
    text = resources.files(__package__).joinpath(f"{language}.toml").read_text(encoding="utf-8")
    for name, fields in tomllib.loads(text).items():
        yield Patch(f"{language}-{name}", language, **fields)


PATCHES = tuple(patch for language in LANGUAGES for patch in _read(language))
