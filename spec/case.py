"""One attention problem with concrete values."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.conventions import Conventions
from sparsecheck.spec.errors import invalid, require_choice, require_flag, require_scale
from sparsecheck.spec.nsa_arguments import read_nsa_arguments
from sparsecheck.spec.precision import PRECISIONS, TF32, Precision
from sparsecheck.spec.selection import Selection

OPS = ("nsa",)
LAYOUTS = ("batched", "packed")
TENSORS = ("out", "lse", "dq", "dk", "dv")
GRADIENTS = ("dq", "dk", "dv")


class Span(NamedTuple):
    """Where one sequence lies on the token axis."""

    queries: slice
    keys: slice
    q_len: int
    k_len: int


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
    layout: str = "packed"
    strided: bool = False
    past_end: float = 0.0  # fills the memory around each tensor
    knobs: dict[str, Any] = field(default_factory=dict)
    copies: int = 1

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
        fields = read_nsa_arguments(
            q, k, v, block_indices, block_size, scale, block_counts, cu_seqlens, grad_out
        )
        conventions = Conventions() if conventions is None else conventions
        return cls(**fields, causal=causal, conventions=conventions)

    def __post_init__(self) -> None:
        require_choice("dtype", self.dtype, PRECISIONS)
        require_choice("layout", self.layout, LAYOUTS)
        require_flag("causal", self.causal)
        require_scale(self.scale)
        if not isinstance(self.conventions, Conventions):
            raise invalid("conventions", self.conventions, "a sparsecheck.Conventions")
        if len(self.q_lens) != len(self.k_lens):
            raise invalid("k_lens", self.k_lens, f"as many lengths as q_lens, {len(self.q_lens)}")
        if self.layout == "batched" and len(set(zip(self.q_lens, self.k_lens, strict=True))) > 1:
            raise invalid("lengths", (self.q_lens, self.k_lens), "equal lengths in a batched case")
        self._check_shapes()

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
            ("block_indices", self.selection.indices, (queries, self.kv_heads, self.width)),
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
    def head_dim(self) -> int:
        return int(self.q.shape[2])

    @property
    def value_dim(self) -> int:
        return int(self.v.shape[2])

    @property
    def width(self) -> int:
        return self.selection.width

    @property
    def precision(self) -> Precision:
        is_tf32 = self.dtype == "float32" and self.conventions.float32_matmul == "tf32"
        return TF32 if is_tf32 else PRECISIONS[self.dtype]

    def sequences(self) -> Iterator[Span]:
        q_start = k_start = 0
        for q_len, k_len in zip(self.q_lens, self.k_lens, strict=True):
            queries, keys = slice(q_start, q_start + q_len), slice(k_start, k_start + k_len)
            yield Span(queries, keys, q_len, k_len)
            q_start, k_start = queries.stop, keys.stop

    def shape_of(self, tensor: str) -> tuple[int, ...]:
        """The shape of one of TENSORS, with the sequences end to end."""
        rows = self.q.shape[:2]
        shapes = (*rows, self.value_dim), rows, self.q.shape, self.k.shape, self.v.shape
        return tuple(shapes[TENSORS.index(tensor)])

    def digest(self) -> str:
        """A hash of the tensors, the same on every machine."""
        digest = hashlib.sha256()
        for values in (self.q, self.k, self.v, self.grad_out):
            if values is not None:
                digest.update(values.astype("<f4").tobytes())
        for ids in (self.selection.indices, self.selection.counts):
            if ids is not None:
                digest.update(np.asarray(ids, dtype="<i8").tobytes())
        return digest.hexdigest()
