"""Public `dense` kernels, at sizes that suit a CPU."""

# mypy: disable-error-code="import-not-found"

import math

import torch
from torch import Tensor

import sparsecheck
from sparsecheck import CaseView, Domain

FLA = Domain(
    op="dense",
    layout=("batched", "packed"),
    dtype="fp16",
    head_dim=32,
    value_dim="same",
    group="1..2",
    kv_heads="1..2",
    window="none,17,100",
    length="1..150",
    sequences="1..2",
    strided=False,
)


@sparsecheck.adapter(FLA, backward=True)
def fla(case: CaseView) -> Tensor:
    """fla's Wall attention, which is plain attention where no channel decays."""
    from fla.ops.wall_attn.parallel import parallel_wall_attn

    t = case.tensors("bthd")
    decay = torch.zeros_like(t.q, dtype=torch.float32)
    out: Tensor = parallel_wall_attn(
        t.q, t.k, t.v, decay, scale=case.scale, window_size=case.window, cu_seqlens=t.cu_seqlens
    )
    return out


FSA = Domain(
    op="dense",
    layout="packed",
    dtype="fp16",
    head_dim=(24, 32),
    value_dim="same",
    group="1..3",
    kv_heads="1..2",
    causal=(True, False),
    window="none",
    sinks="none",
    length="1..300",
    sequences="1..3",
)


# Without a causal mask, very negative logits give NaN in dq.
@sparsecheck.adapter(FSA, backward=Domain(op="dense", causal=True))
def fsa(case: CaseView) -> Tensor:
    """The flash attention that comes with Flash Sparse Attention's NSA."""
    from nsa_ref.ops.flash_attention import flash_attention_varlen

    t = case.tensors("thd")
    lengths = t.cu_seqlens, t.cu_seqlens_k, case.q_len, case.k_len
    causal, interleaved = int(case.causal), 0  # the interpreter takes no bool as an argument
    out: Tensor = flash_attention_varlen(t.q, t.k, t.v, *lengths, causal, case.scale, interleaved)
    return out


VLLM = Domain(
    op="dense",
    layout="packed",
    head_dim=(24, 32, 64),
    value_dim="same",
    group="1..3",
    kv_heads="1..2",
    causal=(True, False),
    window="none,2,17,100",  # it is passed less one, and 0 means none
    lookahead="none,5,70",
    sinks="none",  # it multiplies a sink by log2(e) in half precision
    length="1..200",
    sequences="1..3",
)


@sparsecheck.adapter(VLLM, backward=False)
def vllm(case: CaseView) -> Tensor:
    """vLLM's prefill without a cache."""
    from vllm.v1.attention.ops.triton_prefill_attention import context_attention_fwd

    t = case.tensors("thd")
    assert t.cu_seqlens is not None
    out = t.q.new_empty(t.q.shape)
    context_attention_fwd(
        *(t.q, t.k, t.v, out, t.cu_seqlens[:-1], t.cu_seqlens.diff(), case.q_len),
        is_causal=case.causal,
        softmax_scale=case.scale,
        sliding_window_q=case.window and case.window - 1,
        sliding_window_k=case.lookahead,
    )
    return out


def _values_without(*names: str) -> tuple[str, ...]:
    return tuple(name for name in Domain()["values"] if name not in names)


_EXACT_SCALE = math.log(2) / 2


FLAG_GEMS = Domain(
    op="dense",
    layout="batched",
    values=_values_without("bottomless"),  # the lowest logits fall below its finite mask
    scale=("default", "positive", _EXACT_SCALE),
    causal=(True, False),
    window="none",
    lookahead="none",
    sinks="none",
    head_dim=(32, 64),
    value_dim="same",
    group="1..2",
    kv_heads="1..2",
    length="1..270",
    sequences="1..2",
    strided=False,
)


# The backward is always causal, and reads dO past the end of a ragged tile. It rounds
# k * scale * log2(e), which the forward does not, so it is right only where that is exact.
FLAG_GEMS_BACKWARD = Domain(op="dense", causal=True, length=(128, 256), scale=_EXACT_SCALE)


@sparsecheck.adapter(FLAG_GEMS, backward=FLAG_GEMS_BACKWARD)
def flag_gems(case: CaseView) -> Tensor:
    """FlagGems' replacement for `scaled_dot_product_attention`."""
    from flag_gems.ops.attention import scaled_dot_product_attention

    t = case.tensors("bhtd")
    out: Tensor = scaled_dot_product_attention(
        t.q, t.k, t.v, is_causal=case.causal, scale=case.scale, enable_gqa=True
    )
    return out
