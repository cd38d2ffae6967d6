"""Scoring and choosing keys within each row's range."""

import torch
from torch import Tensor

from sparsecheck.impls.presets.signatures import IndexerArguments, TopkArguments, takes
from sparsecheck.impls.torch.attention import require_room


@takes(IndexerArguments)
def torch_indexer(x: IndexerArguments) -> Tensor:
    require_room(x.q, [len(x.q)], [len(x.k)])
    by_head = torch.einsum("ihd,jd->ihj", x.q.float(), x.k.float()).relu()
    logits = (x.weights[..., None] * by_head).sum(dim=1) * x.k_scale
    return logits.where(_inside(x.starts, x.ends, len(x.k)), -torch.inf)


@takes(TopkArguments)
def torch_topk(x: TopkArguments) -> Tensor:
    return best_of(x.scores, _inside(x.starts, x.ends, x.scores.shape[1]), x.top_k)


def best_of(scores: Tensor, allowed: Tensor, count: int) -> Tensor:
    """[..., candidates] as int32 [..., count], with -1 where too few are allowed."""
    ranks = scores.double().clamp(-1e300, 1e300).where(allowed, -torch.inf)
    best = torch.nn.functional.pad(ranks, (0, count), value=-torch.inf).topk(count)
    return best.indices.where(best.values > -torch.inf, -1).int()


def _inside(starts: Tensor, ends: Tensor, keys: int) -> Tensor:
    key = torch.arange(keys, device=starts.device)
    return (key >= starts[:, None]) & (key < ends[:, None])
