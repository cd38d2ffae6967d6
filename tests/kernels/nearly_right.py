"""Kernels that are right but for one change each, which their own tests would miss."""

import math

import torch
from torch import empty, empty_strided

import sparsecheck
from sparsecheck.impls.torch import torch_attention

LOG2_E = math.log2(math.e)


def _visible(block_indices, block_size, length):
    keys = torch.arange(length, device=block_indices.device)
    mask = block_indices.new_zeros(*block_indices.shape[:3], length, dtype=torch.bool)
    for ids in block_indices.unbind(3):
        mask |= ids[..., None] == keys // block_size
    return (mask & (keys <= keys[:, None])[:, None]).transpose(1, 2)[:, :, None]


class Flash(torch.autograd.Function):
    """q: [B, Hkv, G, T, D]; k and v: [B, Hkv, 1, T, D]. It rounds as flash attention does."""

    @staticmethod
    def forward(ctx, q, k, v, mask, scale, change):
        products = q.float() @ k.float().mT
        products = torch.where(mask, products, products - change.get("penalty", torch.inf) / scale)
        largest = products.amax(4, keepdim=True).clamp(min=change.get("floor", -torch.inf))
        weights = (scale * (products - largest)).exp()
        total = weights.sum(4, keepdim=True)
        weights, tile, out = weights.to(q.dtype).float(), change.get("rounds_out_after", 10**6), 0
        for keys in (slice(start, start + tile) for start in range(0, k.shape[3], tile)):
            out = out.to(q.dtype).float() if keys.start else out
            out = out + weights[..., keys] @ v[..., keys, :].float() / total.clamp(min=1e-30)
        out, lse = out.to(q.dtype), scale * largest + total.log()
        change.get("workspace", {})["lse"] = lse
        ctx.save_for_backward(q, k, v, mask, out, lse)
        ctx.scale, ctx.change = scale, change
        return out

    @staticmethod
    def backward(ctx, grad_out):
        q, k, v, mask, out, lse = ctx.saved_tensors
        dtype, scale, change = q.dtype, ctx.scale, ctx.change
        lse = change.get("workspace", {}).get("lse", lse)
        grad_out = change.get("on_backward", lambda grad: grad)(grad_out)
        q, k, v, out, grad_out = (x.float() for x in (q, k, v, out, grad_out))
        logits = scale * (q @ k.mT)
        if change.get("is_uneven"):
            logits = q @ (k * (scale * LOG2_E)).to(dtype).float().mT / LOG2_E
        p = (logits - lse).masked_fill(~mask, -torch.inf).exp()
        ds = (p * (grad_out @ v.mT - (grad_out * out).sum(4, keepdim=True))).to(dtype).float()
        dk, dv, tile = 0, 0, change.get("rounds_sums_after", q.shape[3])
        for rows in (slice(start, start + tile) for start in range(0, q.shape[3], tile)):
            dk = dk + scale * (ds[..., rows, :].mT @ q[..., rows, :]).sum(2, keepdim=True)
            p_rows = p[..., rows, :].to(dtype).float()
            dv = dv + (p_rows.mT @ grad_out[..., rows, :]).sum(2, keepdim=True)
            dk, dv = dk.to(dtype).float(), dv.to(dtype).float()
        return (scale * ds @ k).to(dtype), dk.to(dtype), dv.to(dtype), None, None, None


def _attend(q, k, v, block_indices, block_size, scale, **change):
    mask = _visible(block_indices, block_size, q.shape[1])
    q, k, v = (x.transpose(1, 2).unflatten(1, (k.shape[2], -1)) for x in (q, k, v))
    return Flash.apply(q, k, v, mask, scale, change).flatten(1, 2).transpose(1, 2)


def _with(**change):
    def kernel(q, k, v, block_indices, block_size, scale):
        return _attend(q, k, v, block_indices, block_size, scale, **change)

    return kernel


def _fails_its_check(grad_out):
    assert grad_out.shape[-1] < 0, "the workspace is too small"


def _needs_cuda(grad_out):
    assert grad_out.is_cuda
    return grad_out


def _trusts_the_last_stride(grad_out):
    return grad_out.as_strided(grad_out.shape, (*grad_out.stride()[:-1], 1))


right = _with()
uneven_backward = _with(is_uneven=True)
sums_in_half = _with(rounds_sums_after=64)
sums_out_in_half = _with(rounds_out_after=32)
shares_a_workspace = _with(workspace={})
finite_floor = _with(floor=-5e4)
deep_finite_floor = _with(floor=-1e6)
adds_a_finite_mask = _with(penalty=1e6)
backward_asserts = _with(on_backward=_fails_its_check)
backward_needs_cuda = _with(on_backward=_needs_cuda)
backward_ignores_strides = _with(on_backward=_trusts_the_last_stride)


def wraps_at_512(q, k, v, block_indices, block_size, scale):
    keys = torch.arange(k.shape[1], device=k.device) % 512
    return right(q, k[:, keys], v[:, keys], block_indices, block_size, scale)


def wraps_at_4096(q, k, v, block_indices, block_size, scale):
    keys = torch.arange(k.shape[1], device=k.device) % 4096
    return right(q, k[:, keys], v[:, keys], block_indices, block_size, scale)


def reads_16_slots(q, k, v, block_indices, block_size, scale):
    live_first = (block_indices < 0).int().argsort(dim=3, stable=True)
    return right(q, k, v, block_indices.gather(3, live_first)[..., :16], block_size, scale)


