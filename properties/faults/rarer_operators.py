"""Rarer faults of the operators that do more than attend, or something else."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from sparsecheck.properties.faults.model import HeadModel
from sparsecheck.properties.faults.registry import FAULTS, RARER, Fault, rare, variant
from sparsecheck.properties.faults.slips import KEY_TILES, LIMITS
from sparsecheck.spec.precision import PRECISIONS
from sparsecheck.spec.problem import Merge, Ranged, TopK
from sparsecheck.spec.quantized import FP8, LEAST_QUANTIZED
from sparsecheck.spec.tensors import BRANCHES


@rare("lses", "the parts are averaged, not weighted by their LSEs", "merging")
def parts_averaged(lses: Any, problem: Merge) -> Any:
    return np.where(np.isinf(lses), lses, 0)


@rare("lses", "an empty part counts with an LSE of 0", "merging")
def empty_part_counts(lses: Any, problem: Merge) -> Any:
    return np.where(np.isinf(lses), 0, lses)


@rare("lses", "an LSE of +inf is not taken for an empty part's", "merging")
def infinite_lse_counts(lses: Any, problem: Merge) -> Any:
    return np.where(problem.partial_lse == np.inf, np.inf, lses)


@rare("lses", "a part whose LSE is huge, of either sign, is taken for empty", "merging")
def huge_lse_is_empty(lses: Any, problem: Merge) -> Any:
    return np.where(abs(lses) > 1e4, -np.inf, lses)


@rare("chosen", "the columns of scores that tie are added up", "choice")
def tied_columns_summed(indices: Any, problem: TopK) -> Any:
    sums = []
    for chosen, scores, inside in zip(indices, problem.scores, problem.in_range(), strict=True):
        tie = np.unique(scores, return_inverse=True)[1]
        sums.append(np.bincount(tie, np.arange(problem.keys) * inside)[tie[chosen]])
    return np.where(indices < 0, -1, np.array(sums, int))


@rare("ranking_lse", "blocks are ranked against each head's maximum, not its LSE", "stages")
def ranking_lse_without_sum(lse: Any, at: Any) -> Any:
    return at.logits.max(axis=3, keepdims=True)


@rare("group", "a head that pads the group, with q = 0, joins its maximum", "pooling")
def padding_heads_pooled(maxima: Any, at: HeadModel) -> Any:
    position = at.position[:, None]
    return np.maximum(maxima, (at.keys[:: at.size] <= position) / (position + 1))


@rare("candidates", "negative scores are taken for masked", "choice")
def negatives_dropped(inside: Any, problem: TopK) -> Any:
    return inside & (problem.scores >= 0)


@rare("past_the_row", "the lanes past a row's end hold scores of 0", "choice")
def row_padded_with_zeros(score: Any, problem: TopK) -> Any:
    return 0.0


@rare("ranks", "the lowest scores are chosen", "choice")
def ranks_reversed(scores: Any, problem: TopK) -> Any:
    return -scores


@rare("ranks", "negative scores are ranked as 0", "choice")
def negatives_clipped(scores: Any, problem: TopK) -> Any:
    return scores.clip(0)


@rare("chosen", "the last of the chosen columns is left out", "choice")
def last_column_lost(indices: Any, problem: TopK) -> Any:
    is_full = (indices >= 0).all(axis=1, keepdims=True)
    return np.where(is_full & (indices == indices.max(axis=1, keepdims=True)), -1, indices)


@rare("ends", "a range's end is taken for its length", "ranges")
def end_for_length(ends: Any, problem: Ranged) -> Any:
    return ends + problem.starts


@rare("ends", "a range's length is taken for its end", "ranges")
def length_for_end(ends: Any, problem: Ranged) -> Any:
    return ends - problem.starts


@rare("ends", "every range runs to the last key", "ranges")
def range_has_no_end(ends: Any, problem: Ranged) -> Any:
    return np.full_like(ends, problem.keys)


@rare("ranks", "a range's scores are read from its row's start", "choice")
def scores_from_row_start(scores: Any, problem: TopK) -> Any:
    columns = (np.arange(problem.keys) - problem.starts[:, None]).clip(0)
    return np.take_along_axis(scores, columns, axis=1)


@rare("ranks", "it takes a range's first columns, whatever their scores", "choice")
def scores_ignored(scores: Any, problem: TopK) -> Any:
    return np.zeros_like(scores)


@rare("pooled_p", "a block's largest logit starts at 0, not at -inf", "pooling")
def block_maximum_from_zero(p: Any, at: HeadModel) -> Any:
    return np.maximum(p, np.exp(-at.lse) * (at.copies > 0))


@rare("k_scale", "the logits are divided by the keys' scales", "scoring")
def k_scale_inverted(k_scale: Any, problem: Any) -> Any:
    return 1 / k_scale


@rare("relu", "the ReLU is an absolute value", "scoring")
def relu_is_abs(relu: Any, at: Any) -> Any:
    return abs(at.dots)


@rare("head_weights", "the heads' weights are ignored", "scoring")
def weights_ignored(weights: Any, problem: Any) -> Any:
    return np.ones_like(weights)


@rare("head_weights", "the heads' weights lose their sign", "scoring")
def weights_unsigned(weights: Any, problem: Any) -> Any:
    return abs(weights)


@rare("means", "a ragged block's sum is divided by the block size", "stages")
def ragged_mean_over_block(means: Any, at: Any) -> Any:
    return _divided(at.size, means, at)


@rare("forced", "the query's own block is not forced", "stages")
def own_block_not_forced(is_forced: Any, at: Any) -> Any:
    return is_forced & ((at.blocks != at.position[:, None, None] // at.size) | (at.blocks == 0))


@rare("tiles", "the tokens of a tile are averaged, not maximised", "pooling")
def averages_tokens(tiles: Any, at: HeadModel) -> Any:
    starts = at.keys[:: at.size]
    return np.add.reduceat(at.pooled, starts, axis=1) / at.size


@rare("tiles", "every token of a tile is divided by the first one's denominator", "pooling")
def lse_of_first_token(tiles: Any, at: HeadModel) -> Any:
    first = at.lse[:, np.arange(at.span.q_len) // at.size * at.size]
    return np.maximum.reduceat(at.pooled * np.exp(at.lse - first), at.keys[:: at.size], axis=1)


@rare("sums", "the ReLU follows the sum over the heads", "scoring")
def relu_after_sum(sums: Any, at: Any) -> Any:
    return (at.weights[..., None] * at.dots).sum(axis=1).clip(0)


@rare("dots", "a head's products are added to those of the heads before it", "scoring")
def dots_not_cleared(dots: Any, problem: Any) -> Any:
    return dots.cumsum(axis=1)


@rare("importance", "blocks are ranked from the least important up", "stages")
def importance_reversed(importance: Any, at: Any) -> Any:
    return at.problem.group - importance


@rare("importance", "blocks are ranked by a group's summed logits, not probabilities", "stages")
def ranked_by_logits(importance: Any, at: Any) -> Any:
    return np.exp(np.log(at.p).mean(axis=2))


@rare("least", "the floor applies to the scale, not to the largest size", "chain")
def floor_after_division(least: Any, problem: Any) -> Any:
    return PRECISIONS[FP8].largest * LEAST_QUANTIZED


@rare("largest", "the floor is added to the largest size", "chain")
def floor_added(largest: Any, problem: Any) -> Any:
    return largest + np.float32(LEAST_QUANTIZED)


@rare("scales", "a scale's inverse stands for it", "chain")
def scales_inverted(scales: Any, problem: Any) -> Any:
    return 1 / scales


@rare("exponents", "scales are rounded down to a power of two, not up", "chain")
def scales_round_down(exponents: Any, exact: Any) -> Any:
    return np.floor(exact)


@rare("exponents", "scales are rounded to the nearest power of two, not up", "chain")
def scales_round_to_nearest(exponents: Any, exact: Any) -> Any:
    return np.round(exact)


def of_other_operators() -> Iterator[Fault]:
    for word, part in (("first", 0), ("last", -1)):
        words, change = f"a row is empty if its {word} part is", partial(_emptied_by, part)
        yield variant("empty-part-empties-row", words, "lses", change, ("merging",))
    for branch in BRANCHES:
        for other in (other for other in BRANCHES if other != branch):
            words = f"the {branch} branch is gated with g_{other}"
            yield variant("wrong-gate", words, "gates", partial(_gated, branch, other), ("stages",))
            words = f"the {branch} branch is gated with 1 - g_{other}"
            change = partial(_complementary, branch, other)
            yield variant("wrong-gate", words, "gates", change, ("stages",))
        for gate, words in ((0, "is left out"), (1, "is not gated")):
            change = partial(_gated, branch, gate)
            yield variant(
                "wrong-gate", f"the {branch} branch {words}", "gates", change, ("stages",)
            )
    for rank in (0.0, 0.5, 1.0):
        for of_a_head in (True, False):
            words, change = (
                f"a forced block only ranks as {rank:g}",
                partial(_rank, rank, of_a_head),
            )
            yield variant("forced-rank-finite", words, "forced_rank", change, ("stages",))
    negatives, zero = RARER["negatives-dropped"], FAULTS["pads-with-zero"]
    words = f"{negatives.cause.text}, and column 0 fills their slots"
    yield negatives._replace(cause=negatives.cause._replace(text=words), beside=zero)
    for words, rounding in (("toward 0", np.trunc), ("down", np.floor), ("up", np.ceil)):
        words, change = (
            f"values are rounded {words} on their way to fp8",
            partial(_to_fp8, rounding, 3),
        )
        yield variant("fp8-truncated", words, "quotients", change, ("chain",))
    for tile in (None, *LIMITS[4:]):
        words = "of the scores that tie" + f" in a tile of {tile} keys" * bool(tile)
        words, change = f"{words}, only one is ever taken", partial(_without_ties, tile)
        yield variant("ties-struck-together", words, "candidates", change, ("choice",))
    for bits in range(4, 20, 4):
        words = f"scores are compared without their last {bits} bits"
        coarse = variant("ranks-coarse", words, "ranks", partial(_coarse, bits), ("choice",))
        yield coarse._replace(follows_order=True)
    for bits in range(0, 20, 4):
        words = "it takes the first k columns that reach the threshold"
        words += f", which lacks its last {bits} bits" if bits else ", so ties push out better ones"
        yield variant("first-to-reach", words, "ranks", partial(_first_to_reach, bits), ("choice",))
    for tile in KEY_TILES:
        words, change = f"a block's sum is divided by {tile}", partial(_divided, tile)
        yield variant("means-divisor", words, "means", change, ("stages",))
        words = f"a block's maximum is the running one, in tiles of {tile} queries"
        yield variant("running-maximum", words, "pool1d", partial(_running, tile), ("pooling",))
    for limit in (127, 224, 240):  # of int8, and the two that are used for e4m3fnuz
        for low, high in ((-limit, limit), (-limit, 448), (-448, limit)):
            words, change = f"values are clamped to {low}..{high}", partial(_clamped, low, high)
            yield variant("fp8-clamped", words, "quotients", change, ("chain",))
    for bits in (1, 2):
        words = f"values keep {bits} of fp8's 3 mantissa bits"
        yield variant(
            "fp8-coarse", words, "quotients", partial(_to_fp8, np.round, bits), ("chain",)
        )


def _emptied_by(part: int, lses: Any, problem: Merge) -> Any:
    return np.where(np.isinf(lses[..., part, None]), -np.inf, lses)


def _divided(divisor: int, means: Any, at: Any) -> Any:
    return means * at.lengths[:, None, None] / divisor


def _running(tile: int, pooled: Any, at: HeadModel) -> Any:
    reach = np.minimum(at.position // tile * tile + tile, at.span.k_len)
    return np.maximum.accumulate(pooled, axis=2) * (at.keys[:: at.size] < reach[:, None])


def _gated(branch: str, gate: str | int, gates: Any, at: Any) -> Any:
    wrong = gates.get(gate, gates["slc"]) if isinstance(gate, str) else gate + 0 * gates["slc"]
    return gates | {branch: wrong} if branch in gates else gates


def _complementary(branch: str, other: str, gates: Any, at: Any) -> Any:
    return gates | {branch: 1 - gates[other]} if {branch, other} <= gates.keys() else gates


def _rank(rank: float, of_a_head: bool, forced: Any, at: Any) -> Any:
    return rank * (at.problem.group if of_a_head else 1)


def _to_fp8(rounding: Any, bits: int, quotients: Any, problem: Any) -> Any:
    step = 2 ** (np.floor(np.log2(np.maximum(abs(quotients), 2**-6))) - bits)
    return rounding(quotients / step) * step


def _clamped(low: int, high: int, quotients: Any, problem: Any) -> Any:
    return quotients.clip(low, high)


def _first_to_reach(bits: int, scores: Any, problem: TopK) -> Any:
    ranks = np.where(problem.in_range(), _coarse(bits, scores, problem), -np.inf)
    threshold = np.sort(ranks)[:, -problem.top_k :][:, :1]
    return np.where(ranks >= threshold, -np.arange(problem.keys), -np.inf)


def _without_ties(tile: int | None, inside: Any, problem: TopK) -> Any:
    scores = np.where(inside, problem.scores, np.nan)
    order = scores.argsort(kind="stable")
    ordered = np.take_along_axis(scores, order, 1)
    is_repeat = ordered == np.roll(ordered, 1, axis=1)
    is_repeat &= np.diff(order // (tile or problem.keys), prepend=-1) == 0
    return inside & ~np.take_along_axis(is_repeat, order.argsort(), 1)


def _coarse(bits: int, scores: Any, problem: TopK) -> Any:
    return (scores.view(np.int32) >> bits << bits).view(np.float32)
