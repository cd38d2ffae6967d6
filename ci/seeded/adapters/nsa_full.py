"""Public `nsa-full` kernels, at sizes that suit a CPU."""

# mypy: disable-error-code="import-not-found"

import inspect
from collections.abc import Callable
from typing import Any

import torch
from layouts import power_of_two, token_places, unpacked
from torch import Tensor
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode

import sparsecheck
from sparsecheck import CaseView, Domain

# It fails on an empty sequence. Under the lowest logits, a block can outrank a forced one.
FLA = Domain(
    op="nsa-full",
    empty_sequences=False,
    values=tuple(name for name in Domain(op="nsa-full")["values"] if name != "bottomless"),
    head_dim=(16, 32),
    group=16,
    kv_heads="1..2",
    block_size=16,
    top_k="3..5",
    length="1..130",
    sequences="1..3",
    layout=("batched", "packed"),
    strided=False,
)


@sparsecheck.adapter(FLA, backward=True)
def fla(case: CaseView) -> dict[str, Tensor]:
    """fla's reference, in torch but for its means. Its Triton top-k takes minutes on a CPU."""
    from fla.ops.nsa.naive import naive_nsa

    t = case.tensors("bthd")
    out, indices = naive_nsa(
        *(x.float() for x in (t.q, t.k, t.v, t.g_cmp, t.g_slc)),
        block_counts=case.top_k,
        block_size=case.block_size,
        scale=case.scale,
        cu_seqlens=t.cu_seqlens,
        return_block_indices=True,
    )
    return {"out": out.to(t.q.dtype), "indices": indices}


class _CountingInFloats(TorchFunctionMode):
    """On a CPU, `torch.histc` takes no integers."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is torch.histc:
            return func(args[0].float(), **kwargs or {}).to(args[0].dtype)
        return func(*args, **kwargs or {})


FSA = Domain(
    op="nsa-full",
    layout="packed",
    dtype="fp16",
    empty_sequences=False,
    head_dim=(16, 32),
    value_dim="same",
    group=1,  # it ranks blocks by the one query head that has the KV head's index
    kv_heads="1..2",
    block_size=16,
    top_k="3..5",
    window="none,20",
    length="16..110",
    sequences="1..2",
    strided=False,
)


@sparsecheck.adapter(FSA, backward=True)
def fsa(case: CaseView) -> dict[str, Tensor]:
    """Flash Sparse Attention's compression and top-k, inside fla-org's first reference in torch."""
    from native_sparse_attention.ops.naive import compression, naive_nsa
    from nsa_ref.ops.compressed_attention import compressed_attention

    t, size = case.tensors("thd"), case.block_size
    assert t.cu_seqlens is not None
    lengths, pool = t.cu_seqlens.diff(), inspect.unwrap(compression)  # without torch.compile
    pairs = zip(*(x[None].float().split(lengths.tolist(), 1) for x in (t.k, t.v)), strict=True)
    means = [torch.cat(pool(k, v, size))[:, : k.shape[1] // size] for k, v in pairs]
    k_cmp, v_cmp = torch.cat(means, dim=1).to(t.q.dtype)
    offsets = pad((lengths // size).cumsum(0), (1, 0)).int()
    with _CountingInFloats():
        o_cmp, ids = compressed_attention(
            *(t.q, k_cmp, v_cmp, size, size, size, case.top_k, t.cu_seqlens, offsets),
            *(case.q_len, case.k_len // size, case.scale),
            parallel_topk_compute=True,  # or else it ranks in bf16
        )
    indices = pad(ids.transpose(0, 1), (0, case.top_k - ids.shape[2]), value=-1)
    g_swa = t.g_swa if case.window else t.g_slc  # it is read even without a window
    rest = naive_nsa(
        *(x[None].float() for x in (t.q, t.k, t.v, t.g_slc, g_swa)),
        block_indices=indices[None].long(),
        block_size=size,
        window_size=case.window or 0,
        scale=case.scale,
        cu_seqlens=t.cu_seqlens,
    )
    out = t.g_cmp[..., None].float() * o_cmp + rest[0]
    return {"o_cmp": o_cmp, "indices": indices, "out": out.to(t.q.dtype)}


NSA_TRITON = Domain(
    op="nsa-full",
    layout="packed",
    dtype="fp16",  # a wrapper refuses the float32 fallback
    queries="one",
    empty_sequences=False,
    head_dim=(24, 32),
    value_dim="same",
    block_size=(16, 32),
    top_k="3..5",
    window="none,20,150",
    group="1..4",
    kv_heads="1..2",
    length="1..220",
    sequences="1..3",
)


def _means(x: Tensor, offsets: Tensor, size: int, blocks: int) -> Tensor:
    """Launched here in float32, since the kernel sums in its input's type."""
    from native_sparse_attention.ops.triton import utils, weighted_pool

    _, own = utils.get_compressed_seqlens(offsets, size, size)
    x, (_, heads, channels) = x.float(), x.shape
    means = x.new_empty(int(own[-1]), heads, channels)
    weighted_pool.sliding_pool_fwd_kernel[len(own) - 1, heads, blocks](
        *(x, means, None, offsets, own, channels, size, size, *x.stride(), *means.stride(), 0, 0),
        BLOCK_SIZE_K=size,
        BLOCK_SIZE_D=power_of_two(channels),
    )
    return unpacked(means, own, blocks)