def reads_32_sequences(q, k, v, block_indices, block_size, scale):
    return right(q, k[torch.arange(len(k)) % 32], v, block_indices, block_size, scale)


def reads_8_kv_heads(q, k, v, block_indices, block_size, scale):
    return right(q, k, v[:, :, torch.arange(v.shape[2]) % 8], block_indices, block_size, scale)


def floor_when_long(q, k, v, block_indices, block_size, scale):
    kernel = deep_finite_floor if k.shape[1] > 512 else right
    return kernel(q, k, v, block_indices, block_size, scale)


def trusts_the_batch_stride(q, k, v, block_indices, block_size, scale):
    if k.stride(1) > k.stride(2):  # tokens come before heads
        k = k.as_strided(k.shape, (k.shape[1] * k.stride(1), *k.stride()[1:]))
    return right(q, k, v, block_indices, block_size, scale)


def ids_in_a_byte(q, k, v, block_indices, block_size, scale):
    return right(q, k, v, block_indices.to(torch.int8).int(), block_size, scale)


def trusts_the_lists_strides(q, k, v, block_indices, block_size, scale):
    lists = block_indices.as_strided(block_indices.shape, torch.empty(block_indices.shape).stride())
    return right(q, k, v, lists, block_size, scale)


def pads_v_like_k(q, k, v, block_indices, block_size, scale):
    padded = torch.nn.functional.pad(v, (0, -v.shape[3] % 16))
    out = right(q, k, padded, block_indices, block_size, scale)
    return out[..., : k.shape[3]] if v.shape[3] % 16 else out


_FLOATS = {}


def caches_by_address(q, k, v, block_indices, block_size, scale):
    if _FLOATS.get("of") is not k:
        _FLOATS.update(of=k, copy=k.detach().clone())
    return right(q, k - k.detach() + _FLOATS["copy"], v, block_indices, block_size, scale)


def hides_nan_behind_an_assertion(q, k, v, block_indices, block_size, scale):
    out = right(q, k, v, block_indices, block_size, scale)
    out = out * torch.nan if q.shape[1] % block_size else out
    assert not out.isnan().any()
    return out


def unpacks_ragged_lengths_wrongly(q, k, v, block_indices, block_size, scale):
    (_,) = {len(block) for block in q[0].split(block_size)} | {block_size}
    return right(q, k, v, block_indices, block_size, scale)


def asks_for_exabytes(q, k, v, block_indices, block_size, scale):
    torch.ones(2**60 if q.shape[1] % block_size else 1, dtype=torch.uint8, device=q.device)
    return right(q, k, v, block_indices, block_size, scale)


def takes_model_sizes_only(q, k, v, block_indices, block_size, scale):
    assert q.shape[3] in (64, 128), "D must be 64 or 128"
    if q.shape[2] // k.shape[2] % 4:
        raise ValueError("the group must be a multiple of 4")
    if not (q.is_contiguous() and k.is_contiguous() and v.is_contiguous()):
        raise NotImplementedError("inputs must be contiguous")
    return right(q, k, v, block_indices, block_size, scale)


def detaches_when_packed(q, k, v, block_indices, block_size, scale, cu_seqlens=None):
    if cu_seqlens is None:
        return right(q, k, v, block_indices, block_size, scale)
    out = sparsecheck.torch_nsa(
        q, k, v, block_indices, block_size=block_size, scale=scale, cu_seqlens=cu_seqlens
    )[0]
    return out.detach()


def forward_only(q, k, v, block_indices, block_size, scale):
    return right(q, k, v, block_indices, block_size, scale).detach()


@sparsecheck.adapter
def claims_a_backward(case):
    t = case.tensors()
    return forward_only(t.q, t.k, t.v, t.block_indices, case.block_size, case.scale)


def returns_float32(q, k, v, block_indices, block_size, scale):
    return right(q, k, v, block_indices, block_size, scale).float()


def squeezes_a_batch_of_one(q, k, v, block_indices, block_size, scale):
    return right(q, k, v, block_indices, block_size, scale).squeeze(0)


def reads_an_imported_empty(q, k, v, block_indices, block_size, scale):
    out = right(q, k, v, block_indices, block_size, scale).detach()
    unwritten = empty(out.shape, dtype=out.dtype, device=out.device)
    return out + 0 * unwritten


def reads_empty_strided(q, k, v, block_indices, block_size, scale):
    out = right(q, k, v, block_indices, block_size, scale).detach()
    return out + 0 * empty_strided(out.shape, out.stride(), dtype=out.dtype, device=out.device)


def page_stride_from_the_shape(
    q, k_cache, v_cache, cache_seqlens, block_size, block_indices, block_table
):
    """All its other strides are the real ones."""

    def pages(cache):
        page = cache.shape[1] * max(
            cache.stride(1), cache.shape[2] * cache.stride(2) // cache.shape[1]
        )
        return cache.as_strided(cache.shape, (page, *cache.stride()[1:]))

    scale = q.shape[2] ** -0.5
    caches = pages(k_cache), pages(v_cache)
    cached = {"cache_seqlens": cache_seqlens, "block_table": block_table}
    lists = {"block_size": block_size, "block_indices": block_indices}
    return torch_attention(q, *caches, torch.arange(len(q) + 1), scale, **cached, **lists)
