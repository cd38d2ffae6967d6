"""All of NSA, one sequence at a time."""

import torch
from torch import Tensor

from sparsecheck.impls.presets.signatures import FullNsaArguments, takes
from sparsecheck.impls.torch.attention import attend, distances, require_room
from sparsecheck.impls.torch.ranges import best_of


@takes(FullNsaArguments)
def torch_nsa_full(x: FullNsaArguments) -> dict[str, Tensor]:
    q_lens, k_lens = x.cu_seqlens_q.diff().tolist(), x.cu_seqlens_k.diff().tolist()
    require_room(x.q, q_lens, k_lens)
    keys, values = (tensor.float().split(k_lens) for tensor in (x.k, x.v))
    sequences = zip(x.q.float().split(q_lens), keys, values, strict=True)
    parts = [_stages(*sequence, x) for sequence in sequences]
    stages = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    gates = {"o_cmp": x.g_cmp, "o_slc": x.g_slc, "o_swa": x.g_swa}
    gated = [stages[name] * gate[..., None] for name, gate in gates.items() if gate is not None]
    stages["out"] = torch.stack(gated).sum(dim=0)
    return {name: t if name == "indices" else t.to(x.q.dtype) for name, t in stages.items()}


def _stages(q: Tensor, k: Tensor, v: Tensor, x: FullNsaArguments) -> dict[str, Tensor]:
    size, behind = x.block_size, distances(q, k).expand(-1, k.shape[1], -1)
    block_of_key = torch.arange(len(k), device=k.device) // size
    blocks = torch.arange(-(-len(k) // size), device=k.device)
    averaging = torch.nn.functional.normalize((blocks[:, None] == block_of_key).float(), p=1)
    k_cmp, v_cmp = (torch.einsum("cj,jhd->chd", averaging, t) for t in (k, v))

    into_block = behind[..., ::size]  # how far a query lies past each block's first key
    is_complete = into_block >= size - 1
    o_cmp, lse = attend(q, k_cmp, v_cmp, is_complete, x.scale)
    logits = x.scale * torch.einsum("ihgd,chd->ihgc", q.unflatten(1, (k.shape[1], -1)), k_cmp)
    importance = (logits - lse.unflatten(1, (k.shape[1], -1))[..., None]).exp().sum(dim=2)
    is_forced = (blocks == 0) | (into_block < 2 * size)
    indices = best_of(importance.masked_fill(is_forced, torch.inf), into_block >= 0, x.top_k)

    selected = (indices[..., None] == block_of_key).any(dim=2)
    stages = {"k_cmp": k_cmp, "v_cmp": v_cmp, "o_cmp": o_cmp, "indices": indices}
    stages["o_slc"] = attend(q, k, v, selected & (behind >= 0), x.scale)[0]
    if x.window:
        stages["o_swa"] = attend(q, k, v, (behind >= 0) & (behind < x.window), x.scale)[0]
    return stages
