"""Dense attention with every feature. Every attention operator is a call of `torch_attention`."""

import torch
from torch import Tensor

from sparsecheck.impls.presets.general import AttentionArguments, MergeArguments
from sparsecheck.impls.presets.signatures import takes
from sparsecheck.impls.torch.attention import attend, require_room
from sparsecheck.impls.torch.keys import Sequence, sequences_of
from sparsecheck.impls.torch.visible import over_pairs, times_seen


@takes(AttentionArguments)
def torch_attention(x: AttentionArguments) -> tuple[Tensor, Tensor]:
    sequences = sequences_of(x)
    require_room(x.q, [len(s.q) for s in sequences], [len(s.k) for s in sequences])
    results = [_attend(x, sequence) for sequence in sequences]
    out, lse = map(torch.cat, zip(*results, strict=True))
    if x.sinks is not None:
        # A finite floor in place of -inf keeps the gradient of an empty row at 0.
        both = torch.stack([lse.clamp(min=-1e30), x.sinks.float().expand_as(lse)])
        out, lse = out * both.softmax(dim=0)[0, ..., None], both.logsumexp(dim=0)
    return out.to(x.q.dtype), lse


@takes(MergeArguments)
def torch_merge(x: MergeArguments) -> tuple[Tensor, Tensor]:
    is_empty = (x.partial_lse == -torch.inf)[..., None]
    parts = x.partial_lse.softmax(dim=2)[..., None] * x.partial_out.float()
    out = parts.masked_fill(is_empty, 0.0).sum(dim=2)
    return out.to(x.partial_out.dtype), x.partial_lse.logsumexp(dim=2)


def _attend(x: AttentionArguments, s: Sequence) -> tuple[Tensor, Tensor]:
    def scored(logits: Tensor) -> Tensor:
        """[Tq, Hq, Tk]"""
        if x.softcap:
            logits = x.softcap * (logits / x.softcap).tanh()
        if x.score_mod:
            logits = over_pairs(x.score_mod, s, logits)
        if x.alibi_slopes is not None:
            slopes = x.alibi_slopes[s.number] if x.alibi_slopes.ndim == 2 else x.alibi_slopes
            logits = logits - slopes[:, None] * (s.positions - s.keys).abs()
        if x.bias is not None:
            logits = logits + x.bias[s.rows, :, : len(s.k)]
        return logits

    return attend(s.q, s.k, s.v, times_seen(x, s), x.scale, scored)
