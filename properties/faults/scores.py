"""Faults in the soft cap, ALiBi, a bias, `score_mod` and the gradient of the LSE."""

from typing import Any

import numpy as np

from sparsecheck.properties.faults.model import HeadModel
from sparsecheck.properties.faults.registry import fault

CAPS, ALIBI, BIASES = "soft caps", "ALiBi", "biases"
SCORE_MODS, GRAD_LSE = "score_mod", "gradient of the LSE"


@fault(
    CAPS, "capped", "the cap gives x × tanh x, not c × tanh x, with x = s / c", needs=("softcap",)
)
def cap_multiplies_by_x(capped: Any, at: HeadModel) -> Any:
    return at.plain / at.cap * at.tanh


@fault(CAPS, "capped", "the soft cap is ignored", needs=("softcap",))
def cap_ignored(capped: Any, at: HeadModel) -> Any:
    return at.plain


@fault(CAPS, "capped", "q · k is capped before it is scaled", needs=("softcap",))
def cap_before_scale(capped: Any, at: HeadModel) -> Any:
    return at.scale * at.cap * np.tanh(at.plain / (at.scale * at.cap))


@fault(CAPS, "capped", "tanh is made of exp(2x), which overflows", needs=("softcap",))
def cap_overflows(capped: Any, at: HeadModel) -> Any:
    return np.where(np.isinf(np.exp(2 * at.plain / at.cap)), np.nan, capped)


@fault(CAPS, "cap_slope", "ds lacks the cap's derivative", needs=("softcap",))
def cap_without_slope(slope: Any, at: HeadModel) -> Any:
    return 1.0


@fault(ALIBI, "distances", "ALiBi favours later keys: its distance lacks the abs", needs=("alibi",))
def alibi_signed(distances: Any, at: HeadModel) -> Any:
    return at.position[:, None] - at.keys


@fault(ALIBI, "behind", "ALiBi's distance ignores Tk - Tq", needs=("alibi",))
def alibi_top_left(behind: Any, at: HeadModel) -> Any:
    return np.arange(at.span.q_len)[:, None] - at.keys


@fault(ALIBI, "slopes_at", "the slopes are indexed by the KV head", needs=("alibi",))
def slope_of_kv_head(index: Any, at: HeadModel) -> Any:
    return index[0], index[1] // at.problem.group


@fault(ALIBI, "slopes_at", "every sequence uses the first one's slopes", needs=("alibi",))
def slopes_of_first_sequence(index: Any, at: HeadModel) -> Any:
    return 0, index[1]


@fault(ALIBI, "slopes", "the slopes are multiplied by the scale", needs=("alibi",))
def slopes_scaled(slopes: Any, at: HeadModel) -> Any:
    return slopes * at.scale


@fault(BIASES, "bias", "the bias is multiplied by the scale", needs=("bias",))
def bias_scaled(bias: Any, at: HeadModel) -> Any:
    return np.where(np.isinf(bias), bias, bias * at.scale)


@fault(BIASES, "bias", "the bias enters exp2 without the factor log2(e)", needs=("bias",))
def bias_in_base_two(bias: Any, at: HeadModel) -> Any:
    return bias * np.log(2)


@fault(BIASES, "bias_heads", "a group shares the bias of its first head", needs=("bias",))
def bias_of_first_head(heads: Any, at: HeadModel) -> Any:
    return heads // at.problem.group * at.problem.group


@fault(BIASES, "dbias", "the bias's gradient is multiplied by the scale", needs=("bias",))
def bias_gradient_scaled(dbias: Any, at: HeadModel) -> Any:
    return dbias * at.scale


@fault(SCORE_MODS, "mod_logits", "score_mod is given q · k without the scale", needs=("score_mod",))
def score_mod_before_scale(logits: Any, at: HeadModel) -> Any:
    return logits / at.scale


@fault(
    SCORE_MODS,
    "score_mod_at",
    "score_mod is given a query's position, not its index",
    needs=("score_mod",),
)
def score_mod_gets_position(pairs: Any, at: HeadModel) -> Any:
    return *pairs[:2], at.position[pairs[2]], pairs[3]


@fault(SCORE_MODS, "mod_slope", "ds lacks score_mod's derivative", needs=("score_mod",))
def score_mod_without_slope(slope: Any, at: HeadModel) -> Any:
    return 1.0


@fault(GRAD_LSE, "grad_lse", "the LSE's gradient is dropped", needs=("grad_lse",))
def lse_gradient_dropped(grad: Any, at: HeadModel) -> Any:
    return 0 * grad


@fault(GRAD_LSE, "grad_lse", "the LSE's gradient has the wrong sign", needs=("grad_lse",))
def lse_gradient_negated(grad: Any, at: HeadModel) -> Any:
    return -grad


@fault(GRAD_LSE, "grad_lse", "the LSE's gradient is taken for one in base 2", needs=("grad_lse",))
def lse_gradient_in_base_two(grad: Any, at: HeadModel) -> Any:
    return grad / np.log(2)
