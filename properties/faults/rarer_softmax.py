"""Rarer faults in the arithmetic of a softmax: its running sums, its LSE and its backward."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from sparsecheck.properties.faults.arithmetic import (
    LOG2_E,
    against,
    average,
    beside_zero_keys,
    in_visited_blocks,
    nan_where_the_maximum_falls,
)
from sparsecheck.properties.faults.model import HeadModel
from sparsecheck.properties.faults.registry import FAULTS, RARER, Fault, rare, variant
from sparsecheck.properties.faults.slips import power_above
from sparsecheck.spec.precision import PRECISIONS


@rare("out", "earlier blocks decay by a power of 2, not of e", ordered=True)
def decay_in_base_two(out: Any, at: HeadModel) -> Any:
    so_far = at.running_maxima().so_far
    return average(against(so_far, at) * np.nan_to_num(np.exp2(so_far - at.largest)), at)


@rare("out", "each block uses its own maximum, and nothing is rescaled", ordered=True)
def own_maxima(out: Any, at: HeadModel) -> Any:
    return average(against(at.running_maxima().own, at), at)


@rare("weights", "the accumulator is rescaled twice when the maximum rises", ordered=True)
def output_rescaled_twice(weights: Any, at: HeadModel) -> Any:
    return weights * np.nan_to_num(np.exp(at.running_maxima().so_far - at.largest))


@rare("out", "a wholly masked first tile gives NaN, by -inf - -inf", ordered=True)
def masked_tile_is_nan(out: Any, at: HeadModel) -> Any:
    is_unstarted = np.isinf(at.running_maxima().so_far) & (at.selected > 0)
    return np.where(is_unstarted.any(axis=2, keepdims=True), np.nan, out)


@rare("largest", "the exponents are shifted by the first logit, not the largest")
def shifted_by_first(largest: Any, at: HeadModel) -> Any:
    return np.where(np.isinf(at.logits).all(axis=2, keepdims=True), 0, at.logits[..., :1])


@rare("largest", "the exponents are shifted by the last logit, not the largest")
def shifted_by_last(largest: Any, at: HeadModel) -> Any:
    return np.where(np.isinf(at.logits).all(axis=2, keepdims=True), 0, at.logits[..., -1:])


@rare("out", "out is not divided by the denominator")
def not_normalised(out: Any, at: HeadModel) -> Any:
    return out * at.divisor


@rare("out", "out is divided by the denominator twice")
def normalised_twice(out: Any, at: HeadModel) -> Any:
    return out / at.divisor


@rare("total", "the denominator starts at 1, not at 0")
def total_starts_at_one(total: Any, at: HeadModel) -> Any:
    return total + 1


@rare("total", "masked keys of a visited block count in the denominator")
def total_before_mask(total: Any, at: HeadModel) -> Any:
    weights = in_visited_blocks(at) * at.exists * np.exp(at.unmasked - at.largest)
    return weights.sum(axis=2, keepdims=True)


@rare("out", "a row that sees no key averages the masked ones: the mask's fill is finite")
def empty_row_averages(out: Any, at: HeadModel) -> Any:
    values = at.problem.v[at.rows, at.source] * at.exists[:, None]
    return np.where(at.empty, values.sum(axis=0) / at.span.k_len, out)


@rare("logits", "the scale follows the mask, so a negative one turns -inf into +inf")
def mask_before_scale(logits: Any, at: HeadModel) -> Any:
    return np.where(at.visible | (in_visited_blocks(at) == 0), logits, -np.inf * at.scale)


@rare("total", "the denominator is rescaled twice when the maximum rises", ordered=True)
def total_rescaled_twice(total: Any, at: HeadModel) -> Any:
    return _summed(output_rescaled_twice(at.weights, at))


@rare("weights", "the accumulator is rescaled after a block is added, not before", ordered=True)
def output_rescaled_late(weights: Any, at: HeadModel) -> Any:
    running = at.running_maxima()
    return weights * np.nan_to_num(np.exp(running.before - running.so_far))


@rare("total", "the denominator is rescaled after a block is added, not before", ordered=True)
def total_rescaled_late(total: Any, at: HeadModel) -> Any:
    return _summed(output_rescaled_late(at.weights, at))


@rare("weights", "the accumulator holds only the last block", ordered=True)
def output_overwritten(weights: Any, at: HeadModel) -> Any:
    steps = np.where(at.copies > 0, at.running_maxima().step, -1)
    return weights * (steps == steps.max(axis=-1, keepdims=True))


@rare("total", "the denominator holds only the last block", ordered=True)
def total_overwritten(total: Any, at: HeadModel) -> Any:
    return _summed(output_overwritten(at.weights, at))


@rare("lse", "the LSE has the maximum from before the last block", ordered=True)
def lse_of_stale_maximum(lse: Any, at: HeadModel) -> Any:
    return _at_the_last_step(at.running_maxima().before, at) + np.log(at.total)


@rare("scale", "the scale argument is ignored for that of D rounded up to a power of two")
def default_scale_of_padded_dim(scale: Any, at: HeadModel) -> Any:
    return power_above(at.problem.head_dim) ** -0.5


@rare("kv", "V is read from K")
def values_from_keys(kv: Any, at: HeadModel) -> Any:
    k, v = kv
    return [k, k if k.shape == v.shape else v]


@rare("kv", "K is read from V")
def keys_from_values(kv: Any, at: HeadModel) -> Any:
    k, v = kv
    return [v if k.shape == v.shape else k, v]


@rare("ds", "ds is not multiplied by p")
def ds_without_p(ds: Any, at: HeadModel) -> Any:
    return at.copies * (at.dp - at.delta)


@rare("ds", "ds is p × dp - dO · out, not p × (dp - dO · out)")
def delta_outside_the_product(ds: Any, at: HeadModel) -> Any:
    return at.p * at.dp - at.delta * in_visited_blocks(at) * at.exists


@rare("delta", "out · out stands for dO · out")
def delta_without_do(delta: Any, at: HeadModel) -> Any:
    return _summed(at.saved_out**2)


@rare("delta", "dO · dO stands for dO · out")
def delta_without_out(delta: Any, at: HeadModel) -> Any:
    return _summed(at.grad_out**2)


@rare("dv", "dv is formed from ds, not from p")
def dv_from_ds(dv: Any, at: HeadModel) -> Any:
    return at.ds.swapaxes(1, 2) @ at.grad_out


@rare("dk", "dk is formed from p, not from ds")
def dk_from_p(dk: Any, at: HeadModel) -> Any:
    return at.scale * (at.p.swapaxes(1, 2) @ at.q)


@rare("dk", "dk is formed from dp, not from ds")
def dk_from_dp(dk: Any, at: HeadModel) -> Any:
    return at.scale * ((at.copies * at.dp).swapaxes(1, 2) @ at.q)


@rare("dk", "dk is formed from p, not from ds, and lacks the scale")
def dk_as_dv(dk: Any, at: HeadModel) -> Any:
    return at.p.swapaxes(1, 2) @ at.q


@rare("owners", "query head h adds its share to KV head h % Hkv")
def shares_interleaved(owners: Any, at: HeadModel) -> Any:
    return (owners * len(owners) + np.arange(len(owners))) % at.problem.kv_heads


@rare("dq", "dq is formed from p, not from ds")
def dq_from_p(dq: Any, at: HeadModel) -> Any:
    return at.scale * (at.p @ at.k)


# Of a row's maximum and its denominator.
_LSES: dict[str, Callable[[Any, Any], Any]] = {
    "adds a natural logarithm to a maximum in base 2": lambda m, s: m * LOG2_E + np.log(s),
    "has its maximum divided by log2(e) once too often": lambda m, s: m / LOG2_E + np.log(s),
    "has its maximum multiplied by log2(e) twice": lambda m, s: m * LOG2_E**2 + np.log(s),
    "has its logarithm divided by log2(e) once too often": lambda m, s: m + np.log(s) / LOG2_E,
    "has its logarithm multiplied by log2(e) twice": lambda m, s: m + np.log(s) * LOG2_E**2,
    "subtracts the sum's logarithm from the maximum": lambda m, s: m - np.log(s),
    "subtracts the maximum from the sum's logarithm": lambda m, s: np.log(s) - m,
    "adds the sum to the maximum, not its logarithm": lambda m, s: m + s,
}
Power = Callable[[float], float]  # of the scale
# What a term is taken against, and the power of the right decay that it then undergoes.
_RECURRENCES: dict[str, tuple[str, Power]] = {
    "is taken against the maximum before its block": ("before", lambda scale: 1),
    "is taken against its own block's maximum": ("own", lambda scale: 1),
    "is taken against its own block's maximum, and not rescaled": ("own", lambda scale: 0),
    "is not rescaled when the maximum rises": ("so_far", lambda scale: 0),
    "is rescaled twice when the maximum rises": ("so_far", lambda scale: 2),
    "grows when the maximum rises": ("so_far", lambda scale: -1),
    "decays by a power of 2, not of e": ("so_far", lambda scale: 1 / LOG2_E),
    "decays with log2(e) in the exponent once too often": ("so_far", lambda scale: LOG2_E),
    "decays without the scale": ("so_far", lambda scale: 1 / scale),
    "decays without the scale or log2(e)": ("so_far", lambda scale: 1 / scale / LOG2_E),
    "decays with the scale once too often": ("so_far", lambda scale: scale),
    "decays with the scale and log2(e) once too often": ("so_far", lambda scale: scale * LOG2_E),
}
_SUMS = {"terms": "both sums", "weights": "the accumulator", "summed": "the denominator"}


def of_recurrences() -> Iterator[Fault]:
    yield _keeping_own_maxima()
    for (stage, noun), (text, rule) in itertools.product(_SUMS.items(), _RECURRENCES.items()):
        words, change = f"in {noun}, a term {text}", partial(_recurred, *rule)
        yield variant("rescaling-slip", words, stage, change)._replace(follows_order=True)


def _keeping_own_maxima() -> Fault:
    words = "a block's own maximum is kept in place of the running one"
    fault = variant("keeps-own-maximum", words, "terms", _against_the_last_block)
    return fault._replace(follows_order=True, beside=variant("", "", "lse", _from_the_last_block))


def _from_the_last_block(lse: Any, at: HeadModel) -> Any:
    return np.where(
        at.empty, lse, _at_the_last_step(at.running_maxima().own, at) + np.log(at.total)
    )


def _at_the_last_step(values: Any, at: HeadModel) -> Any:
    last = np.where(at.copies > 0, at.running_maxima().step, -1).argmax(axis=2, keepdims=True)
    return np.take_along_axis(values, last, axis=2)


def _against_the_last_block(terms: Any, at: HeadModel) -> Any:
    """The next step then rescales both sums from a maximum that they were not taken against."""
    own, *_, step = at.running_maxima()
    kept, exponents = np.full_like(at.largest, -np.inf), np.full_like(at.logits, -np.inf)
    for n in np.unique(step):
        tile = np.where(step == n, own, -np.inf).max(axis=2, keepdims=True)
        new, is_seen = np.maximum(kept, tile), np.isfinite(tile)
        moved = np.where(step == n, at.logits, exponents + kept) - new
        exponents, kept = np.where(is_seen, moved, exponents), np.where(is_seen, tile, kept)
    return np.exp(exponents)


def _recurred(reference: str, power_of: Power, terms: Any, at: HeadModel) -> Any:
    running, power = at.running_maxima(), power_of(float(at.scale))
    against = getattr(running, reference)
    against = np.where(np.isinf(against), running.so_far, against)
    exponent = running.so_far - against + (power - 1) * (running.so_far - at.largest)
    return np.where(terms > 0, terms * np.exp(exponent), 0)


def of_surviving_starts() -> Iterator[Fault]:
    """Many kernels start the denominator at 1, and count on the first rescaling to clear it."""
    one = RARER["total-starts-at-one"]
    for fault, start in (
        (FAULTS["total-not-rescaled"], one),
        (FAULTS["nothing-rescaled"], one._replace(stage="out", change=_beside_an_unscaled_one)),
        (FAULTS["maximum-starts-at-zero"], one._replace(change=partial(beside_zero_keys, 1))),
    ):
        words = f"{fault.cause.text}, so the 1 that the sum starts at survives"
        yield fault._replace(cause=fault.cause._replace(text=words), beside=start)


def of_overflows() -> Iterator[Fault]:
    """Of a kernel that visits wholly masked tiles. One whose products all overflow is like them."""
    rounded = FAULTS["product-in-half"]
    yield rounded._replace(beside=RARER["masked-tile-is-nan"], follows_order=True)
    falling = FAULTS["maximum-not-running"]
    yield falling._replace(change=_falling_or_masked)
    for fault in (falling, RARER["masked-tile-is-nan"]):
        yield fault._replace(stage="pool1d", needs=("pooling",))


def _falling_or_masked(out: Any, at: HeadModel) -> Any:
    return nan_where_the_maximum_falls(at.selected > 0, out, at)


def _beside_an_unscaled_one(out: Any, at: HeadModel) -> Any:
    total = _summed(against(at.running_maxima().so_far, at))
    return out * total / (total + 1)


def of_lses() -> Iterator[Fault]:
    for words, formula in _LSES.items():
        yield variant("lse-formula", f"the LSE {words}", "lse", partial(_formed, formula))
    yield variant("lse-rounded", "the LSE is rounded to the inputs' dtype", "lse", _rounded)


def _summed(values: Any) -> Any:
    return values.sum(axis=2, keepdims=True)


def _formed(formula: Callable[[Any, Any], Any], lse: Any, at: HeadModel) -> Any:
    return np.where(at.empty, lse, formula(at.largest, at.total))


def _rounded(lse: Any, at: HeadModel) -> Any:
    return PRECISIONS[at.problem.dtype].round(lse)
