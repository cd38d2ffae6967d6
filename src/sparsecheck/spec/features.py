"""The features of attention, which combine freely: each one's domain key, and its arguments.

Like masks, scores are values that hold no code. `axes` explains the names of the axes.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.errors import require_integer, require_positive
from sparsecheck.spec.masks import BlockLengths, Chunks, KeyMask, MaskFn, Tree
from sparsecheck.spec.mods import Mod, read_mod
from sparsecheck.spec.quantized import read_kv_dtype


@dataclass(frozen=True)
class SoftCap:
    """A logit s becomes cap × tanh(s / cap)."""

    cap: float


@dataclass(frozen=True)
class ScoreFn:
    mod: Mod


@dataclass(frozen=True, eq=False)
class Alibi:
    """A query at p adds -slope × |p - j| to the logit of key j."""

    slopes: Floats = field(repr=False)  # [Hq] or [sequences, Hq]


@dataclass(frozen=True, eq=False)
class Bias:
    table: Floats = field(repr=False)  # [query tokens, Hq, the most keys]; -inf hides a key


Score = SoftCap | ScoreFn | Alibi | Bias
Reader = Callable[[str, Any], Any]  # it checks a named argument


class Feature(NamedTuple):
    tensors: Mapping[str, str] = {}
    settings: Mapping[str, Reader] = {}
    kind: type | None = None  # the mask or score whose one field is the first argument
    key_value: Any = True  # of a user's own tensors, which are of no family

    @property
    def arguments(self) -> tuple[str, ...]:
        return *self.tensors, *self.settings


def _size(name: str, least: int = 1, kind: type | None = None) -> Feature:
    return Feature(settings={name: partial(require_integer, minimum=least)}, kind=kind)


# Every attention operator but vertical-slash has these. Scores apply in this order.
SCORES = {
    "softcap": Feature(settings={"softcap": require_positive}, kind=SoftCap),
    "score_mod": Feature(settings={"score_mod": read_mod}, kind=ScoreFn),
    "alibi": Feature({"alibi_slopes": "N? Hq"}, kind=Alibi, key_value="heads"),
    "bias": Feature({"bias": "B Tq Hq longest"}, kind=Bias, key_value="normal"),
    "sinks": Feature({"sinks": "Hq"}, key_value="normal"),
}
MASKS = {
    "window": _size("window"),
    "lookahead": _size("lookahead"),
    "chunk": _size("chunk", kind=Chunks),
    "key_stride": _size("key_stride"),
    "query_offset": _size("query_offset", least=0),
    "tree": Feature({"tree_mask": "N new new"}, kind=Tree),
    "key_mask": Feature({"key_mask": "N Hkv keys"}, kind=KeyMask, key_value="heads"),
    "mask_mod": Feature(settings={"mask_mod": read_mod}, kind=MaskFn),
}
FEATURES = {
    **SCORES,
    **MASKS,
    "blocks": Feature(),
    "filled": Feature(),
    "variable_blocks": Feature({"block_lengths": "N sized"}, kind=BlockLengths),
    "fp8": Feature(
        {"k_scale": "B Tk Hkv Gk", "v_scale": "B Tk Hkv Gv", "k_rope": "B Tk Hkv R"},
        {"scale_group": partial(require_integer, minimum=1), "kv_dtype": read_kv_dtype},
    ),
    "append": Feature({"k_new": "B Tq Hkv D", "v_new": "B Tq Hkv Dv"}),
    "page_layout": Feature(),
    "grad_lse": Feature({"grad_lse": "B Tq Hq"}),
}
