"""A preset read backwards: from a call's arguments to those of `Case.of`. Nothing is copied."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsecheck.impls.presets.binding import bound
from sparsecheck.impls.presets.vocabulary import meaning_of
from sparsecheck.spec.axes import PARAMETERS
from sparsecheck.spec.errors import InputError, invalid, require_choice
from sparsecheck.spec.operators import OPERATORS
from sparsecheck.watching.dialects import Arguments, Dialect
from sparsecheck.watching.interception import Function

_SDPA_POSITIONS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
_OF_CASE = {
    "cu_seqlens_q": "cu_seqlens",
    "splits": "num_splits",
    "cache_ends": "cache_seqlens",
    "attn_mask": "bias",
}
# The tensors say as much, or they change only how the answer is found and returned.
_IDLE = {
    *("max_seqlen", "q_len", "k_len", "capacity", "width", "enable_gqa"),
    *("deterministic", "fa_version", "out", "splits"),
    *("return_softmax_lse", "return_lse", "return_attn_probs", "return_aux"),
}
_OFF_AT_ZERO = "softcap", "chunk", "window", "num_splits"
_BY_TOKEN = "q", "k", "v", "bias", "out", "lse"  # in "bhtd", these have their heads first


class Reader:
    def __init__(self, dialect: Dialect, function: Function, knobs: Sequence[str] = ()) -> None:
        self.dialect, self.op, self.knobs = dialect, dialect.preset.op, knobs
        preset, function = dialect.preset, _with_a_signature(function)
        if dialect.package:
            dialect.package.adapt(function)  # it checks the signature
            by_position: tuple[str, ...] = ()
        else:
            by_position = bound(preset, function, knobs).preset.by_position
        is_builtin = inspect.isbuiltin(function)
        parameters = [] if is_builtin else [*inspect.signature(function).parameters.values()]
        leading = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        self._renamed = dict(zip(leading, by_position, strict=False))
        unnamed = _SDPA_POSITIONS if dialect.like == "sdpa" else by_position
        self._positions = [*(self._renamed.get(n, n) for n in leading), *unnamed[len(leading) :]]
        self._defaults = {
            self._renamed.get(each.name, each.name): each.default
            for each in parameters
            if each.default is not each.empty
        }
        known = *preset.by_position, *preset.by_name, *(n for k in preset.optional for n in k.names)
        self._meanings = {name: meaning_of(name, preset) for name in known}
        # Where a preset always says whether a call is causal, it is not so unless it says so.
        self._is_causal_unless_told = not {"causal", "window_size"} & {
            self._meanings[name] for name in preset.by_name
        }

    def named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        """By the preset's names, with the function's defaults."""
        further = (f"argument {n + 1}" for n in range(len(self._positions), len(args)))
        by_position = dict(zip((*self._positions, *further), args, strict=False))
        by_name = {self._renamed.get(name, name): value for name, value in kwargs.items()}
        return self._defaults | by_position | by_name

    def obstacle(self, named: Arguments) -> str:
        """An argument that may change the answer in a way that the preset does not know."""
        for name, value in named.items():
            if value is None or name in self._meanings or name in self.knobs:
                continue
            is_plain = isinstance(value, bool | int | float | str | tuple)
            if name.startswith("dropout") and (not is_plain or value):
                return "dropout"
            default = self._defaults.get(name, 0)
            is_idle = name.startswith("dropout") or meaning_of(name, self.dialect.preset) in _IDLE
            if not (is_idle or value is default or (is_plain and value == default)):
                return f"{name} is passed, which is no argument of {self.dialect.like}"
        return ""

    def arguments(self, named: Arguments) -> Arguments:
        """By the names of `Case.of`. Tensors are still laid out as the function takes them."""
        given: Arguments = {}
        for name, meaning in self._meanings.items():
            value, key = named.get(name), _OF_CASE.get(meaning, meaning)
            is_idle = meaning in _IDLE and key not in PARAMETERS[self.op].names
            if value is None or is_idle or (key in _OFF_AT_ZERO and value == 0):
                continue
            if key in given and given[key] is not value and given[key] != value:
                raise invalid(name, value, f"one {meaning} for the whole call, {given[key]}")
            given[key] = value
        if not self._is_causal_unless_told:
            given.setdefault("causal", False)
        if "causal" in given:
            given["causal"] = bool(given["causal"])
        if "window_size" in given:
            given |= _band(given.pop("window_size"), given["causal"])
        if "cache_ends" in self._meanings.values():
            given |= _flash_cache(given["k"], given["v"], given)
        if self.op == "nsa-full" and "window" not in given:
            given.pop("g_swa", None)
        if self.op == "vertical-slash":
            given.setdefault("block_size", 64)
        given.pop("cache_leftpad", None)
        return {name: x for name, x in self.dialect.completed(given).items() if x is not None}

    def results(self, returned: Any, named: Arguments) -> dict[str, Any]:
        """By their names, with a number for any that the operator lacks."""
        operator = OPERATORS[self.op]
        if isinstance(returned, Mapping):
            for name in returned:
                require_choice("a key of the returned dict", name, operator.results)
            return {name: value for name, value in returned.items() if value is not None}
        if not isinstance(returned, Tensor | tuple | list):
            raise invalid("the return value", returned, "a tensor, or a tuple or dict of them")
        values = [returned] if isinstance(returned, Tensor) else returned
        names = {
            "pooling": ("pool2d", "pool1d", "target"),
            "topk": ("indices",) if len(values) == 1 else ("", "indices"),
            "indexer": ("logits",),
            "nsa-full": ("out", "indices"),
        }.get(self.op, ("out", "lse"))
        # Under ALiBi, FlashAttention's LSE is shifted on some paths and not on others.
        is_shifted = self.dialect.preset.has_lse_by_head and named.get("alibi_slopes") is not None
        names = names[:1] if is_shifted or self.dialect.returns_only_out else names
        return {
            (names[place] if place < len(names) else "") or str(place): value
            for place, value in enumerate(values)
            if value is not None
        }

    def arranged(self, name: str, tensor: Tensor) -> Tensor:
        """A view of an argument or a result, or of its gradient, with the axes of `Case.of`."""
        preset = self.dialect.preset
        if name == "lse" and preset.has_lse_by_head:
            return tensor.transpose(-1, -2)
        if preset.layout == "bhtd" and name in _BY_TOKEN:
            missing = (3 if name == "lse" else 4) - tensor.ndim  # sdpa broadcasts over those
            return tensor[(None,) * missing].transpose(1, 2)
        return tensor[None] if self.op == "merge" else tensor


def _with_a_signature(function: Function) -> Function:
    """An autograd function's `apply` takes what its `forward` does."""
    owner = getattr(inspect.unwrap(function), "__self__", None)
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        has_context = owner.setup_context is torch.autograd.Function.setup_context
        return functools.partial(owner.forward, None) if has_context else owner.forward
    inner: Function = inspect.unwrap(function)
    return inner if inspect.isbuiltin(inner) else function


def _band(sides: Sequence[int | None], causal: bool) -> Arguments:
    """FlashAttention's `window_size`, in which a negative side has no end."""
    behind, ahead = (None if side is None or side < 0 else side for side in sides)
    causal = causal or ahead == 0
    window = None if behind is None else behind + 1
    return {"window": window, "causal": causal, "lookahead": None if causal else ahead}


def _flash_cache(k: Tensor, v: Tensor, given: Arguments) -> Arguments:
    """Its lengths may be one number or none at all, and they count any left padding."""
    ends = given.get("cache_seqlens", k.shape[1])
    if not isinstance(ends, Tensor):
        ends = torch.full((len(given["q"]),), ends)
    if "cache_leftpad" not in given:
        return {"cache_seqlens": ends}
    end, *others = set(ends.tolist())
    if others:
        raise InputError("the left-padded sequences end at different places; expected one")
    lengths = end - given["cache_leftpad"]
    return {"k": k[:, :end], "v": v[:, :end], "cache_seqlens": lengths, "left_padded": True}
