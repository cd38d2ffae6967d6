"""A problem holds all that decides the answer. Where its numbers lie is the layout's concern."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from sparsecheck.spec.arrays import Flags, Floats, Integers
from sparsecheck.spec.conventions import Conventions
from sparsecheck.spec.errors import invalid, require_choice
from sparsecheck.spec.precision import PRECISIONS, TF32, Precision
from sparsecheck.spec.sample import Sample
from sparsecheck.spec.span import Lengths, Span, spans
from sparsecheck.spec.tensors import OUTPUTS

Inputs = dict[str, NDArray[Any]]
USUAL_BLOCK = 64


@dataclass(frozen=True, eq=False, kw_only=True)
class Problem(ABC):
    """Sequences laid end to end, with values that `dtype` holds exactly."""

    q_lens: Lengths
    k_lens: Lengths
    dtype: str
    tile: int = USUAL_BLOCK  # keys in a block, unless a mask has its own size
    origins: Lengths = ()  # of each sequence: the places before its first key, which blocks count
    is_top_left: bool = False  # the first query sits at the first key, not the last at the last
    key_stride: int | None = None  # tokens that a key stands for
    query_offset: int | None = None  # the first query's token, in place of either alignment
    uses_tf32: bool = False

    def __post_init__(self) -> None:
        require_choice("dtype", self.dtype, PRECISIONS)
        if len(self.q_lens) != len(self.k_lens):
            raise invalid("k_lens", self.k_lens, f"as many lengths as q_lens, {len(self.q_lens)}")

    @abstractmethod
    def inputs(self) -> Inputs:
        """Its tensors, by their names as arguments. A selection of blocks is not among them."""

    def settings(self) -> dict[str, Any]:
        """Its other arguments."""
        return {}

    def under(self, conventions: Conventions) -> Self:
        """With the meaning that a kernel of those conventions gives it."""
        return replace(
            self,
            is_top_left=conventions.alignment == "top-left",
            uses_tf32=conventions.float32_matmul == "tf32",
        )

    @property
    def heads(self) -> int:
        return 1

    @property
    def kv_heads(self) -> int:
        return 1

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def head_dim(self) -> int:
        return 1

    @property
    def value_dim(self) -> int:
        return 1

    @property
    def queries(self) -> int:
        return sum(self.q_lens)

    @property
    def keys(self) -> int:
        return sum(self.k_lens)

    @property
    def block_size(self) -> int:
        return self.tile

    @property
    def longest(self) -> int:
        """The most keys of one sequence."""
        return max(self.k_lens, default=0)

    @property
    def most_blocks(self) -> int:
        return -(-self.longest // self.block_size)

    @property
    def precision(self) -> Precision:
        return TF32 if self.uses_tf32 and self.dtype == "float32" else PRECISIONS[self.dtype]

    def sequences(self) -> Iterator[Span]:
        placing = self.is_top_left, self.key_stride, self.query_offset
        return spans(self.q_lens, self.k_lens, self.origins, *placing)

    def rows_of(self, tensor: str) -> Lengths:
        """How many rows of a result each sequence has."""
        size = self.block_size
        return {
            "queries": self.q_lens,
            "keys": self.k_lens,
            "blocks": tuple(-(-length // size) for length in self.k_lens),
            "tiles": (self.most_blocks,) * len(self.q_lens),
            "one": (1,),
        }[OUTPUTS[tensor].rows]

    def shape_of(self, tensor: str, sample: Sample | None = None) -> tuple[int, ...]:
        """[rows, heads] or [rows, heads, columns] of a result, with the sequences end to end."""
        sizes = filter(None, (OUTPUTS[tensor].heads, OUTPUTS[tensor].columns))
        whole = sum(self.rows_of(tensor)), *(getattr(self, size) for size in sizes)
        return sample.shape_of(tensor, whole) if sample else whole

    def fixed_shape_of(self, tensor: str) -> tuple[int, ...] | None:
        """How a kernel shapes a result that is the same in every layout. None for any other."""
        return self.shape_of(tensor)[1:] if OUTPUTS[tensor].rows == "one" else None


@dataclass(frozen=True, eq=False, kw_only=True)
class Ranged(Problem):
    """Each row has a range of keys, counted from the first key of all."""

    starts: Integers = field(repr=False)  # [query tokens]
    ends: Integers = field(repr=False)

    def inputs(self) -> Inputs:
        return {"starts": self.starts, "ends": self.ends}

    def fixed_shape_of(self, tensor: str) -> tuple[int, ...]:
        rows, _, columns = self.shape_of(tensor)
        return rows, columns

    def in_range(self) -> Flags:
        """[query tokens, key tokens]"""
        keys = np.arange(self.keys)
        flags: Flags = (self.starts[:, None] <= keys) & (keys < self.ends[:, None])
        return flags


@dataclass(frozen=True, eq=False, kw_only=True)
class Indexer(Ranged):
    """A key's score is its scale times the weighted sum over heads of relu(q · k)."""

    q: Floats = field(repr=False)  # [query tokens, heads, D]
    k: Floats = field(repr=False)  # [key tokens, 1, D]
    weights: Floats = field(repr=False)  # [query tokens, heads]
    k_scale: Floats = field(repr=False)  # [key tokens]

    def inputs(self) -> Inputs:
        own = {"weights": self.weights, "k_scale": self.k_scale}
        return {"q": self.q, "k": self.k} | super().inputs() | own

    @property
    def heads(self) -> int:
        return int(self.q.shape[1])

    @property
    def head_dim(self) -> int:
        return int(self.q.shape[2])


@dataclass(frozen=True, eq=False, kw_only=True)
class TopK(Ranged):
    scores: Floats = field(repr=False)  # [query tokens, key tokens]
    top_k: int

    def inputs(self) -> Inputs:
        return super().inputs() | {"scores": self.scores}

    def settings(self) -> dict[str, Any]:
        return {"top_k": self.top_k}


@dataclass(frozen=True, eq=False, kw_only=True)
class Merge(Problem):
    """Attention over all keys, from its results over parts of them.

    A part with an infinite LSE is empty, and its out is dead memory.
    """

    partial_out: Floats = field(repr=False)  # [tokens, Hq, parts, Dv]
    partial_lse: Floats = field(repr=False)  # [tokens, Hq, parts]
    in_base_2: bool = False

    def inputs(self) -> Inputs:
        return {"partial_out": self.partial_out, "partial_lse": self.partial_lse}

    def settings(self) -> dict[str, Any]:
        return {"parts": self.partial_lse.shape[2]}

    def under(self, conventions: Conventions) -> Self:
        return replace(super().under(conventions), in_base_2=conventions.lse_base == "2")

    @property
    def heads(self) -> int:
        return int(self.partial_out.shape[1])

    @property
    def value_dim(self) -> int:
        return int(self.partial_out.shape[3])
