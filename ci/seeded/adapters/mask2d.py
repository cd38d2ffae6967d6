"""Public `mask2d` kernels, at sizes that suit a CPU."""

# mypy: disable-error-code="import-not-found"

import math

import torch
from layouts import listed
from minference_inputs import MINFERENCE_SIZES, with_a_spare_tile
from torch import Tensor
from torch.nn.functional import pad

import sparsecheck
from sparsecheck import CaseView, Conventions, Domain

# The kernels take whole tiles of 64, and cast their weights to bf16.
FASTVIDEO = Domain(
    op="mask2d",
    layout="batched",
    dtype="bf16",
    head_dim=(32, 64),
    value_dim="same",
    group=1,
    kv_heads="1..2",
    causal=False,
    scale="default",
    block_size=64,
    length="64..256:64",
    query_multiple=64,
    queries="same,fewer,more",
    variable_blocks=(False, True),
    sequences="1..2",
    empty_sequences=False,
    strided=False,
)


@sparsecheck.adapter(FASTVIDEO, backward=True, conventions=Conventions(lse_base="2"))
def fastvideo(case: CaseView) -> dict[str, Tensor]:
    """FastVideo's Triton kernels. One list of tile sizes serves a whole batch."""
    from fastvideo_kernel.triton_kernels import block_sparse_attn_triton as module

    t = case.tensors("bhtd")
    assert t.block_mask is not None
    sizes, batches = t.block_lengths, [slice(n, n + 1) for n in range(case.sequences)]
    if sizes is None:
        sizes, batches = t.q.new_full((1, case.k_len // 64), 64).int(), [slice(None)]
    results = []
    for at in batches:
        q, k, v, mask = (x[at].detach() for x in (t.q, t.k, t.v, t.block_mask))
        lists = [x.int().contiguous() for x in (*listed(mask), *listed(mask.mT))]
        own = sizes[at][0].contiguous()
        result = module.triton_block_sparse_attn_forward(q, k, v, *lists[:2], own)
        if t.grad_out is not None:
            backward = module.triton_block_sparse_attn_backward
            result += backward(t.grad_out[at], q, k, v, *result, *lists, own)
        results.append(result)
    joined = map(torch.cat, zip(*results, strict=True))
    return dict(zip(("out", "lse", "dq", "dk", "dv"), joined, strict=False))


MINFERENCE = Domain(op="mask2d", layout="batched", block_size=(32, 64), **MINFERENCE_SIZES)


@sparsecheck.adapter(MINFERENCE, backward=False, conventions=Conventions(empty_out="any"))
def minference(case: CaseView) -> Tensor:
    """MInference's block-sparse kernel, with the mask as lists."""
    from minference.ops.block_sparse_flash_attention import _triton_block_sparse_attention

    mask, size = case.tensors("bhtd").block_mask, case.block_size
    assert mask is not None
    ids, counts = listed(pad(mask.tril(), (0, 0, 0, 1)))
    is_live = torch.arange(mask.shape[3], device=case.device) < counts[..., None]
    lists = ids.where(is_live, mask.shape[3]).int().contiguous()
    inputs = with_a_spare_tile(case)
    out: Tensor = _triton_block_sparse_attention(*inputs, lists, case.scale, size, size)
    return out[:, :, : case.q_len]


# The kernel casts its result to bf16.
FLEXPREFILL = Domain(
    op="mask2d",
    layout="batched",
    dtype="bf16",
    head_dim=(16, 32),
    value_dim="same",
    block_size=(32, 64),
    group="1..3",
    kv_heads="1..2",
    length="1..260",
    sequences="1..2",
)


@sparsecheck.adapter(FLEXPREFILL, backward=False, conventions=Conventions(empty_out="any"))
def flexprefill(case: CaseView) -> Tensor:
    """FlexPrefill's, as MInference has it. It is launched here: its wrapper takes only bf16."""
    from minference.modules import flexprefill

    t, size = case.tensors("bthd"), case.block_size
    assert t.block_mask is not None
    blocks, out = t.block_mask.shape[3], t.q.new_empty(t.q.shape)
    ids = torch.arange(blocks * blocks, device=case.device)  # one list has all of a head's tiles
    tiles = ids.where(t.block_mask.tril().flatten(2), blocks * (blocks + 1)).sort().values
    tensors = t.q, t.k, t.v, out, tiles, flexprefill.triton_column_count_cumsum(tiles, blocks)
    flexprefill.block_wise_prefill_attention_kernel[case.sequences, case.heads, blocks](
        *(*tensors, case.sequences, case.heads, case.kv_heads, case.group, case.q_len, case.k_len),
        *(case.head_dim, blocks, 0, case.scale * math.log2(math.e), False),
        *(stride for x in tensors for stride in x.stride()),
        BLOCK_SIZE_Q=size,
        BLOCK_SIZE_K=size,
    )
    return out


# Every size is compiled in.
TILELANG = Domain(
    op="mask2d",
    layout="batched",
    dtype="fp16",
    scale="default",
    head_dim=64,
    value_dim="same",
    block_size=64,
    group=1,
    kv_heads=2,
    length=(40, 128, 200, 321),
    sequences=2,
    strided=False,
    static="length",
)


@sparsecheck.adapter(TILELANG, backward=False, conventions=Conventions(empty_out="any"))
def tilelang(case: CaseView) -> Tensor:
    """TileLang's example for SeerAttention."""
    from examples.seer_attention.block_sparse_attn_tilelang import blocksparse_flashattn

    t = case.tensors("bhtd")
    assert t.block_mask is not None
    sizes = *t.q.shape[:3], *t.k.shape[2:], t.block_mask.shape[3]
    out: Tensor = blocksparse_flashattn(*sizes, case.causal)(t.q, t.k, t.v, t.block_mask.char())
    return out