def _slide(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, case: CaseView) -> Tensor:
    """Over a cache of the window's keys. In float32 too, since the kernel rounds q * k."""
    from native_sparse_attention.ops.triton.flash_attention_decode import decode_kernel

    seen = lengths.clamp(max=case.window)
    offsets = pad(seen.cumsum(0), (1, 0))
    sequences, positions = token_places(offsets)
    last = sequences, positions + (lengths - seen)[sequences]
    k, v = (unpacked(x[last].float(), offsets, case.window) for x in (k, v))
    tensors = q.float(), k, v, (out := q.new_empty(q.shape))
    decode_kernel[case.heads, -(-case.sequences // 2)](
        *(*tensors, seen, case.sequences, case.group, case.head_dim, case.scale),
        *(stride for x in tensors for stride in x.stride()),
        BLOCK_SIZE_B=2,
        BLOCK_SIZE_K=128,
        BLOCK_SIZE_D=power_of_two(case.head_dim),
    )
    return out


@sparsecheck.adapter(NSA_TRITON, backward=False)
def nsa_triton(case: CaseView) -> dict[str, Tensor]:
    """A decoding step of native-sparse-attention-triton. Its compression is in torch."""
    from native_sparse_attention.ops.torch import compressed_attention_decode as compression
    from native_sparse_attention.ops.triton import topk_sparse_attention_decode as selection

    t, size = case.tensors("thd"), case.block_size
    assert t.cu_seqlens_k is not None
    lengths = t.cu_seqlens_k.diff()
    means = (_means(x, t.cu_seqlens_k, size, case.k_len // size) for x in (t.k, t.v))
    o_cmp, ids = compression.compressed_attention_decode(
        *(t.q.float(), *means, lengths, lengths // size, size, size, size, case.top_k),
        sm_scale=case.scale,
    )
    k, v = (unpacked(x, t.cu_seqlens_k, case.k_len) for x in (t.k, t.v))
    o_slc = selection.topk_sparse_attention_decode(t.q, k, v, ids, size, lengths, case.scale)
    results = {"o_cmp": o_cmp.to(t.q.dtype), "o_slc": o_slc}
    out = t.g_cmp[..., None] * o_cmp + t.g_slc[..., None].float() * o_slc
    if case.window:
        results["o_swa"] = _slide(t.q, k, v, lengths, case)
        out += t.g_swa[..., None].float() * results["o_swa"]
    indices = pad(ids.transpose(0, 1), (0, case.top_k - ids.shape[2]), value=-1)
    return results | {"indices": indices, "out": out.to(t.q.dtype)}
