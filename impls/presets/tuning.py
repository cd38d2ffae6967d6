"""The settings of our tuned kernels that change their speed, and must not change their results."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

Choices = Mapping[str, int]  # some fields of `Tuning`, as a caller gives them
AS_TUNED: Choices = MappingProxyType({})


class Tuning(NamedTuple):
    """None leaves each kernel its own choice."""

    stages: int | None = None  # of the pipeline that loads keys ahead
    threads: int | None = None  # in a program
    specialize: int | None = None  # whether some warps only load; TileLang alone has it
