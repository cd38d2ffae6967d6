"""Adapters for well-known signatures, so that a plain function needs none of its own."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from sparsecheck.impls.adapters import Adapter
from sparsecheck.impls.calls import (
    Function,
    MaskedArguments,
    call_masked,
    call_pooling,
    decode_keywords,
)
from sparsecheck.impls.view import CaseView, cu_seqlens_argument
from sparsecheck.spec.conventions import Conventions
from sparsecheck.spec.domain import Domain
from sparsecheck.spec.errors import InputError
from sparsecheck.spec.kernel import Claims

_NSA_KEYWORDS = ("q", "k", "v", "block_indices", "block_size", "scale")
_POOLING_ARGUMENTS = ("q", "k", "cu_seqlens", "max_seqlen", "scale", "block_size")
_DECODE_OPTIONS = (
    *("block_indices", "block_mask", "block_table", "left_padded", "num_splits"),
    *("scale", "sm_scale", "max_cache_seqlen", "max_selected_blocks"),
)


class _Parameters:
    def __init__(self, function: Function) -> None:
        self._signature = inspect.signature(function)
        self.names = self._signature.parameters

    def require(self, positions: int, keywords: Sequence[str], expected: str) -> None:
        try:
            self._signature.bind(*[None] * positions, **dict.fromkeys(keywords))
        except TypeError as error:
            raise self.mismatch(f"{expected} ({error})") from None

    def mismatch(self, expected: str) -> InputError:
        taken = ", ".join(self.names)
        return InputError(f"the function's parameters are ({taken}); expected {expected}")

    def require_named(self, *names: str) -> None:
        for name in names:
            if name not in self.names:
                raise InputError(f"the domain needs {name}; expected a function that names it")

    def ways(self, name: str, without: str, given: str) -> tuple[str, ...]:
        """The values of a domain key that an optional argument allows."""
        if name not in self.names:
            return (without,)
        is_required = self.names[name].default is inspect.Parameter.empty
        return (given,) if is_required else (without, given)


def _preset(call: Callable[[CaseView], Any], domain: Domain) -> Adapter:
    return Adapter(call, Claims(domain, domain, Conventions(repeats="budget"), declared=False))


def like_nsa(function: Function, knobs: Sequence[str] = ()) -> Adapter:
    parameters = _Parameters(function)
    optional = [name for name in ("block_counts", "cu_seqlens") if name in parameters.names]
    expected = (
        f"the keywords {', '.join(_NSA_KEYWORDS)}, and optionally block_counts and cu_seqlens"
    )
    parameters.require(0, [*_NSA_KEYWORDS, *optional, *knobs], expected)

    def call(case: CaseView) -> Any:
        t = case.tensors("bthd")
        arguments = {"block_counts": t.block_counts, "cu_seqlens": cu_seqlens_argument(t)}
        extras: dict[str, Any] = {name: a for name, a in arguments.items() if a is not None}
        extras |= case.knobs
        if not case.causal:
            extras["causal"] = False
        parameters.require_named(*extras)
        inputs = t.q, t.k, t.v, t.block_indices, case.block_size, case.scale
        return function(**dict(zip(_NSA_KEYWORDS, inputs, strict=True)), **extras)

    counts = parameters.ways("block_counts", "none", "tensor")
    layout = parameters.ways("cu_seqlens", "batched", "packed")
    return _preset(call, Domain(counts=counts, layout=layout))


def like_masked(
    domain: Domain, function: Function, knobs: Sequence[str] = (), *, repeats_kv: bool = False
) -> Adapter:
    parameters, arguments = _Parameters(function), MaskedArguments._fields[:-1]
    parameters.require(len(arguments), knobs, f"({', '.join(arguments)}), by position")

    def call(case: CaseView) -> Any:
        if not case.causal:
            parameters.require_named("causal")
        return call_masked(function, case, repeats_kv=repeats_kv)

    return _preset(call, domain)


def like_decode(function: Function, knobs: Sequence[str] = ()) -> Adapter:
    parameters = _Parameters(function)
    named = [name for name in _DECODE_OPTIONS if name in parameters.names]
    keywords = "cache_seqlens", "block_size", *named
    expected = "q and two caches, then cache_seqlens, block_size, and block_indices or block_mask"
    parameters.require(3, [*keywords, *knobs], expected)
    forms = [form for form in ("indices", "mask") if f"block_{form}" in named]
    if not forms:
        raise parameters.mismatch(expected)

    def call(case: CaseView) -> Any:
        t, given = case.tensors("thd"), decode_keywords(case)
        needed = ("block_indices", "block_mask", "block_table")
        parameters.require_named(*(name for name in needed if given[name] is not None))
        if case.cache == "left":
            parameters.require_named("left_padded")
        given |= {"sm_scale": case.scale, "max_selected_blocks": case.width}
        given["max_cache_seqlen"] = case.capacity
        return function(t.q, t.k, t.v, **{name: given[name] for name in keywords}, **case.knobs)

    caches = parameters.ways("block_table", "right", "paged")
    has_scale = "scale" in named or "sm_scale" in named
    limits: dict[str, Any] = {} if "num_splits" in named else {"splits": 1}
    limits |= {} if has_scale else {"scale": "default"}
    limits["cache"] = (*caches, "left") if "left_padded" in named and "right" in caches else caches
    return _preset(call, Domain(op="decode", blocks_as=forms, **limits))


def like_pooling(function: Function, knobs: Sequence[str] = ()) -> Adapter:
    expected = f"({', '.join(_POOLING_ARGUMENTS)}), by position"
    _Parameters(function).require(len(_POOLING_ARGUMENTS), knobs, expected)
    return _preset(functools.partial(call_pooling, function), Domain(op="pooling"))


PRESETS: dict[str, Callable[[Function, Sequence[str]], Adapter]] = {
    "nsa": like_nsa,
    "mask1d": functools.partial(like_masked, Domain(op="mask1d")),
    "mask1d-simulate": functools.partial(like_masked, Domain(op="mask1d"), repeats_kv=True),
    "mask2d": functools.partial(like_masked, Domain(op="mask2d", queries="same,fewer")),
    "decode": like_decode,
    "pooling": like_pooling,
}
