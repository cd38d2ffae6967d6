"""One attention problem with concrete values."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsecheck.spec.arguments import read_arguments
from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.cache import Cache
from sparsecheck.spec.conventions import Conventions
from sparsecheck.spec.errors import (
    invalid,
    require_choice,
    require_flag,
    require_integer,
    require_scale,
)
from sparsecheck.spec.operators import GRADIENTS, OPERATORS, OUTPUTS, Operator, read_op
from sparsecheck.spec.precision import PRECISIONS, TF32, Precision
from sparsecheck.spec.sample import Sample
from sparsecheck.spec.selection import Selection
from sparsecheck.spec.span import Span, spans
from sparsecheck.spec.styles import PLAIN, Rounding

Extras = dict[str, NDArray[Any]]
LAYOUTS = ("batched", "packed")
_FAMILIES = "gates", "sinks", "scores"  # options that only say how values were drawn


@dataclass(frozen=True, eq=False, kw_only=True)
class Case:
    """Sequences laid end to end, with values that `dtype` holds exactly.

    q: [query tokens, Hq, D]; k: [key tokens, Hkv, D]; v: [key tokens, Hkv, Dv];
    grad_out: [query tokens, Hq, Dv], or None for a forward-only case.
    `layout` and the fields after it say how a kernel receives it and never change the answer.
    """

    q: Floats = field(repr=False)
    k: Floats = field(repr=False)
    v: Floats = field(repr=False)
    grad_out: Floats | None = field(default=None, repr=False)
    selection: Selection = field(repr=False)
    q_lens: tuple[int, ...]
    k_lens: tuple[int, ...]
    dtype: str
    scale: float
    causal: bool = True
    conventions: Conventions = field(default_factory=Conventions)
    op: str = "nsa"
    extras: Extras = field(default_factory=dict, repr=False)  # the operator's other inputs
    options: dict[str, Any] = field(default_factory=dict)  # as `Recipe.option` gives them
    cache: Cache | None = None
    layout: str = "packed"
    strided: bool | str = False
    past_end: float = 0.0  # fills the memory around each tensor
    knobs: dict[str, Any] = field(default_factory=dict)
    copies: int = 1
    rounding: Rounding = PLAIN  # that of the kernel, which the oracle then follows
    sample: Sample | None = field(default=None, repr=False)  # None: all of it is judged

    @classmethod
    def of(cls, op: str, /, *, conventions: Conventions | None = None, **arguments: Any) -> "Case":
        """Copy the arguments of a call of any operator, as torch tensors or numpy arrays.

        They have the names under which an adapter gets them. docs/api.md gives their shapes.
        """
        op = read_op("op", op)
        conventions = Conventions() if conventions is None else conventions
        return cls(op=op, conventions=conventions, **read_arguments(op, arguments))

    @classmethod
    def from_nsa(
        cls,
        q: Any,
        k: Any,
        v: Any,
        block_indices: Any,
        *,
        block_size: int,
        scale: float | None = None,
        block_counts: Any = None,
        cu_seqlens: Any = None,
        causal: bool = True,
        grad_out: Any = None,
        conventions: Conventions | None = None,
    ) -> "Case":
        """Copy the arguments of an NSA call, as torch tensors or numpy arrays.

        q: [B, Tq, Hq, D]; k: [B, Tk, Hkv, D]; v: [B, Tk, Hkv, Dv]; grad_out: [B, Tq, Hq, Dv];
        block_indices: [B, Tq, Hkv, S]; block_counts: [B, Tq, Hkv] or one int.
        cu_seqlens: [sequences + 1], or a (queries, keys) pair of those. With it, B is 1 or absent.
        scale: D ** -0.5 by default.
        """
        return cls.of(
            "nsa",
            q=q,
            k=k,
            v=v,
            block_indices=block_indices,
            block_size=block_size,
            scale=scale,
            block_counts=block_counts,
            cu_seqlens=cu_seqlens,
            causal=causal,
            grad_out=grad_out,
            conventions=conventions,
        )

    def __post_init__(self) -> None:
        require_choice("dtype", self.dtype, PRECISIONS)
        require_choice("op", self.op, OPERATORS)
        require_choice("layout", self.layout, LAYOUTS)
        require_flag("causal", self.causal)
        require_scale(self.scale)
        if not isinstance(self.conventions, Conventions):
            raise invalid("conventions", self.conventions, "a sparsecheck.Conventions")
        if len(self.q_lens) != len(self.k_lens):
            raise invalid("k_lens", self.k_lens, f"as many lengths as q_lens, {len(self.q_lens)}")
        if self.layout == "batched" and len(set(zip(self.q_lens, self.k_lens, strict=True))) > 1:
            raise invalid("lengths", (self.q_lens, self.k_lens), "equal lengths in a batched case")
        if self.cache and set(self.q_lens) != {1}:
            raise invalid("q_lens", self.q_lens, f"one query for each sequence in {self.op}")
        if self.operator.is_self_attention and self.q_lens != self.k_lens:
            raise invalid("q_lens", self.q_lens, f"the lengths of the keys in {self.op}")
        self._check_shapes()
        self._check_options()

    def _check_options(self) -> None:
        for name, value in self.options.items():
            if name not in self.operator.options:
                its_own = ", ".join(self.operator.options) or "none"
                raise invalid("an option", name, f"one that {self.op} has: {its_own}")
            if value is not None and name not in _FAMILIES:
                require_integer(name, value, 1)
        for name in self.extras:
            if name not in self.operator.inputs:
                its_own = ", ".join(self.operator.inputs) or "none"
                raise invalid("an extra input", name, f"one that {self.op} has: {its_own}")

    def _check_shapes(self) -> None:
        for name, array in (("q", self.q), ("k", self.k), ("v", self.v)):
            if array.ndim != 3 or 0 in array.shape[1:]:
                raise invalid(f"{name}.shape", array.shape, "tokens, heads > 0 and channels > 0")
        if self.heads % self.kv_heads:
            expected = f"a multiple of k's {self.kv_heads} heads"
            raise invalid("q's head count", self.heads, expected)
        queries, keys = sum(self.q_lens), sum(self.k_lens)
        for name, stored, shape in (
            ("q", self.q, (queries, self.heads, self.head_dim)),
            ("k", self.k, (keys, self.kv_heads, self.head_dim)),
            ("v", self.v, (keys, self.kv_heads, self.value_dim)),
            ("grad_out", self.grad_out, (queries, self.heads, self.value_dim)),
            ("block_indices", self.selection.indices, (queries, self.list_heads, self.width)),
        ):
            if stored is not None and stored.shape != shape:
                raise invalid(f"{name}.shape", stored.shape, str(shape))

    @property
    def heads(self) -> int:
        return int(self.q.shape[1])

    @property
    def kv_heads(self) -> int:
        return int(self.k.shape[1])

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def operator(self) -> Operator:
        return OPERATORS[self.op]

    @property
    def list_heads(self) -> int:
        """The heads that have a selection of their own."""
        return self.heads if self.operator.per_query_head else self.kv_heads

    @property
    def query_block(self) -> int:
        """The tokens that share a selection, counted from their sequence's first query."""
        return self.selection.block_size if self.operator.per_query_block else 1

    @property
    def most_blocks(self) -> int:
        """Of the longest sequence, or of the cache."""
        keys = self.cache.capacity if self.cache else max(self.k_lens, default=0)
        return -(-keys // self.selection.block_size)

    @property
    def has_lists(self) -> bool:
        """Whether a kernel gets its selection as index lists."""
        is_mask = self.cache is not None and self.cache.blocks_as == "mask"
        return self.operator.selects == "lists" and not is_mask

    @property
    def head_dim(self) -> int:
        return int(self.q.shape[2])

    @property
    def value_dim(self) -> int:
        return int(self.v.shape[2])

    @property
    def width(self) -> int:
        return self.selection.width

    @property
    def keys(self) -> int:
        return len(self.k)

    @property
    def top_k(self) -> int:
        return int(self.options["top_k"])

    @property
    def results(self) -> list[str]:
        """Those of the operator that this case has."""
        return [
            name
            for name in self.operator.tensors
            if (self.grad_out is not None or name not in GRADIENTS)
            and OUTPUTS[name].needs in (None, *self.extras)
        ]

    @property
    def precision(self) -> Precision:
        is_tf32 = self.dtype == "float32" and self.conventions.float32_matmul == "tf32"
        return TF32 if is_tf32 else PRECISIONS[self.dtype]

    def sequences(self) -> Iterator[Span]:
        return spans(self.q_lens, self.k_lens, self.cache)

    def rows_of(self, tensor: str) -> tuple[int, ...]:
        """How many rows of a result each sequence has."""
        size = self.selection.block_size
        return {
            "queries": self.q_lens,
            "keys": self.k_lens,
            "blocks": tuple(-(-length // size) for length in self.k_lens),
            "tiles": (self.most_blocks,) * len(self.q_lens),
            "one": (1,),
        }[OUTPUTS[tensor].rows]

    def shape_of(self, tensor: str) -> tuple[int, ...]:
        """[rows, heads] or [rows, heads, columns] of a result, with the sequences end to end."""
        sizes = filter(None, (OUTPUTS[tensor].heads, OUTPUTS[tensor].columns))
        return sum(self.rows_of(tensor)), *(getattr(self, size) for size in sizes)

    def judged_shape_of(self, tensor: str) -> tuple[int, ...]:
        whole = self.shape_of(tensor)
        return self.sample.shape_of(tensor, whole) if self.sample else whole

    def digest(self) -> str:
        """A hash of the tensors, the same on every machine."""
        digest = hashlib.sha256()
        for values in (self.q, self.k, self.v, self.grad_out):
            if values is not None:
                digest.update(np.ascontiguousarray(values, dtype="<f4").data)
        for _, extra in sorted(self.extras.items()):
            digest.update(np.ascontiguousarray(extra, dtype="<f8").data)
        for ids in (self.selection.indices, self.selection.counts):
            if ids is not None:
                digest.update(np.asarray(ids, dtype="<i8").tobytes())
        return digest.hexdigest()
