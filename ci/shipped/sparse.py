"""Models of sparse MLA, merging and top-k. Each is right unless `fault` names one of its faults."""

import math

import torch
from parts import Call, as_if_contiguous, attend, load, merged, round_up
from torch import Tensor

CANDIDATES = 16384  # that FlashInfer's top-k can hold


def sparse_mla(call: Call, fault: str) -> Tensor:
    out = call.new_out()
    for s in call.sequences():
        k, v = call.keys(s)
        ids = call.indices[s.rows, 0].long()
        is_live = (ids >= 0) & (ids < s.tk)
        named = is_live.new_zeros(s.tq, s.tk + 1).scatter(1, ids.where(is_live, s.tk), True)
        shown = named[:, :-1] & call.shown(s)
        result = attend(call.logits(s.rows, k), shown, v.where(shown.any(0)[:, None, None], 0))
        if fault == "vllm-48366":
            result[~is_live[:, :16].any(1)] = math.nan
        if fault == "miles-2079":
            before = (call.key_rows(s).start - 1) * call.k.stride(0) + call.count(v.shape[-1])
            result[(ids == -1).any(1)] += 0 * load(call.k, before)
        out[s.rows] = result
    return out


def merge(outs: Tensor, lses: Tensor, fault: str) -> tuple[Tensor, Tensor]:
    """[tokens, Hq, 2, Dv] and [tokens, Hq, 2]"""
    if fault == "vllm-18807":
        outs = as_if_contiguous(outs)
    is_empty = lses.isneginf()
    out, lse = merged(outs.float().masked_fill(is_empty[..., None], 0), lses)
    if fault == "vllm-28181":
        out[is_empty.all(-1)] = math.nan
    return out.to(outs.dtype), lse


def top_k(scores: Tensor, starts: Tensor, ends: Tensor, count: int, fault: str) -> Tensor:
    """[rows, keys] and each row's range give indices [rows, count]."""
    starts, lengths = starts[:, None], (ends - starts)[:, None]
    if fault == "flashinfer-2308":  # a row that is taken whole is not loaded
        lengths = lengths.where(lengths <= count, round_up(lengths, math.gcd(scores.shape[1], 4)))
    columns = torch.arange(scores.shape[1], device=scores.device)
    is_candidate = (columns >= starts) & (columns < starts + lengths)
    count_here = min(count, len(columns))
    best = scores.where(is_candidate, -math.inf).topk(count_here)
    if fault == "flashinfer-2605":
        bins, threshold = (x.half().view(torch.int16) >> 8 for x in (scores, best.values[:, -1:]))
        in_bin = is_candidate & (bins == threshold)
        is_candidate &= ~in_bin | (in_bin.cumsum(1) <= CANDIDATES)
        best = scores.where(is_candidate, -math.inf).topk(count_here)
    indices = best.indices.where(is_candidate.gather(1, best.indices), -1).int()
    return torch.nn.functional.pad(indices, (0, count - count_here), value=-1)
