"""One call of a kernel: a problem, where its numbers lie, and how that kernel spells things."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

from sparsecheck.spec.arguments import read_arguments
from sparsecheck.spec.attention import Attention
from sparsecheck.spec.conventions import Conventions
from sparsecheck.spec.errors import invalid
from sparsecheck.spec.layout import Layout
from sparsecheck.spec.masks import Blocks, every_block
from sparsecheck.spec.operators import OPERATORS, Operator, read_op
from sparsecheck.spec.problem import Problem
from sparsecheck.spec.sample import Sample
from sparsecheck.spec.styles import PLAIN, Rounding
from sparsecheck.spec.tensors import GRADIENTS, OUTPUTS

AnyProblem = TypeVar("AnyProblem", bound=Problem)


@dataclass(frozen=True, eq=False)
class Case:
    op: str
    problem: Problem  # it takes the meaning that the conventions give it
    layout: Layout = field(default_factory=Layout)
    conventions: Conventions = field(default_factory=Conventions)
    knobs: Mapping[str, Any] = field(default_factory=dict)  # the kernel's own settings
    # Domain keys that an adapter can read, although they only say how tensors were drawn.
    drawn: Mapping[str, Any] = field(default_factory=dict)
    rounding: Rounding = PLAIN  # that of the kernel, which the oracle then follows
    sample: Sample | None = field(default=None, repr=False)  # None: all of it is judged

    @classmethod
    def of(cls, op: str, /, *, conventions: Conventions | None = None, **arguments: Any) -> "Case":
        """Copy the arguments of a call of any operator, as torch tensors or numpy arrays.

        They have the names under which an adapter gets them. docs/api.md gives their shapes.
        """
        op = read_op("op", op)
        conventions = Conventions() if conventions is None else conventions
        return cls(op, *read_arguments(op, arguments), conventions)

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
        if not isinstance(self.conventions, Conventions):
            raise invalid("conventions", self.conventions, "a sparsecheck.Conventions")
        q_lens, k_lens = self.problem.q_lens, self.problem.k_lens
        outside = q_lens if self.layout.cache else zip(q_lens, k_lens, strict=True)
        if self.has_batch_axis and len(set(outside)) > 1:
            raise invalid("lengths", (q_lens, k_lens), "equal lengths in a batched case")
        if self.op == "decode" and set(q_lens) != {1}:
            raise invalid("q_lens", q_lens, "one query for each sequence in decode")
        object.__setattr__(self, "problem", self.problem.under(self.conventions))

    def problem_as(self, kind: type[AnyProblem]) -> AnyProblem:
        assert isinstance(self.problem, kind)
        return self.problem

    @property
    def attention(self) -> Attention:
        return self.problem_as(Attention)

    def having(self, **changes: Any) -> "Case":
        """With other fields of its problem."""
        return replace(self, problem=replace(self.problem, **changes))

    def laid_out(self, **changes: Any) -> "Case":
        """With other fields of its layout."""
        return replace(self, layout=replace(self.layout, **changes))

    def forward_only(self) -> "Case":
        return self.having(grad_out=None) if self.has_gradients else self

    @property
    def has_gradients(self) -> bool:
        return isinstance(self.problem, Attention) and self.problem.grad_out is not None

    @property
    def has_batch_axis(self) -> bool:
        """In its queries and their results."""
        return self.layout.tokens == "batched" or self.operator.is_cached

    @property
    def operator(self) -> Operator:
        return OPERATORS[self.op]

    @cached_property  # each launch asks, and fp8 inputs are costly
    def results(self) -> list[str]:
        """Those of the operator that this case has."""
        inputs = self.problem.inputs()
        return [
            name
            for name in self.operator.results
            if ("grad_out" in inputs or name not in GRADIENTS)
            and OUTPUTS[name].needs in (None, *inputs)
        ]

    @property
    def selection(self) -> Blocks | None:
        return self.problem.mask(Blocks) if isinstance(self.problem, Attention) else None

    @property
    def has_lists(self) -> bool:
        """Whether a kernel gets a selection as index lists."""
        return self.selection is not None and not self.layout.as_mask

    def visited_blocks(self) -> Blocks:
        """Those that a tiled kernel goes through: its selection, or else all."""
        problem = self.problem
        heads = problem.list_heads if isinstance(problem, Attention) else 1
        return self.selection or every_block(list(problem.sequences()), heads, problem.block_size)

    @property
    def capacity(self) -> int:
        """The keys that a sequence has room for: in its cache, or else as the longest."""
        cache = self.layout.cache
        return cache.capacity if cache else self.problem.longest

    @property
    def most_blocks(self) -> int:
        """In that room."""
        return -(-self.capacity // self.problem.block_size)
