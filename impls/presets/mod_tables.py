"""FlexAttention's functions are torch code, which no kernel can call. Kernels get their values.

A `mask_mod` becomes -inf in the bias. A `score_mod` takes two launches. The first records the
kernel's own capped logits. In the second they give way to the function's values, which join the
bias, and the backward multiplies by its derivatives. Each table is [query tokens, Hq, Tk].
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sparsecheck.impls.presets.general import AttentionArguments


class Queries(NamedTuple):
    """Each field is [query tokens]."""

    sequence: Tensor
    number: Tensor  # in its sequence
    key_count: Tensor  # of its sequence


def fold_mask_mod(x: AttentionArguments, queries: Queries) -> AttentionArguments:
    """With either function, the result has a float32 bias."""
    if not (x.mask_mod or x.score_mod) or not len(x.q):
        return x
    shape = *x.q.shape[:2], max(int(queries.key_count.max()), 1)
    bias = (x.q.new_zeros(shape) if x.bias is None else x.bias).float()
    if x.mask_mod:
        key = torch.arange(bias.shape[-1], device=bias.device)
        exists = (key < queries.key_count[:, None, None]).expand(bias.shape)
        is_shown = exists.masked_scatter(exists, _where(exists, x.mask_mod, queries).bool())
        bias = bias.masked_fill(~is_shown, -torch.inf)
    return x._replace(bias=bias)


def fold_score_mod(
    x: AttentionArguments, queries: Queries, record: Callable[[Tensor], object]
) -> tuple[AttentionArguments, Tensor]:
    """Also returns the derivatives. `record` writes each seen pair's logit into the table."""
    assert x.score_mod
    assert x.bias is not None
    logits = x.bias.new_full(x.bias.shape, -torch.inf)
    with torch.no_grad():
        record(logits)
    is_seen = logits != -torch.inf
    with torch.inference_mode(False), torch.enable_grad():
        old = logits[is_seen].requires_grad_()
        new = _where(is_seen, x.score_mod, queries, old).float()
        (derivatives,) = torch.autograd.grad(new.sum() + 0 * old.sum(), old)  # it may be constant
    zeros = torch.zeros_like(logits)
    bias = x.bias + zeros.masked_scatter(is_seen, new.detach())
    return x._replace(bias=bias), zeros.masked_scatter(is_seen, derivatives)


def _where(wanted: Tensor, mod: Callable[..., Tensor], queries: Queries, *logits: Tensor) -> Tensor:
    """[wanted pairs]. At any other, a function might index past a tensor of its own."""
    token, head, key = wanted.nonzero(as_tuple=True)
    if not len(key):
        return key
    indices = queries.sequence[token].long(), head, queries.number[token].long(), key
    values: Tensor = torch.vmap(mod)(*logits, *indices)
    return values
