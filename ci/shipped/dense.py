"""Models of kernels without a cache. Each is right unless `fault` names one of its faults."""

import math
from dataclasses import replace

import torch
from parts import (
    LN2,
    Call,
    Sequence,
    as_if_contiguous,
    attend,
    load,
    offsets,
    round_up,
    softmax,
    store,
    weighted,
)
from torch import Tensor
from torch.nn.functional import pad


def forward(call: Call, fault: str) -> Tensor:
    if fault == "flash-attention-2470" and not call.is_packed and not len(call.k):
        raise RuntimeError("an illegal instruction: a tile was loaded from an empty tensor")
    if fault == "flash-attention-2666" and call.q.shape[-1] == 256:
        q, k, v = map(as_if_contiguous, (call.q, call.k, call.v))
        call = replace(call, q=q, k=k, v=v)
    out = call.new_out()
    if fault == "pytorch-136905":
        out = out.new_empty_strided(out.shape, call.q.stride())
    for s in call.sequences():
        (k, v), shown = call.keys(s), call.shown(s)
        if fault == "tilelang-864" and call.causal:
            shown &= call.count(s.tk) < round_up(call.count(s.tq)[:, None] + 1, 64)
        if fault == "tilelang-1222" and not call.causal:
            k, v = (pad(x, (0, 0, 0, 0, 0, -s.tk % 64)) for x in (k, v))
            shown = pad(shown, (0, -s.tk % 64), value=True)
        result = attend(call.logits(s.rows, k), shown, v)
        if fault == "flash-attention-a3a257c" and call.is_packed and call.causal and not s.tk:
            result = result.new_zeros(min(round_up(s.tq, 128), len(out)), *out.shape[1:])
        distances = s.rows.start * out.stride(0) + offsets(result.shape, out.stride(), out.device)
        store(out, distances, result)
    return out


def biased(call: Call, fault: str) -> Tensor:
    """SDPA with a float mask, in tiles of 64 queries."""
    out = call.new_out()
    for s in call.sequences():
        for first in range(0, s.tq, 64):
            tile = biased_tile(call, s, first, fault)
            out[s.rows][first : first + 64] = tile
    return out


def biased_tile(call: Call, s: Sequence, first: int, fault: str) -> Tensor:
    """[at most 64, Hq, Dv]"""
    k, v = call.keys(s)
    whole, count = call.bias[s.rows, :, : s.tk].transpose(0, 1), min(64, s.tq - first)
    bias = whole[:, first : first + count]  # [Hq, count, Tk]
    if fault == "pytorch-187225" and first * s.tk >= 2**32:
        place = first * s.tk % 2**32 + offsets((count, s.tk), (s.tk, 1), k.device)
        bias = whole[:, place // s.tk, place % s.tk]
    if fault == "xformers-952" and count == 1 and k.shape[1] == 1:
        bias = whole.flatten(0, 1)[first : first + len(whole), None]
    if fault == "segment-anything-fast-71":
        bias = bias.float() * LN2
    rows = slice(s.rows.start + first, s.rows.start + first + count)
    shown = bias != -math.inf
    out = attend(call.logits(rows, k) + bias, shown, v)
    if fault == "pytorch-130014":  # a row without any key was NaN by design, and is left aside
        out[(shown.any(-1) & ~shown[..., :512].any(-1)).T] = math.nan
    return out


def trained(call: Call, fault: str) -> dict[str, Tensor]:
    """A forward, and with a dO its backward."""
    out = forward(call, "")
    if call.grad_out is None:
        return {"out": out}
    grad_out = call.grad_out if call.grad_out.stride(-1) == 1 else call.grad_out.contiguous()
    dq, dk, dv = (x.new_zeros(x.shape) for x in (call.q, call.k, call.v))
    for s in call.sequences():
        o, keys = out[s.rows], call.key_rows(s)
        if fault == "flash-attention-9ee0ff1":  # each tile of 64 rows still starts right
            error = call.count(s.tq) % 64 * (grad_out.stride(0) - o.stride(0))
            o = load(o, offsets(o.shape, o.stride(), o.device) + error[:, None, None])
        dq[s.rows], dk[keys], own_dv = _gradients(call, s, o, grad_out[s.rows].float(), fault)
        distances = keys.start * dv.stride(0) + offsets(own_dv.shape, dv.stride(), dv.device)
        if fault == "fla-690":
            distances += call.count(dv.shape[-1]) // 128 * len(out) * dv.stride(0)
        store(dv, distances, own_dv)
    return {"out": out, "dq": dq, "dk": dk, "dv": dv}


def _gradients(
    call: Call, s: Sequence, out: Tensor, grad_out: Tensor, fault: str
) -> tuple[Tensor, Tensor, Tensor]:
    """One sequence's dq, dk and dv."""
    k, v = call.keys(s)
    p, lse = softmax(call.logits(s.rows, k), call.shown(s))
    delta = (out * grad_out).sum(-1)  # [Tq, Hq]
    q, do = (x.unflatten(1, (-1, call.group)) for x in (call.q[s.rows].float(), grad_out))
    # Of programs that race to store their share of the channels, let the last one win.
    channels = slice((v.shape[-1] - 1) // 64 * 64 if fault == "fla-941" else 0, None)
    dp = torch.einsum("ihgd,jhd->hgij", do[..., channels], v[..., channels]).flatten(0, 1)
    ds = p * (dp - delta.T[..., None]) * call.scale
    dq = weighted(ds, k)
    if s.tk % 128:  # zeros pad the last tile of K
        padding_ds = (-delta * (-lse).exp()).to(call.q.dtype)[..., None]
        if fault == "flash-attention-a4f148b" and not call.causal:
            dq += padding_ds * 0
        if fault == "flash-attention-443" and call.causal:
            dq[round_up(s.tk, 128) :] += padding_ds[round_up(s.tk, 128) :] * 0
    dk, dv = (
        torch.einsum("hgij,ihgd->jhd", weights.unflatten(0, (-1, call.group)), x)
        for weights, x in ((ds, q), (p, do))
    )
    return dq, dk, dv
