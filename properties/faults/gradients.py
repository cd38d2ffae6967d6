"""Faults that only the backward has. A masking fault can strike there alone too."""

from typing import Any

import numpy as np

from sparsecheck.properties.faults.model import HeadModel
from sparsecheck.properties.faults.registry import fault
from sparsecheck.spec.styles import STYLES

BACKWARD = "backward"


@fault(BACKWARD, "delta", "the term dO · out is missing from ds")
def no_delta(delta: Any, at: HeadModel) -> Any:
    return np.zeros_like(delta)


@fault(BACKWARD, "delta", "the term dO · out is added to dp, not subtracted")
def delta_added(delta: Any, at: HeadModel) -> Any:
    return -delta


@fault(BACKWARD, "delta", "every head of a group uses the first head's dO · out")
def delta_of_first_head(delta: Any, at: HeadModel) -> Any:
    return delta[:1]


@fault(BACKWARD, "delta", "dO · out covers only the first D channels")
def delta_over_head_dim(delta: Any, at: HeadModel) -> Any:
    return (at.grad_out * at.saved_out)[..., : at.problem.head_dim].sum(axis=2, keepdims=True)


@fault(BACKWARD, "stored_lse", "the LSE is taken for one in base 2")
def backward_lse_in_base_two(stored_lse: Any, at: HeadModel) -> Any:
    return stored_lse * np.float32(np.log(2))


@fault(BACKWARD, "stored_lse", "every head of a group uses the first head's LSE")
def lse_of_first_head(stored_lse: Any, at: HeadModel) -> Any:
    return stored_lse[:1]


@fault(BACKWARD, "p", "p is recomputed by exp2 without the factor log2(e)")
def backward_exp2_for_exp(p: Any, at: HeadModel) -> Any:
    return p ** np.float32(np.log(2))


@fault(BACKWARD, "p", "p is recomputed from logits that lack the scale")
def backward_logits_unscaled(p: Any, at: HeadModel) -> Any:
    return np.where(at.copies > 0, p * np.exp(at.unmasked / at.scale - at.unmasked), 0)


@fault(BACKWARD, "dq", "dq lacks the scale")
def dq_without_scale(dq: Any, at: HeadModel) -> Any:
    return dq / at.scale


@fault(BACKWARD, "dk", "dk lacks the scale")
def dk_without_scale(dk: Any, at: HeadModel) -> Any:
    return dk / at.scale


@fault(BACKWARD, "shares", "dk and dv hold only the first head of each group")
def first_head_only(shares: Any, at: HeadModel) -> Any:
    return np.where(np.arange(len(shares))[:, None, None] == 0, shares, 0)


@fault(BACKWARD, "shares", "dk and dv hold only the last head of each group")
def last_head_only(shares: Any, at: HeadModel) -> Any:
    return first_head_only(shares[::-1], at)[::-1]


@fault(BACKWARD, "shares", "a key's gradient is averaged over the group, not summed")
def group_averaged(shares: Any, at: HeadModel) -> Any:
    return shares / len(shares)


@fault(BACKWARD, "p", "the sequence's last query is left out")
def drops_last_query(p: Any, at: HeadModel) -> Any:
    return p * (np.arange(at.span.q_len) < at.span.q_len - 1)[:, None]


@fault(BACKWARD, "p", "only queries at or after a key are visited")
def backward_assumes_causal(p: Any, at: HeadModel) -> Any:
    return p * (at.keys <= at.position[:, None])


def _recomputed_as(style: str, p: Any, at: HeadModel) -> Any:
    return np.where(at.copies > 0, p * np.exp(at.formed(STYLES[style]) - at.unmasked), 0)


@fault(BACKWARD, "p", "p is recomputed from a rounded k × scale × log2(e), unlike the forward's")
def backward_folds_into_k(p: Any, at: HeadModel) -> Any:
    return _recomputed_as("round(k*scale*log2e)", p, at)


@fault(BACKWARD, "p", "p is recomputed from a rounded k × scale, unlike the forward's")
def backward_folds_scale_into_k(p: Any, at: HeadModel) -> Any:
    return _recomputed_as("round(k*scale)", p, at)
