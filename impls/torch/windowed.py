"""Attention with a window and sinks."""

import torch
from torch import Tensor

from sparsecheck.impls.presets.signatures import DenseArguments, takes
from sparsecheck.impls.torch.attention import attend, by_sequence, distances, require_room


@takes(DenseArguments)
def torch_dense(x: DenseArguments) -> tuple[Tensor, Tensor]:
    require_room(x.q, x.cu_seqlens_q.diff().tolist(), x.cu_seqlens_k.diff().tolist())
    ahead, results = 0 if x.causal else x.lookahead, []
    keys, values = (by_sequence(t, x.cu_seqlens_k) for t in (x.k, x.v))
    for q, k, v in zip(by_sequence(x.q, x.cu_seqlens_q), keys, values, strict=True):
        behind = distances(q, k)
        mask = (behind < (x.window or torch.inf)) & (
            -behind <= (torch.inf if ahead is None else ahead)
        )
        results.append(attend(q, k, v, mask, x.scale))
    out, lse = map(torch.cat, zip(*results, strict=True))
    if x.sinks is not None:
        # A finite stand-in for -inf keeps the gradient of an empty row at 0.
        both = torch.stack([lse.clamp(min=-1e30), x.sinks.float().expand_as(lse)])
        out, lse = out * both.softmax(dim=0)[0, ..., None], both.logsumexp(dim=0)
    return out.to(x.q.dtype), lse
