"""The contests of NSA and of the 2D block mask."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sparsecheck.bench.contest import (
    Attend,
    Contest,
    Results,
    bounds_of,
    imported,
    in_both_languages,
    normal,
)
from sparsecheck.bench.shapes import BLOCK, DENSITY, DIM, GROUP, KV_HEADS, PICKS
from sparsecheck.spec.case import Case

_TOKENS_AT_ONCE = 2**15
_FSA = {
    "FSA": ("fsa.ops.FSA_topk_sparse_attention", "FSA_topk_sparse_attention"),
    "FSA's NSA": ("nsa_ref.ops.topk_sparse_attention", "topk_sparse_attention"),
}


def nsa_inputs(tokens: int, group: int = GROUP, device: str = "cuda") -> list[Tensor]:
    """q, k, v, dO and lists of the first, the previous and the own block, and others at random."""
    shapes = [(1, tokens, KV_HEADS * g, DIM) for g in (group, 1, 1, group)]
    operands, blocks = normal(*shapes, device=device), torch.arange(tokens // BLOCK, device=device)
    lists = []
    for its_tokens in torch.arange(tokens, device=device).split(_TOKENS_AT_ONCE):
        own = its_tokens[:, None, None] // BLOCK
        ranks = torch.rand(1, len(own), KV_HEADS, len(blocks), device=device)
        ranks = ranks + ((blocks == 0) | (blocks >= own - 1)) - 3 * (blocks > own)
        indices = ranks.topk(PICKS).indices.sort().values
        lists.append(indices.where(indices <= own, -1).int())
    return [*operands, torch.cat(lists, dim=1)]


def nsa(tokens: int, group: int, device: str, *, backward: bool = False) -> Contest:
    """fla takes no group under 16, and FSA turns to another kernel for one over 8."""
    q, k, v, grad_out, indices = nsa_inputs(tokens, group, device)
    timed = functools.partial(_timed, (q, k, v), grad_out if backward else None)
    selection: dict[str, Any] = {"block_indices": indices, "block_size": BLOCK}

    def fla() -> Attend:
        function = imported("fla.ops.nsa.parallel", "parallel_nsa")
        return timed(lambda *qkv: function(*qkv, **selection, block_counts=PICKS))

    def fsa(name: str) -> Attend:
        function, lists = imported(*_FSA[name]), indices[0].transpose(0, 1).contiguous()
        rest = lists, BLOCK, bounds_of(q[0]), DIM**-0.5
        return timed(lambda *qkv: function(*(x.squeeze(0) for x in qkv), *rest)[None])

    entrants = in_both_languages("nsa", lambda f: timed(lambda *qkv: f(*qkv, **selection)[0]))
    theirs = "FSA" if group <= 8 else "FSA's NSA"
    entrants |= {theirs: functools.partial(fsa, theirs)} | ({"fla": fla} if group >= 16 else {})
    return Contest(
        lambda: Case.of("nsa", q=q, k=k, v=v, **selection, grad_out=grad_out if backward else None),
        entrants,
        _operations(int((indices >= 0).sum()) * group * BLOCK, backward=backward),
    )


def mask2d(tokens: int, device: str, *, backward: bool = False) -> Contest:
    """Each row of tiles selects its diagonal one, and others at random up to the density."""
    shapes = [(tokens, KV_HEADS * g, DIM) for g in (GROUP, 1, 1, GROUP)]
    (q, k, v, given), rows = normal(*shapes, device=device), tokens // BLOCK
    grad_out, bounds = given if backward else None, bounds_of(q)
    chance = (DENSITY * (rows + 1) - 2) / (rows - 1)
    below = (torch.rand(1, q.shape[1], rows, rows, device=device) < chance).tril(-1)
    diagonal = torch.eye(rows, dtype=torch.bool, device=device).expand_as(below)
    mask = below | diagonal

    def ours(function: Any) -> Attend:
        rest = bounds, bounds, tokens, DIM**-0.5, mask, BLOCK
        return _timed((q, k, v), grad_out, lambda *qkv: function(*qkv, *rest)[0])

    def flex(stages: int) -> Attend:
        """At its best, with the heads first in memory."""
        q2, k2, v2, do = (x.transpose(0, 1).contiguous().transpose(0, 1) for x in (q, k, v, given))
        function = _flex(diagonal, below, stages)
        return _timed((q2, k2, v2), do if backward else None, function)

    selection: dict[str, Any] = {"block_mask": mask, "block_size": BLOCK, "cu_seqlens": bounds}
    return Contest(
        lambda: Case.of("mask2d", q=q, k=k, v=v, **selection, grad_out=grad_out),
        in_both_languages("mask2d", ours)
        | {f"flex, {stages} stages": functools.partial(flex, stages) for stages in (2, 3)},
        _operations(int(mask.sum()) * BLOCK * BLOCK, backward=backward),
    )


def _timed(qkv: Sequence[Tensor], grad_out: Tensor | None, function: Callable[..., Any]) -> Attend:
    leaves = [x.detach().requires_grad_(grad_out is not None) for x in qkv]

    def attend() -> Results:
        out = function(*leaves)
        if grad_out is None:
            return {"out": out}
        dq, dk, dv = torch.autograd.grad(out, leaves, grad_out)
        return {"out": out.detach(), "dq": dq, "dk": dk, "dv": dv}

    return attend


def _operations(pairs: int, *, backward: bool) -> int:
    """The backward needs five products, whatever a kernel repeats."""
    return (7 if backward else 2) * 2 * pairs * DIM


def _flex(partial: Tensor, full: Tensor, stages: int) -> Callable[..., Tensor]:
    """With lists made beforehand, and no masking below the diagonal."""
    from torch._inductor.choices import InductorChoices
    from torch.nn.attention.flex_attention import BlockMask, flex_attention

    # Inductor refuses its own tiles for a backward with blocks of 64, before it reads any option.
    (usual, *_) = InductorChoices().get_flex_attention_bwd_configs(DIM, torch.half)
    small = replace(usual, block_m1=BLOCK, block_n1=BLOCK, block_m2=BLOCK, block_n2=BLOCK)
    InductorChoices.get_flex_attention_bwd_configs = lambda *_, **__: [small]  # type: ignore[method-assign]

    def lists(mask: Tensor) -> tuple[Tensor, Tensor]:
        return mask.sum(dim=3).int(), mask.byte().argsort(dim=3, descending=True, stable=True).int()

    block_mask = BlockMask.from_kv_blocks(
        *lists(partial), *lists(full), BLOCK_SIZE=BLOCK, mask_mod=lambda b, h, i, j: j <= i
    )
    compiled: Any = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    options = {"fwd_BLOCK_M": BLOCK, "fwd_BLOCK_N": BLOCK, "num_warps": 4, "num_stages": stages}

    def attend(*qkv: Tensor) -> Tensor:
        heads_first = (x.transpose(0, 1)[None] for x in qkv)
        out = compiled(*heads_first, block_mask=block_mask, enable_gqa=True, kernel_options=options)
        return torch.transpose(out.squeeze(0), 0, 1)

    return attend
