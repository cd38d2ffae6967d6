"""Public `topk` kernels, at sizes that suit a CPU."""

# mypy: disable-error-code="import-not-found"

import torch
from torch import Tensor
from torch.nn.functional import pad

import sparsecheck
from sparsecheck import CaseView, Domain


def best_by_chunks(scores: Tensor, starts: Tensor, ends: Tensor, top_k: int) -> Tensor:
    """The kernel has no ranges, so the scores outside them become -inf."""
    from sglang.kernels.ops.speculative.dflash_candidates import topk_packed

    keys = torch.arange(scores.shape[1], device=scores.device)
    scores = scores.masked_fill((keys < starts[:, None]) | (keys >= ends[:, None]), -torch.inf)
    values, indices = topk_packed(scores, top_k, 0).split(top_k, dim=1)
    # It strikes a chosen score out with -inf, so the indices of such values repeat.
    return torch.where(values == -torch.inf, -1, indices.int())


# The kernel's chunks hold 1,024 keys.
SGLANG_CHUNKS = Domain(op="topk", top_k=(1, 3, 8), length="1..2200", sequences="1..3")


@sparsecheck.adapter(SGLANG_CHUNKS, backward=False)
def sglang_chunks(case: CaseView) -> Tensor:
    """SGLang's top-k of draft tokens: of each chunk, and then of the chunks' best."""
    t = case.tensors("thd")
    return best_by_chunks(t.scores, t.starts, t.ends, case.top_k)


SGLANG_RANKS = Domain(op="topk", top_k=(1, 3, 8), length="1..600", sequences="1..3")


@sparsecheck.adapter(SGLANG_RANKS, backward=False)
def sglang_ranks(case: CaseView) -> Tensor:
    """SGLang's top-k of the ranks' candidates. Here each `top_k` keys are one rank's."""
    from sglang.kernels.ops.speculative.dflash_candidates import merge_candidates

    t, top_k = case.tensors("thd"), case.top_k
    rows, columns = t.scores.shape
    ranks = 1 << (max(columns - 1, 0) // top_k).bit_length()  # it needs a power of two
    keys = torch.arange(ranks * top_k, device=case.device).expand(rows, -1)
    scores = pad(t.scores, (0, ranks * top_k - columns))
    scores = scores.masked_fill((keys < t.starts[:, None]) | (keys >= t.ends[:, None]), -torch.inf)
    gathered = torch.stack([x.view(rows, ranks, top_k) for x in (scores, keys.float())], dim=2)
    indices, values = merge_candidates(gathered.flatten(1), top_k, multiplier=1.0, softcap=None)
    # It strikes a chosen score out with -inf, so the indices of such values repeat.
    return torch.where(values == -torch.inf, -1, indices.int())


def best_by_streaming(scores: Tensor, starts: Tensor, ends: Tensor, top_k: int) -> Tensor:
    """Each range is moved to the front, so that at a tie its keys win against the padding."""
    from sglang.kernels.ops.moe.gate_topk import gate_topk

    keys = starts[:, None].long() + torch.arange(max(scores.shape[1], top_k)).to(scores.device)
    own = pad(scores, (0, keys.shape[1])).gather(1, keys)
    _, indices = gate_topk(own.masked_fill(keys >= ends[:, None], -torch.inf), top_k)
    best: Tensor = indices + starts[:, None]
    return best.where(best < ends[:, None], -1)


SGLANG_EXPERTS = Domain(
    op="topk", top_k=(2, 3, 8), queries="one,few", length="1..70", sequences="1..2"
)


@sparsecheck.adapter(SGLANG_EXPERTS, backward=False)
def sglang_experts(case: CaseView) -> Tensor:
    """SGLang's streaming top-k of experts."""
    t = case.tensors("thd")
    return best_by_streaming(t.scores, t.starts, t.ends, case.top_k)


def best_by_aiter(scores: Tensor, starts: Tensor, ends: Tensor, top_k: int) -> Tensor:
    """The kernels have no ranges, so the scores outside them become their own filler."""
    from aiter.ops.triton.topk import topk as choose

    keys = torch.arange(scores.shape[1], device=scores.device)
    lowest = torch.finfo(scores.dtype).min
    is_outside = (keys < starts[:, None]) | (keys >= ends[:, None])
    values, indices = choose(scores.masked_fill(is_outside, lowest), top_k)
    return torch.where(values == lowest, -1, indices.int())


# Rows of over 1,024 scores are also sorted, by products that spoil an infinity or a -0.
AITER = Domain(
    op="topk",
    scores=("normal", "ties", "equal", "near-equal", "negative", "wide", "ascending", "descending"),
    top_k=(1, 3, 8, 33),
    queries="one,few",
    length="1..2200",
    sequences="1..2",
)


@sparsecheck.adapter(AITER, backward=False)
def aiter(case: CaseView) -> Tensor:
    """AITER's top-k, in one stage or two."""
    t = case.tensors("thd")
    return best_by_aiter(t.scores, t.starts, t.ends, case.top_k)
