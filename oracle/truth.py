"""What the oracle knows of a case."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from sparsecheck.oracle.blas import one_blas_thread
from sparsecheck.oracle.ranking import Ranking
from sparsecheck.spec.arrays import Floats, Integers
from sparsecheck.spec.portable import namespace

SIGMAS = 5.0  # an element's tolerance, in units of its expected rounding error


@dataclass(frozen=True)
class Truth:
    """Exact values and each element's expected rounding error, as `Problem.shape_of` says.

    The error is 0 where the answer is exact: rows that see no key, and keys that no row sees.
    It is infinite where any finite value may be right.
    """

    values: dict[str, Floats]
    sigmas: dict[str, Floats]
    scale_slope: Floats = field(default_factory=lambda: np.zeros(0))  # of out, by log(scale)
    multiplicity: float = np.inf  # the most tokens so alike that their errors agree, if known
    most_keys: int = 0  # that one query sees
    logit_range: float = 0.0  # the widest within one row
    ranking: Ranking | None = None  # by which `indices` are judged
    on_indices: Callable[[Integers], "Truth"] | None = None  # where later stages depend on them
    on_stages: Callable[[Mapping[str, Floats]], "Truth"] | None = None  # or on every result

    @property
    def traits(self) -> tuple[float, int, float]:
        return self.multiplicity, self.most_keys, self.logit_range

    def given(self, tensors: Mapping[str, Floats]) -> "Truth":
        """The truth that follows from a kernel's own earlier stages, where it has returned them."""
        with one_blas_thread(), np.errstate(under="ignore"):
            if self.on_stages:
                return self.on_stages(tensors)
            if self.on_indices is None or "indices" not in tensors:
                return self
            return self.on_indices(tensors["indices"].astype(np.int64))


class Piece(NamedTuple):
    """The truth of some rows of some tensors. Its arrays are [rows, ...], and may lie on a GPU."""

    rows: Integers | None  # on the host, counted as token × heads + head. None: whole tensors
    truth: Truth


def joined(pieces: Iterable[Piece], elements: int) -> Iterator[Piece]:
    """Neighbours of one kind, until their widest tensor has that many elements."""

    def kind(piece: Piece) -> object:
        return [(name, type(values)) for name, values in piece.truth.values.items()]

    for _, alike in itertools.groupby(pieces, kind):
        waiting, size = [], 0
        for piece in alike:
            waiting.append(piece)
            size += max(math.prod(values.shape) for values in piece.truth.values.values())
            if size >= elements:
                yield _one_of(waiting)
                waiting, size = [], 0
        if waiting:
            yield _one_of(waiting)


def _one_of(pieces: list[Piece]) -> Piece:
    if len(pieces) == 1:
        return pieces[0]

    def end_to_end(arrays: Iterable[Floats]) -> Floats:
        parts = list(arrays)
        whole: Floats = namespace(parts[0]).concatenate(parts)
        return whole

    rows, truths = zip(*pieces, strict=True)
    return Piece(
        np.concatenate(rows),
        Truth(
            {name: end_to_end(each.values[name] for each in truths) for name in truths[0].values},
            {name: end_to_end(each.sigmas[name] for each in truths) for name in truths[0].sigmas},
            end_to_end(each.scale_slope for each in truths),
            *map(max, zip(*(each.traits for each in truths), strict=True)),
        ),
    )
