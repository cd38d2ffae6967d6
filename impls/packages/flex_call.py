"""Call PyTorch's flex_attention: compiled on a GPU, and in its unfused form on the CPU.

All sequences share one row of the batch, and the mask keeps them apart.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from sparsecheck.impls.adapter.view import CaseView
from sparsecheck.impls.emulation.provenance import note_emulator
from sparsecheck.impls.packages.flex_tables import Lookup, Tables
from sparsecheck.impls.packages.preset import Function

_TILE = 128
_NO_CAP = 2.0**40  # in float32, capping by it changes no bit of a logit


def attend(flex: Function, case: CaseView) -> tuple[Tensor, Tensor]:
    from torch.nn.attention.flex_attention import create_block_mask  # slow to import

    tables = Tables(case)
    q, k, v = (_in_tiles(tensor).transpose(0, 1)[None] for tensor in tables.operands())
    sizes = 1, case.heads, q.shape[2], k.shape[2]
    mask = create_block_mask(_mask_mod(case, tables), *sizes, device=q.device)
    with warnings.catch_warnings(action="ignore"):  # that it is not compiled, and on return_lse
        results = _kernel(flex, case)(
            query=q,
            key=k,
            value=v,
            block_mask=mask,
            scale=case.scale,
            enable_gqa=True,
            return_lse=True,
            **_scoring(case, tables),
        )
    t = case.tensors("thd")
    out, lse = (tensor[0].transpose(0, 1)[: len(t.q)] for tensor in results)
    return (out, lse) if t.sinks is None else _with_sinks(out, lse, t.sinks.float())


def _mask_mod(case: CaseView, tables: Tables) -> Callable[..., Tensor]:
    sequence, token, owner, key = _indices(tables)
    first, end = map(_in_tiles, tables.reach())  # a padding query reaches no key
    kept = _in_tiles(tables.kept())  # nor is a padding key kept
    (selected, block), (ancestors, node) = map(_padded, (tables.selected(), tables.ancestors()))
    users = case.mask_mod

    def sees(batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        is_own = sequence[i] == owner[j]
        seen = is_own & (first[i] <= key[j]) & (key[j] < end[i]) & kept[j, head]
        seen = seen & selected[i, head, block[j]] & ancestors[i, node[j]]
        if users is not None:  # another sequence's key might lie outside a tensor that it holds
            seen = seen & users(sequence[i], head, token[i], torch.where(is_own, key[j], 0))
        return seen

    return sees


def _scoring(case: CaseView, tables: Tables) -> dict[str, Any]:
    """Flex's arguments for the scores. Operators that seldom have any do not pay for them."""
    if case.op != "attention" and not (case.softcap or case.score_mod or case.alibi or case.bias):
        return {}
    sequence, token, owner, key = _indices(tables)
    position, slope = _in_tiles(tables.positions()), _in_tiles(tables.slopes())
    cap = torch.full_like(position, case.softcap or _NO_CAP, dtype=torch.float32)
    bias, column = _padded(tables.bias())
    users = case.score_mod

    def scored(logit: Tensor, batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        logit = cap[i] * torch.tanh(logit / cap[i])
        if users is not None:
            own_key = torch.where(sequence[i] == owner[j], key[j], 0)
            logit = users(logit, sequence[i], head, token[i], own_key)
        return logit - slope[i, head] * (position[i] - key[j]).abs() + bias[i, head, column[j]]

    # Each further stage would hold another tile of the bias in shared memory.
    return {"score_mod": scored, "kernel_options": {"num_stages": 1}}


def _with_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """Flex gives out only in q's dtype, so this is its second rounding."""
    share = torch.sigmoid(lse - sinks)
    return (out * share[..., None]).to(out.dtype), torch.logaddexp(lse, sinks)


def _indices(tables: Tables) -> list[Tensor]:
    """Each query's sequence and its number in that, and then each key's."""
    sides = tables.queries, tables.keys
    return [_in_tiles(index) for side in sides for index in (side.sequence, side.number)]


def _padded(lookup: Lookup) -> tuple[Tensor, Tensor]:
    """With at least two columns, since 0 and 1 would each be compiled anew."""
    return pad(_in_tiles(lookup.table), (0, 2)), _in_tiles(lookup.column)


def _in_tiles(tensor: Tensor) -> Tensor:
    """Whole tiles and at least two, since each other kind of length would be compiled anew."""
    missing = max(-len(tensor) % _TILE, 2 * _TILE - len(tensor))
    return torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])])


def _kernel(flex: Function, case: CaseView) -> Function:
    if case.device.type == "cuda":
        return _compiled(flex)
    note_emulator("flex_attention, not compiled")
    return flex


@functools.cache
def _compiled(flex: Function) -> Function:
    torch.fx.experimental._config.use_duck_shape = False
    return torch.compile(flex, dynamic=True, fullgraph=True)
