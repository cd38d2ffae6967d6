"""Softmax attention on one sequence, under a dense mask."""

import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sparsecheck.spec.errors import UnavailableError
from sparsecheck.spec.memory import memory_shortfall

_BYTES_EACH = 16  # four float32 matrices over every query, key and head


def require_room(q: Tensor, q_lens: Sequence[int], k_lens: Sequence[int]) -> None:
    pairs = sum(map(operator.mul, q_lens, k_lens)) * q.shape[-2]
    if not q.is_cuda and (shortfall := memory_shortfall("dense attention", _BYTES_EACH * pairs)):
        raise UnavailableError(shortfall)  # or the system would kill it, which looks like a crash


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    scale: float,
    scored: Callable[[Tensor], Tensor] = lambda logits: logits,
) -> tuple[Tensor, Tensor]:
    """q: [Tq, Hq, D]; k: [Tk, Hkv, D]; v: [Tk, Hkv, Dv]; `scored` takes [Tq, Hq, Tk].

    mask: [Tq, 1, Hkv or Hq, Tk], whether each key is seen, or how often it counts.
    """
    heads = max(mask.shape[1], k.shape[1])
    k, v = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (k, v))
    mask = mask.expand(-1, heads, -1)
    times, mask = None if mask.dtype is torch.bool else mask, mask.bool()
    # A zero weight would not stop the NaN that an unselected block may hold.
    unused = ~mask.any(dim=0).T[..., None]
    k, v = k.masked_fill(unused, 0.0), v.masked_fill(unused, 0.0)

    logits = scale * torch.einsum("ihgd,jhd->ihgj", q.unflatten(1, (heads, -1)), k)
    logits = scored(logits.flatten(1, 2)).unflatten(1, (heads, -1))
    logits = logits if times is None else logits + times.clamp(min=1).log()[:, :, None]
    logits = logits.masked_fill(~mask[:, :, None], -torch.inf)
    empty = (logits == -torch.inf).all(dim=-1, keepdim=True)
    # An empty row gets harmless logits, since a softmax over only -inf has NaN gradients.
    logits = logits.masked_fill(empty, 0.0)
    out = torch.einsum("ihgj,jhd->ihgd", logits.softmax(dim=-1).masked_fill(empty, 0.0), v)
    lse = logits.logsumexp(dim=-1).masked_fill(empty[..., 0], -torch.inf)
    return out.flatten(1, 2), lse.flatten(1, 2)


def distances(q: Tensor, k: Tensor) -> Tensor:
    """[Tq, 1, Tk]: how far each key lies behind each query. The last of both lie together."""
    keys, queries = (torch.arange(-len(x), 0, device=q.device, dtype=torch.int32) for x in (k, q))
    return queries[:, None, None] - keys
