"""Right kernels in numpy, each rounding where some real kernel does."""

import math
from dataclasses import dataclass

import numpy as np

from sparsecheck.spec.precision import TF32
from sparsecheck.spec.verdict import Result


@dataclass(frozen=True)
class Style:
    folds_into_q: float | None = None  # rounds q × scale × this
    backward_folds_into_k: bool = False
    rounds_scale: bool = False
    rounds_logits: bool = False
    sums_rounded_weights: bool = False
    normalises_first: bool = False
    rounds_dp: bool = False
    scales_ds_first: bool = False
    rounds_each_head: bool = False


STYLES = {
    "flash": Style(rounds_each_head=True),
    "fla": Style(folds_into_q=1.0),
    "base 2": Style(folds_into_q=math.log2(math.e), sums_rounded_weights=True),
    "tutorial": Style(backward_folds_into_k=True, scales_ds_first=True),
    "narrow scale": Style(rounds_scale=True),
    "eager": Style(rounds_logits=True, normalises_first=True, rounds_dp=True),
}


def visible(case, span, kv_head):
    """[Tq, Tk], written without the oracle's help."""
    selection = case.selection
    ids = selection.indices[span.queries, kv_head]
    counts = selection.width if selection.counts is None else selection.counts
    counts = counts if isinstance(counts, int) else counts[span.queries, kv_head, None]
    ids = np.where(np.arange(selection.width) < counts, ids, -1)
    mask = (ids[:, :, None] == np.arange(span.k_len) // selection.block_size).any(axis=1)
    if case.causal:
        mask &= np.tri(span.q_len, span.k_len, span.k_len - span.q_len, dtype=bool)
    return mask


def simulate(case, style=STYLES["flash"], mask_of=visible):
    tensors = {n: np.zeros(case.shape_of(n), np.float32) for n in ("out", "lse", "dq", "dk", "dv")}
    upstream = np.zeros_like(tensors["out"]) if case.grad_out is None else case.grad_out
    for span in case.sequences():
        for kv_head in range(case.kv_heads):
            mask = mask_of(case, span, kv_head)
            rows = span.queries, slice(kv_head * case.group, (kv_head + 1) * case.group)
            keys = span.keys, kv_head
            k, v = (np.where(mask.any(axis=0)[:, None], x[keys], 0) for x in (case.k, case.v))
            q, grad_out = (x[rows].transpose(1, 0, 2) for x in (case.q, upstream))
            with np.errstate(all="ignore"):
                out, lse, dq, dk, dv = _group(case, style, q, k, v, grad_out, mask)
            tensors["out"][rows], tensors["dq"][rows] = out.swapaxes(0, 1), dq.swapaxes(0, 1)
            tensors["lse"][rows], tensors["dk"][keys], tensors["dv"][keys] = lse.T, dk, dv
    return Result(tensors)


def _cut_to_tf32(values):
    bits = np.ascontiguousarray(values, dtype=np.float32).view(np.uint32)
    return (bits & np.uint32(0xFFFFE000)).view(np.float32)


def _group(case, style, q, k, v, grad_out, mask):
    """q and grad_out: [group, Tq, channels]."""
    rounded, scale = case.precision.round, np.float32(case.scale)
    if case.precision is TF32:
        rounded = _cut_to_tf32
        q, k, v, grad_out = map(rounded, (q, k, v, grad_out))

    def maybe(wanted, values):
        return rounded(values) if wanted else values

    scale = maybe(style.rounds_scale, np.full(1, scale))[0]
    scaled_q = q * scale
    if style.folds_into_q:
        factor = np.float32(style.folds_into_q)
        scaled_q = rounded(scaled_q * factor) / factor
    logits = np.where(mask, maybe(style.rounds_logits, scaled_q @ k.T), -np.inf)
    largest = np.maximum(logits.max(axis=2, keepdims=True, initial=-np.inf), np.float32(-1e30))
    weights = np.exp(logits - largest)
    total = maybe(style.sums_rounded_weights, weights).sum(axis=2, keepdims=True)
    lse, total = largest + np.log(total), np.maximum(total, 1)
    if style.normalises_first:
        out = rounded(rounded(weights / total) @ v)
    else:
        out = rounded(rounded(weights) @ v / total)

    if style.backward_folds_into_k:
        logits = q @ rounded(k * scale).T
    p = np.where(mask, np.exp(logits - lse), 0)
    dp = maybe(style.rounds_dp, grad_out @ v.T)
    ds = p * (dp - (grad_out * out).sum(axis=2, keepdims=True))
    ds = rounded(ds * scale) / scale if style.scales_ds_first else rounded(ds)
    dk = maybe(style.rounds_each_head, ds.swapaxes(1, 2) @ scaled_q).sum(axis=0)
    dv = maybe(style.rounds_each_head, rounded(p).swapaxes(1, 2) @ grad_out).sum(axis=0)
    return out, lse[..., 0], rounded(ds @ k * scale), rounded(dk), rounded(dv)
