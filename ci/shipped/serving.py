"""Models of kernels over a cache. Each is right unless `fault` names one of its faults."""

import math
from dataclasses import replace

import torch
from parts import (
    LN2,
    Call,
    Sequence,
    attend,
    load,
    merged,
    offsets,
    round_up,
    softmax,
    store,
    weighted,
)
from torch import Tensor


def unified(call: Call, fault: str) -> Tensor:
    """vLLM's Triton kernels, which walk tiles of 32 keys."""
    if fault == "vllm-4405":
        call = replace(call, window=None)
    out = call.new_out()
    for s in call.sequences():
        first = max(0, s.tk - s.tq - call.window + 1) if call.window else 0
        if fault == "vllm-30887":
            first -= first % 32
        k, v = (x[first:] for x in call.keys(s))
        logits = call.logits(s.rows, k)
        if fault == "vllm-56579" and call.softcap:
            up, down = (logits / call.softcap).exp(), (-logits / call.softcap).exp()
            logits = call.softcap * (up - down) / (up + down)
        else:
            logits = call.capped(logits)
        sinks = None if call.sinks is None else call.sinks[:, None, None]
        out[s.rows] = attend(logits, call.shown(s)[:, first:], v, sinks)
    return out


def decode(call: Call, fault: str) -> Tensor:
    """One query for each sequence. The splits' results go into one list, and are then merged."""
    if fault == "flashinfer-787":
        call = replace(call, scale=call.scale * LN2)
    out, work, start = call.new_out(), [], 0
    for s in call.sequences():
        parts = _decoded_parts(call, s, fault)
        work += parts
        count = 0 if fault == "flashinfer-363" and call.splits > 1 and not s.tk else len(parts)
        if own := work[start : start + count]:
            out[s.rows] = merged(*(torch.stack(x, 2) for x in zip(*own, strict=True)))[0]
        else:
            out[s.rows] = 0
        start += count
    return out


def _decoded_parts(call: Call, s: Sequence, fault: str) -> list[tuple[Tensor, Tensor]]:
    """out [1, Hq, Dv] and LSE [1, Hq] of each split."""
    places = s.tk
    if fault in ("vllm-53856", "flashinfer-942"):
        places = round_up(s.tk, call.k.shape[1])
    if fault == "vllm-47671":
        pages = call.block_table[s.number, : -(-s.tk // call.k.shape[1])]
        if (pages.long() * call.k.stride(0) >= 2**31).any():
            raise RuntimeError("an illegal memory access: a page's offset is negative")
    k, v = call.keys(s, places)
    logits, shown = call.capped(call.logits(s.rows, k)), call.shown(s, places)
    if fault == "flashinfer-350" and call.softcap and (spare := -s.tk % 8):
        logits = torch.nn.functional.pad(logits, (0, spare), value=-call.softcap)
        shown = torch.nn.functional.pad(shown, (0, spare), value=True)
        v = torch.nn.functional.pad(v, (0, 0, 0, 0, 0, spare))
    if fault == "executorch-22133" and s.tk:
        weights = (logits - 5).exp() * shown
        total = weights.sum(-1).T
        return [(weighted(weights, v) / total[..., None], total.log() + 5)]

    splits = call.splits if fault == "aiter-3641" else max(1, min(call.splits, s.tk))
    size, parts = s.tk // splits, []
    for split in range(splits):
        own = slice(split * size, None if split == splits - 1 else (split + 1) * size)
        if fault == "tilelang-575":
            own = slice(own.start, own.start + round_up(size, 128))
        weights, lse = softmax(logits[..., own], shown[:, own])
        part = weighted(weights, v[own])
        if fault == "aiter-3641" and not len(v[own]):
            part = part / 0
        parts.append((part, lse))
    return parts


def speculative(call: Call, fault: str) -> Tensor:
    """XQA, whose rows are a few query tokens times one KV head's group."""
    out, sinks = call.new_out(), call.sinks
    if sinks is not None:
        lanes = call.group
        if fault == "flashinfer-4525":
            lanes = min(round_up(lanes, 8), 2 * lanes)
        distances = offsets((call.k.shape[2], lanes), (call.group, 1), out.device)
        sinks = load(sinks, distances)[:, : call.group].reshape(-1, 1, 1)
    for s in call.sequences():
        k, v = call.live_keys(s)
        if fault == "flashinfer-3022" and v.shape[-1] == 256 and call.v.shape[1] < 64:
            j = call.count(s.tk)
            v = v[j - j % 64 // 32 * 32]
        own = sinks
        if fault == "tensorrt-llm-15739" and sinks is not None:
            own = sinks.where(call.count(s.tq)[:, None] == 0, -math.inf)
        out[s.rows] = attend(call.logits(s.rows, k), call.shown(s), v, own)
    return out


def batch_prefill(call: Call, fault: str) -> Tensor:
    """FlashInfer's prefill: tiles of 128 (token, head of a group) rows, and of 64 keys."""
    if fault == "flashinfer-1072":
        call = replace(call, scale=call.q.shape[-1] ** -0.5)
    out = call.new_out()
    strides = call.q.stride() if fault == "flashinfer-1865" else out.stride()
    distances = offsets(out.shape, strides, out.device)
    for s in call.sequences():
        k, v = call.live_keys(s)
        row = call.count(s.tq)[:, None] * call.group + call.count(out.shape[1]) % call.group
        rows_so_far = round_up(row + 1, 128)  # [Tq, Hq]
        if fault != "flashinfer-1148":
            rows_so_far = round_up(rows_so_far, call.group)
        end = s.tk - s.tq + rows_so_far // call.group if call.causal else s.tk + 0 * row
        is_walked = call.count(s.tk) < round_up(end, 64).T[..., None]
        result = attend(call.capped(call.logits(s.rows, k)), call.shown(s) & is_walked, v)
        is_written = (end >= 0) | (fault != "flashinfer-1533")
        store(out, distances[s.rows][is_written], result[is_written])
    return out


def split_prefill(call: Call, fault: str) -> tuple[Tensor, Tensor]:
    """FlashAttention 2 over pages. If all sequences decode, a group's heads become the queries."""
    out, lse = call.new_out(), call.q.new_empty(call.q.shape[:2], dtype=torch.float32)
    is_swapped = set(call.q_lens) == {1} and call.group > 1 and not call.window
    for s in call.sequences():
        k, v = call.live_keys(s)
        weights, own_lse = softmax(call.logits(s.rows, k), call.shown(s))
        rows = s.rows
        if fault == "flash-attention-2550" and call.splits > 1 and not is_swapped:
            rows = slice(0, s.tq)
        out[rows], lse[s.rows] = weighted(weights, v), own_lse
    if fault == "vllm-flash-attention-87" and call.splits > 1 and is_swapped:
        lse = lse.T.reshape(-1, len(lse), call.group).transpose(0, 1).flatten(1)
    return out, lse
