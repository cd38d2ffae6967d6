"""Softmax attention, and the two problems that are made of it."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, Self, TypeVar

from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.conventions import Conventions
from sparsecheck.spec.errors import InputError, invalid, require_scale
from sparsecheck.spec.masks import CAUSAL, Band, BlockCausal, Blocks, Lines, Mask
from sparsecheck.spec.problem import Inputs, Problem

AnyMask = TypeVar("AnyMask", bound=Mask)


@dataclass(frozen=True, eq=False, kw_only=True)
class Attention(Problem):
    """A query attends the keys that all masks show it, by the softmax of scale × q · k."""

    q: Floats = field(repr=False)  # [query tokens, Hq, D]
    k: Floats = field(repr=False)  # [key tokens, Hkv, D]
    v: Floats = field(repr=False)  # [key tokens, Hkv, Dv]
    grad_out: Floats | None = field(default=None, repr=False)  # [query tokens, Hq, Dv]
    scale: float
    masks: tuple[Mask, ...] = (CAUSAL,)  # at most one of each type
    sinks: Floats | None = field(default=None, repr=False)  # [Hq], logits that have no value
    v_in_k: bool = False  # v is the first channels of k, as in MLA, and so shares its gradient

    def __post_init__(self) -> None:
        super().__post_init__()
        require_scale(self.scale)
        if self.heads % self.kv_heads:
            raise invalid("q's head count", self.heads, f"a multiple of k's {self.kv_heads} heads")
        for name, stored, shape in (
            ("q", self.q, (self.queries, self.heads, self.head_dim)),
            ("k", self.k, (self.keys, self.kv_heads, self.head_dim)),
            ("v", self.v, (self.keys, self.kv_heads, self.value_dim)),
            ("grad_out", self.grad_out, (self.queries, self.heads, self.value_dim)),
        ):
            if stored is not None and stored.shape != shape:
                raise invalid(f"{name}.shape", stored.shape, str(shape))
        if self.mask(Blocks) and self.mask(Lines):
            raise InputError("blocks and lines are both selected; expected at most one")
        if self.mask(Lines):
            self._require_self_attention("vertical-slash")

    def _require_self_attention(self, op: str) -> None:
        if self.q_lens != self.k_lens:
            raise invalid("q_lens", self.q_lens, f"the lengths of the keys in {op}")

    def inputs(self) -> Inputs:
        named = {"q": self.q, "k": self.k, "v": self.v, "grad_out": self.grad_out}
        if self.v_in_k or not self.value_dim:
            del named["v"]
        inputs = {name: x for name, x in (named | {"sinks": self.sinks}).items() if x is not None}
        lines = self.mask(Lines)
        return inputs | ({"columns": lines.columns, "diagonals": lines.diagonals} if lines else {})

    def settings(self) -> dict[str, Any]:
        return {
            "scale": self.scale,
            "causal": self.causal,
            "window": self.band.behind,
            "lookahead": self.band.ahead or None,
            "block_size": self.block_size,
            "value_dim": self.value_dim,
        }

    def under(self, conventions: Conventions) -> Self:
        masks: list[Mask] = [mask for mask in self.masks if not isinstance(mask, BlockCausal)]
        for number, mask in enumerate(masks):
            if isinstance(mask, Blocks) and mask.duplicates != conventions.duplicates:
                masks[number] = replace(mask, duplicates=conventions.duplicates)
            elif isinstance(mask, Lines):
                masks[number] = replace(mask, is_literal=conventions.slashes == "literal")
        if conventions.non_causal == "skips-future-blocks" and self.band.ahead is None:
            masks.append(BlockCausal(self.block_size))
        return replace(super().under(conventions), masks=tuple(masks))

    def mask(self, kind: type[AnyMask]) -> AnyMask | None:
        return next((mask for mask in self.masks if isinstance(mask, kind)), None)

    def masked_by(self, mask: Mask) -> Self:
        """In place of any mask of that type."""
        return replace(self, masks=(*(m for m in self.masks if type(m) is not type(mask)), mask))

    @property
    def band(self) -> Band:
        return self.mask(Band) or Band()

    @property
    def causal(self) -> bool:
        return self.band.ahead == 0

    @property
    def heads(self) -> int:
        return int(self.q.shape[1])

    @property
    def kv_heads(self) -> int:
        return int(self.k.shape[1])

    @property
    def list_heads(self) -> int:
        """The heads that have a selection of their own."""
        if blocks := self.mask(Blocks):
            return int(blocks.indices.shape[1])
        return self.heads if self.mask(Lines) else self.kv_heads

    @property
    def head_dim(self) -> int:
        return int(self.q.shape[2])

    @property
    def value_dim(self) -> int:
        return int(self.v.shape[2])

    @property
    def block_size(self) -> int:
        selection = self.mask(Blocks) or self.mask(Lines)
        return selection.size if selection else self.tile


@dataclass(frozen=True, eq=False, kw_only=True)
class Pooling(Attention):
    """The map of causal attention, max-pooled by blocks. Its v has no channels."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_self_attention("pooling")


@dataclass(frozen=True, eq=False, kw_only=True)
class GatedNsa(Attention):
    """A gated sum of attention over the blocks' means, over the best blocks, and in a window."""

    gates: dict[str, Floats] = field(repr=False)  # [query tokens, Hq] for each branch that it has
    top_k: int
    window: int | None

    def inputs(self) -> Inputs:
        return super().inputs() | {f"g_{branch}": gate for branch, gate in self.gates.items()}

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"top_k": self.top_k, "window": self.window}

    def branch(self, *masks: Mask, **changes: Any) -> Attention:
        shared = {each.name: getattr(self, each.name) for each in fields(Attention)}
        shared.update(changes, masks=masks)
        return Attention(**shared)
