"""Softmax attention, and the problems that are made of it."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, Self, TypeVar

import numpy as np

from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.conventions import Conventions
from sparsecheck.spec.errors import InputError, invalid, require_scale
from sparsecheck.spec.features import FEATURES, Score
from sparsecheck.spec.masks import CAUSAL, Band, BlockCausal, Blocks, Lines, Mask
from sparsecheck.spec.problem import Inputs, Problem
from sparsecheck.spec.quantized import FP8, Quantized
from sparsecheck.spec.span import last_keys

AnyMask = TypeVar("AnyMask", bound=Mask)
AnyScore = TypeVar("AnyScore", bound=Score)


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
    scores: tuple[Score, ...] = ()  # they change each logit in turn
    alibi_zero: str = "query"
    grad_lse: Floats | None = field(default=None, repr=False)  # [query tokens, Hq]
    quantized: Quantized | None = None  # k and v are then rounded to what it can hold
    appends: bool = False  # the queries' own keys are new, and the kernel stores them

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
        if self.grad_out is None:
            object.__setattr__(self, "grad_lse", None)
        if fp8 := self.quantized:
            held = {name: fp8.meant(name, x) for name, x in self._stored().items()}
            if self.v_in_k:
                held = {"k": np.dstack([held["k"], self.k[..., self.value_dim :]]), "v": held["k"]}
            for name, values in held.items():
                object.__setattr__(self, name, values)

    def _require_self_attention(self, op: str) -> None:
        if self.q_lens != self.k_lens:
            raise invalid("q_lens", self.q_lens, f"the lengths of the keys in {op}")

    def _stored(self) -> Inputs:
        """k and v as a kernel gets them. In fp8, a latent's k lacks its rope channels."""
        meant = {"k": self.k} if self.v_in_k or not self.value_dim else {"k": self.k, "v": self.v}
        if self.quantized is None:
            return meant
        meant["k"] = self.k[..., : self.value_dim] if self.v_in_k else self.k
        return {name: self.quantized.stored(name, values) for name, values in meant.items()}

    def _features(self) -> dict[str, Any]:
        """The one field of each mask and score that is a feature, by its name as an argument."""
        names = {
            feature.kind: feature.arguments[0] for feature in FEATURES.values() if feature.kind
        }
        held = (each for each in (*self.masks, *self.scores) if type(each) in names)
        return {names[type(each)]: next(iter(vars(each).values())) for each in held}

    def inputs(self) -> Inputs:
        stored = self._stored()
        named = {"q": self.q, **stored, "grad_out": self.grad_out, "grad_lse": self.grad_lse}
        named |= {"sinks": self.sinks, **self._features()}
        if lines := self.mask(Lines):
            named |= {"columns": lines.columns, "diagonals": lines.diagonals}
        if self.quantized:
            named |= {f"{name}_scale": scales for name, scales in self.quantized.scales.items()}
            if self.v_in_k and self.head_dim > self.value_dim:
                named["k_rope"] = self.k[..., self.value_dim :]
        if self.appends:
            is_new = last_keys(self.q_lens, self.k_lens)
            named |= {f"{name}_new": values[is_new] for name, values in stored.items()}
        return {name: x for name, x in named.items() if isinstance(x, np.ndarray)}

    def settings(self) -> dict[str, Any]:
        fp8 = self.quantized
        return {
            "scale": self.scale,
            "causal": self.causal,
            "window": self.band.behind,
            "lookahead": self.band.ahead or None,
            "block_size": self.block_size,
            "value_dim": self.value_dim,
            "key_stride": self.key_stride,
            "query_offset": self.query_offset,
            **({"kv_dtype": FP8, "scale_group": fp8.group} if fp8 else {}),
            **{name: x for name, x in self._features().items() if not isinstance(x, np.ndarray)},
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
        zero = conventions.alibi_zero if self.causal else "query"
        return replace(super().under(conventions), masks=tuple(masks), alibi_zero=zero)

    def mask(self, kind: type[AnyMask]) -> AnyMask | None:
        return next((mask for mask in self.masks if isinstance(mask, kind)), None)

    def score(self, kind: type[AnyScore]) -> AnyScore | None:
        return next((score for score in self.scores if isinstance(score, kind)), None)

    def masked_by(self, mask: Mask) -> Self:
        """In place of any mask of that type."""
        return replace(self, masks=(*(m for m in self.masks if type(m) is not type(mask)), mask))

    def branch(self, *masks: Mask, **changes: Any) -> "Attention":
        """One softmax of a problem that is made of several stages."""
        shared = {each.name: getattr(self, each.name) for each in fields(Attention)}
        shared.update(changes, masks=masks)
        return Attention(**shared)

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


@dataclass(frozen=True, eq=False, kw_only=True)
class IndexedMla(Attention):
    """DeepSeek V3.2: causal MLA over the keys that an indexer, working in fp8, scores highest."""

    index_q: Floats = field(repr=False)  # [query tokens, index heads, index channels]
    index_k: Floats = field(repr=False)  # [key tokens, 1, index channels]
    weights: Floats = field(repr=False)  # [query tokens, index heads]
    top_k: int
    rounds_scales: bool = False  # up to a power of two

    def inputs(self) -> Inputs:
        own = {"index_q": self.index_q, "index_k": self.index_k, "index_weights": self.weights}
        return super().inputs() | own

    def settings(self) -> dict[str, Any]:
        own = {"top_k": self.top_k, "index_heads": self.index_heads, "index_dim": self.index_dim}
        return super().settings() | own

    def under(self, conventions: Conventions) -> Self:
        rounds_scales = conventions.fp8_scale == "power-of-two"
        return replace(super().under(conventions), rounds_scales=rounds_scales)

    @property
    def index_heads(self) -> int:
        return int(self.index_q.shape[1])

    @property
    def index_dim(self) -> int:
        return int(self.index_q.shape[2])
