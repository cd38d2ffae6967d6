"""Faults in the softmax, the LSE, heads, channels and precision."""

import math
from typing import Any

import numpy as np

from sparsecheck.properties.faults.model import HeadModel
from sparsecheck.properties.faults.registry import fault
from sparsecheck.spec.precision import PRECISIONS

LOG2_E = math.log2(math.e)

RANGE, EMPTY, LSE = "softmax range", "empty rows", "lse"
HEADS, PRECISION = "heads and dims", "precision"


@fault(
    RANGE, "weights", "the accumulator is not rescaled when the maximum rises", follows_order=True
)
def output_not_rescaled(weights: Any, at: HeadModel) -> Any:
    return against(at.running_maxima().so_far, at)


@fault(RANGE, "total", "the denominator is not rescaled when the maximum rises", follows_order=True)
def total_not_rescaled(total: Any, at: HeadModel) -> Any:
    return against(at.running_maxima().so_far, at).sum(axis=2, keepdims=True)


@fault(RANGE, "out", "neither sum is rescaled when the maximum rises", follows_order=True)
def nothing_rescaled(out: Any, at: HeadModel) -> Any:
    return average(against(at.running_maxima().so_far, at), at)


@fault(
    RANGE,
    "out",
    "each block uses its own maximum, and the accumulator is not rescaled",
    follows_order=True,
)
def tile_maximum_not_rescaled(out: Any, at: HeadModel) -> Any:
    own, *_, step = at.running_maxima()
    last = np.take_along_axis(own, np.where(at.copies > 0, step, -1).argmax(2, keepdims=True), 2)
    total = against(last, at).sum(axis=2, keepdims=True)
    return against(own, at) @ at.v / np.where(at.empty, 1, total)


@fault(
    RANGE, "out", "the maximum is each block's own, so a falling one overflows", follows_order=True
)
def maximum_not_running(out: Any, at: HeadModel) -> Any:
    return nan_where_the_maximum_falls(at.copies > 0, out, at)


@fault(RANGE, "largest", "the running maximum starts at 0, not at -inf")
def maximum_starts_at_zero(largest: Any, at: HeadModel) -> Any:
    return np.maximum(largest, 0)


@fault(RANGE, "largest", "the running maximum starts at a finite value, not at -inf")
def maximum_starts_finite(largest: Any, at: HeadModel) -> Any:
    return np.maximum(largest, -5e4 * abs(at.scale))


@fault(RANGE, "largest", "no maximum is subtracted before exp")
def no_maximum(largest: Any, at: HeadModel) -> Any:
    return np.zeros_like(largest)


@fault(RANGE, "largest", "the maximum is taken before the causal mask")
def maximum_before_mask(largest: Any, at: HeadModel) -> Any:
    visited = np.where(in_visited_blocks(at) > 0, at.unmasked, -np.inf)
    return np.maximum(largest, visited.max(axis=2, keepdims=True))


@fault(RANGE, "logits", "masked logits are 0, not -inf")
def masks_with_zero(logits: Any, at: HeadModel) -> Any:
    at.copies = in_visited_blocks(at)
    return np.where(np.isinf(logits) & (at.copies > 0), np.float32(0), logits)


@fault(RANGE, "total", "an epsilon is added to the denominator")
def epsilon_in_total(total: Any, at: HeadModel) -> Any:
    return total + np.float32(1e-2)


@fault(EMPTY, "out", "an empty row is NaN")
def empty_row_is_nan(out: Any, at: HeadModel) -> Any:
    return np.where(at.empty, np.nan, out)


@fault(EMPTY, "lse", "an empty row has an LSE of 0")
def empty_lse_is_zero(lse: Any, at: HeadModel) -> Any:
    return np.where(at.empty, 0, lse)


@fault(EMPTY, "out", "a row whose LSE is 0 is taken for empty")
def zero_lse_is_empty(out: Any, at: HeadModel) -> Any:
    return np.where(at.largest + np.log(at.total) == 0, 0, out)


@fault(LSE, "lse", "LSE in base 2")
def lse_in_base_two(lse: Any, at: HeadModel) -> Any:
    return lse * LOG2_E


@fault(LSE, "lse", "the LSE lacks the maximum")
def lse_without_maximum(lse: Any, at: HeadModel) -> Any:
    return lse - at.largest


@fault(LSE, "lse", "the LSE is only the maximum")
def lse_without_sum(lse: Any, at: HeadModel) -> Any:
    return np.where(at.empty, lse, at.largest)


@fault(LSE, "lse", "the LSE adds a base-2 logarithm to a natural maximum")
def lse_sum_in_base_two(lse: Any, at: HeadModel) -> Any:
    return at.largest + np.log2(at.total)


