"""Right kernels in numpy, each rounding where some real kernel does."""

import math
from dataclasses import dataclass

import numpy as np

from sparsecheck.properties.mutants.catalogue import CAPABILITIES
from sparsecheck.recipes.kernel import Launch
from sparsecheck.spec.precision import TF32
from sparsecheck.spec.verdict import Backend, Result

LOG2_E = np.float32(math.log2(math.e))


def _root(scale):
    return np.sqrt(abs(scale))


def _terms(r, q, k, s):
    return np.stack([r(row[:, None] * k).sum(axis=2) for row in q]) * s


# (round, q [G, Tq, D], k [Tk, D], scale) -> logits, all in float32 and without the oracle's help
LOGITS = {
    "float32": lambda r, q, k, s: q @ k.T * s,
    "round(scale)": lambda r, q, k, s: q @ k.T * r(s),
    "round(scale*log2e)": lambda r, q, k, s: q @ k.T * r(s * LOG2_E) / LOG2_E,
    "round(q*scale)": lambda r, q, k, s: r(q * s) @ k.T,
    "round(q*scale*log2e)": lambda r, q, k, s: r(q * s * LOG2_E) @ k.T / LOG2_E,
    "round(k*scale)": lambda r, q, k, s: q @ r(k / (1 / s)).T,
    "round(k*scale*log2e)": lambda r, q, k, s: q @ r(k * (s * LOG2_E)).T / LOG2_E,
    "round(q*round(scale))": lambda r, q, k, s: r(q * r(s)) @ k.T,
    "round(q*round(scale*log2e))": lambda r, q, k, s: r(q * r(s * LOG2_E)) @ k.T / LOG2_E,
    "round(q*sqrt(scale)).round(k*sqrt(scale))": lambda r, q, k, s: (
        r(q * _root(s)) @ r(k * _root(s)).T * np.sign(s)
    ),
    "sum(round(q*k))": _terms,
    "round(q.k)": lambda r, q, k, s: r(q @ k.T) * s,
    "round(round(q.k)*scale)": lambda r, q, k, s: r(r(q @ k.T) * s),
    "round(round(q.k)/round(1/scale))": lambda r, q, k, s: r(r(q @ k.T) / r(1 / s)),
    "round(q.k*scale)": lambda r, q, k, s: r(q @ k.T * s),
    "round(round(q*scale).k)": lambda r, q, k, s: r(r(q * s) @ k.T),
    "round(q.round(k*scale))": lambda r, q, k, s: r(q @ r(k * s).T),
    "round(round(q*sqrt(scale)).round(k*sqrt(scale)))": lambda r, q, k, s: (
        r(r(q * _root(s)) @ r(k * _root(s)).T) * np.sign(s)
    ),
}


@dataclass(frozen=True)
class Model:
    logits: str = "float32"
    backward_logits: str | None = None  # a fault, if they differ
    sums_rounded_weights: bool = False
    normalises_first: bool = False
    rounds_dp: bool = False
    scales_ds_first: bool = False
    rounds_each_head: bool = False


EAGER = Model("round(round(q.k)*scale)", normalises_first=True, rounds_dp=True)
MODELS = {
    "flash": Model(rounds_each_head=True),
    "fla": Model("round(q*scale)"),
    "base 2": Model("round(q*scale*log2e)", sums_rounded_weights=True),
    "folds into k": Model("round(k*scale)", scales_ds_first=True),
    "narrow scale": Model("round(scale)"),
    "eager": EAGER,
}


def visible(case, span, kv_head):
    """[Tq, Tk], written without the oracle's help."""
    selection = case.selection
    ids = selection.indices[span.queries, kv_head]
    counts = selection.width if selection.counts is None else selection.counts
    counts = counts if isinstance(counts, int) else counts[span.queries, kv_head, None]
    ids = np.where(np.arange(selection.width) < counts, ids, -1)
    mask = (ids[:, :, None] == np.arange(span.k_len) // selection.size).any(axis=1)
    if case.attention.causal:
        mask &= np.tri(span.q_len, span.k_len, span.k_len - span.q_len, dtype=bool)
    return mask


def simulate(case, style=MODELS["flash"], mask_of=visible):
    x = case.attention
    tensors = {n: np.zeros(x.shape_of(n), np.float32) for n in ("out", "lse", "dq", "dk", "dv")}
    upstream = np.zeros_like(tensors["out"]) if x.grad_out is None else x.grad_out
    for span in x.sequences():
        for kv_head in range(x.kv_heads):
            mask = mask_of(case, span, kv_head)
            rows = span.queries, slice(kv_head * x.group, (kv_head + 1) * x.group)
            keys = span.keys, kv_head
            k, v = (np.where(mask.any(axis=0)[:, None], each[keys], 0) for each in (x.k, x.v))
            q, grad_out = (each[rows].transpose(1, 0, 2) for each in (x.q, upstream))
            with np.errstate(all="ignore"):
                out, lse, dq, dk, dv = _group(case, style, q, k, v, grad_out, mask)
            tensors["out"][rows], tensors["dq"][rows] = out.swapaxes(0, 1), dq.swapaxes(0, 1)
            tensors["lse"][rows], tensors["dk"][keys], tensors["dv"][keys] = lse.T, dk, dv
    return Result(tensors)


class Simulated:
    """A runner. `model` may be a function of the case."""

    device = "cpu"

    def __init__(self, model, capabilities=CAPABILITIES):
        self._model, self.capabilities = model, capabilities

    def launch(self, case, specialisation=None, repeats=None):
        model = self._model(case) if callable(self._model) else self._model
        return Launch(simulate(case, model), Backend("cpu"))


def _cut_to_tf32(values):
    bits = np.ascontiguousarray(values, dtype=np.float32).view(np.uint32)
    return (bits & np.uint32(0xFFFFE000)).view(np.float32)


def _group(case, style, q, k, v, grad_out, mask):
    """q and grad_out: [group, Tq, channels]."""
    rounded, scale = case.problem.precision.round, np.float32(case.attention.scale)
    if case.problem.precision is TF32:
        rounded = _cut_to_tf32
        q, k, v, grad_out = map(rounded, (q, k, v, grad_out))

    def maybe(wanted, values):
        return rounded(values) if wanted else values

    scale = np.full(1, scale)
    logits = np.where(mask, LOGITS[style.logits](rounded, q, k, scale), -np.inf)
    scaled_q = maybe("round(q*scale)" in style.logits, q * scale)
    largest = np.maximum(logits.max(axis=2, keepdims=True, initial=-np.inf), np.float32(-1e30))
    weights = np.exp(logits - largest)
    total = maybe(style.sums_rounded_weights, weights).sum(axis=2, keepdims=True)
    lse, total = largest + np.log(total), np.maximum(total, 1)
    if style.normalises_first:
        out = rounded(rounded(weights / total) @ v)
    else:
        out = rounded(rounded(weights) @ v / total)

    if style.backward_logits:
        logits = LOGITS[style.backward_logits](rounded, q, k, scale)
    p = np.where(mask, np.exp(logits - lse), 0)
    dp = maybe(style.rounds_dp, grad_out @ v.T)
    ds = p * (dp - (grad_out * out).sum(axis=2, keepdims=True))
    ds = rounded(ds * scale) / scale if style.scales_ds_first else rounded(ds)
    dk = maybe(style.rounds_each_head, ds.swapaxes(1, 2) @ scaled_q).sum(axis=0)
    dv = maybe(style.rounds_each_head, rounded(p).swapaxes(1, 2) @ grad_out).sum(axis=0)
    return out, lse[..., 0], rounded(ds @ k * scale), rounded(dk), rounded(dv)
