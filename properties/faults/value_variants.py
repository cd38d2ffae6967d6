"""Faults in what becomes of one value: it is scaled, rounded, inverted or left out."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sparsecheck.properties.faults.registry import Fault, variant
from sparsecheck.properties.faults.slips import distortions, factors, problem_of
from sparsecheck.spec.problem import Problem


class Value(NamedTuple):
    stage: str
    id: str
    noun: str
    trait: str  # with which a case has it
    is_power: bool = False  # of e; it is 0 where it is masked, and stays so


# A wrong factor on any other is one on a result.
SCALABLE = (
    Value("scale", "logits", "the scale is wrong: a logit", "softmax"),
    Value("dp", "dp", "the term dO · V in ds", "softmax"),
    Value("delta", "delta", "the term dO · out in ds", "softmax"),
    Value("stored_lse", "stored-lse", "the LSE that p is recomputed from", "softmax"),
    Value("grad_lse", "grad-lse", "the LSE's gradient", "grad_lse"),
    Value("sinks", "sinks", "a sink", "sinks"),
    Value("slopes", "slopes", "a slope", "alibi"),
    Value("bias", "bias", "the bias", "bias"),
    Value("capped", "capped", "the capped logit", "softcap"),
    Value("cap_input", "cap-input", "the argument of the cap's tanh", "softcap"),
    Value("of_keys", "key-gradient", "the keys' share of dkv", "latent"),
    Value("of_values", "value-gradient", "the values' share of dkv", "latent"),
    Value("lses", "part-lse", "a part's LSE", "merging"),
    Value("means", "means", "a block's mean", "stages"),
    Value("spread", "pooling-gradient", "the pooling's gradient", "stages"),
    Value("ranking_logits", "ranking-logits", "a logit in a block's importance", "stages"),
    Value("ranking_scale", "ranking-logits", "a logit in the softmax that ranks blocks", "stages"),
    Value("ranking_lse", "ranking-lse", "the LSE in a block's importance", "stages"),
    Value("scales", "fp8-scales", "a vector's scale", "chain"),
)
_OTHERS = (
    Value("products", "logits", "a logit", "softmax"),
    Value("largest", "maximum", "the maximum that the exponents are shifted by", "softmax"),
    *(
        Value(stage, name, noun, trait, is_power)
        for trait in ("softmax", "merging")
        for stage, name, noun, is_power in (
            ("terms", "terms", "a term of the softmax", True),
            ("weights", "numerator-terms", "a term of the numerator", True),
            ("summed", "denominator-terms", "a term of the denominator", True),
            ("total", "total", "the denominator", False),
            ("divisor", "total", "the sum that divides out", False),
        )
    ),
    *(
        Value("normalised", "shares", "a normalised weight", t, True)
        for t in ("softmax", "merging")
    ),
    Value("p", "p", "the recomputed p", "softmax", is_power=True),
    Value("ds", "ds", "ds", "softmax", is_power=True),
    Value("sink_shares", "sink-share", "a sink's share in its gradient", "sinks", is_power=True),
    Value("distances", "alibi-distance", "ALiBi's distance", "alibi"),
    Value("cap_slope", "cap-slope", "the cap's derivative", "softcap"),
    Value("mod_logits", "mod-logits", "the logit that score_mod is given", "score_mod"),
    Value("dots", "dots", "a product q · k", "scoring"),
    Value("relu", "relu", "a product after the ReLU", "scoring"),
    Value("scaled_dots", "dots", "a product q · k, with its key's scale,", "scoring"),
    Value("sums", "head-sums", "the sum over the heads", "scoring"),
    Value("pooled_p", "pooled-p", "a probability that is pooled", "pooling", is_power=True),
    Value("tiles", "tile-maximum", "a tile's maximum", "pooling", is_power=True),
    Value("group", "group-maximum", "a group's maximum", "pooling", is_power=True),
    Value("row_sums", "row-sum", "the sum that normalises a row", "pooling"),
    Value("ranking_p", "ranking-p", "a term of a block's importance", "stages", is_power=True),
    Value("importance", "importance", "a block's importance", "stages"),
    Value("backward_gate", "backward-gate", "the gate on a branch's dO", "stages"),
    Value("largest", "largest-size", "a vector's largest size", "chain"),
    Value("quotients", "quotients", "a value on its way to fp8", "chain"),
    Value("q_scales", "q-scales", "a query's scale, as it joins the weights,", "chain"),
)


def of_factors() -> Iterator[Fault]:
    for value in SCALABLE:
        yield from _scaled(value)


def of_distortions() -> Iterator[Fault]:
    for value in _OTHERS:
        yield from _scaled(value)
    for value in (*SCALABLE[1:], *_OTHERS):
        for text, distortion in distortions(value.is_power):
            yield changing(value, "distorted", text, distortion)


def changing(value: Value, how: str, text: str, change: Callable[[Any, Problem], Any]) -> Fault:
    words, where_live = f"{value.noun} {text}", partial(_where_live, value.is_power, change)
    return variant(f"{value.id}-{how}", words, value.stage, where_live, (value.trait,))


def _scaled(value: Value) -> Iterator[Fault]:
    for text, factor in factors():
        yield changing(value, "scaled", text, partial(_times, factor))


def _times(factor: Callable[[Problem], float], value: Any, problem: Problem) -> Any:
    return value * factor(problem)


def _where_live(is_power: bool, change: Callable[[Any, Problem], Any], value: Any, at: Any) -> Any:
    is_masked = value == 0 if is_power else np.isinf(value)
    return np.where(is_masked, value, change(value, problem_of(at)))[()]