@fault(LSE, "lse", "the maximum in the LSE lacks the scale")
def lse_maximum_unscaled(lse: Any, at: HeadModel) -> Any:
    return at.largest / at.scale + np.log(at.total)


@fault(HEADS, "heads", "query head h reads KV head h % Hkv")
def heads_interleaved(heads: Any, at: HeadModel) -> Any:
    return at.own_head + at.problem.kv_heads * at.members


@fault(HEADS, "kv_head", "every head reads KV head 0")
def first_kv_head(kv_head: Any, at: HeadModel) -> Any:
    return 0


@fault(HEADS, "list_head", "every head uses the index lists of KV head 0")
def first_head_lists(list_head: Any, at: HeadModel) -> Any:
    return 0


@fault(HEADS, "q", "heads from 16 on in a group use the queries of the first 16")
def first_heads_repeat(q: Any, at: HeadModel) -> Any:
    return q[np.arange(len(q)) % 16]


@fault(HEADS, "q", "channels past the largest power of two in D are dropped")
def channels_round_down(q: Any, at: HeadModel) -> Any:
    return q * (np.arange(q.shape[2]) < 2 ** (q.shape[2].bit_length() - 1))


@fault(HEADS, "out", "only the first D channels of out are computed")
def value_dim_is_head_dim(out: Any, at: HeadModel) -> Any:
    return out * (np.arange(out.shape[2]) < at.problem.head_dim)


@fault(HEADS, "out", "only the first 128 channels of out are computed")
def first_128_channels(out: Any, at: HeadModel) -> Any:
    return out * (np.arange(out.shape[2]) < 128)


@fault(HEADS, "scale", "the scale argument is ignored for D ** -0.5")
def default_scale(scale: Any, at: HeadModel) -> Any:
    return at.problem.head_dim**-0.5


@fault(HEADS, "scale", "the scale is that of D rounded up to a power of two")
def scale_of_padded_dim(scale: Any, at: HeadModel) -> Any:
    return scale * (at.problem.head_dim / 2 ** (at.problem.head_dim - 1).bit_length()) ** 0.5


@fault(HEADS, "scale", "the scale is not applied")
def no_scale(scale: Any, at: HeadModel) -> Any:
    return 1.0


@fault(HEADS, "scale", "the scale's sign is lost")
def scale_without_sign(scale: Any, at: HeadModel) -> Any:
    return abs(scale)


@fault(HEADS, "scale", "exp2 is used without the factor log2(e)")
def exp2_for_exp(scale: Any, at: HeadModel) -> Any:
    return scale / LOG2_E


@fault(HEADS, "scale", "the factor log2(e) is applied once too often")
def log2_e_twice(scale: Any, at: HeadModel) -> Any:
    return scale * LOG2_E


@fault(PRECISION, "scale", "the scale is 0.5% too large")
def scale_half_a_percent_off(scale: Any, at: HeadModel) -> Any:
    return scale * 1.005


@fault(PRECISION, "weights", "probabilities are rounded to bfloat16")
def weights_in_bfloat16(weights: Any, at: HeadModel) -> Any:
    return PRECISIONS["bfloat16"].round(weights)


@fault(PRECISION, "logits", "q · k is rounded to the dtype before the scale, and overflows")
def product_in_half(logits: Any, at: HeadModel) -> Any:
    return np.where(at.copies > 0, at.problem.precision.round(logits / at.scale) * at.scale, logits)


def in_visited_blocks(at: HeadModel) -> Any:
    """[Tq, K]: the copies of every key, masked or not, in a block that a query sees part of."""
    return at.selected * (at.keys // at.size * at.size <= at.last_key[:, None])


def against(maxima: Any, at: HeadModel) -> Any:
    """Weights relative to other maxima than the row's."""
    return np.where(at.copies > 0, at.copies * np.exp(at.logits - maxima), 0).astype(np.float32)


def nan_where_the_maximum_falls(is_visited: Any, out: Any, at: HeadModel) -> Any:
    """is_visited: [Tq, K]. A tile far below the ones before it overflows their rescaling."""
    own, so_far, *_ = at.running_maxima()
    overflows = np.isinf(np.exp(so_far - own)) & is_visited
    return np.where(overflows.any(axis=2, keepdims=True), np.nan, out)


def beside_zero_keys(count: Any, total: Any, at: HeadModel) -> Any:
    """The denominator with that many more keys, whose logits are 0."""
    return total + np.where(count > 0, count * np.exp(-at.largest), 0)


def average(weights: Any, at: HeadModel) -> Any:
    return weights @ at.v / np.where(at.empty, 1, weights.sum(axis=2, keepdims=True))
