"""Public `indexer` kernels, at sizes that suit a CPU."""

# mypy: disable-error-code="import-not-found"

import torch
from calling import Replacing, deepseek_example
from torch import Tensor
from torch.nn.functional import pad

import sparsecheck
from sparsecheck import CaseView, Conventions, Domain


def tilelang_logits(
    q: Tensor, k: Tensor, k_scale: Tensor, weights: Tensor, *ranges: Tensor
) -> Tensor:
    """Unmasked, since the kernel that masks them addresses single threads."""
    kernel = deepseek_example("fp8_lighting_indexer").mqa_attn_return_logits_interface
    logits: Tensor = kernel(q, k, k_scale, weights, *ranges, clean_logits=False)
    return logits


TILELANG = Domain(
    op="indexer",
    head_dim=(32, 64),
    group=(16, 32),
    length="1..600",
    sequences="1..4",
    strided=False,
    static="head_dim,group",
)


@sparsecheck.adapter(TILELANG, backward=False, conventions=Conventions(out_of_range="any"))
def tilelang(case: CaseView) -> Tensor:
    """TileLang's example."""
    t = case.tensors("thd")
    return tilelang_logits(t.q, t.k[:, 0], t.k_scale, t.weights, t.starts, t.ends)


def reference_logits(
    q: Tensor, k: Tensor, k_scale: Tensor, weights: Tensor, *ranges: Tensor
) -> Tensor:
    """The function takes keys that are already scaled, and makes its masks on "cuda"."""
    reference = deepseek_example("fp8_lighting_indexer").ref_fp8_mqa_logits
    with Replacing("device", "cuda", q.device):
        logits: Tensor = reference(q, k.float() * k_scale[:, None], weights, *ranges)[0]
    return logits


REFERENCE = Domain(
    op="indexer", head_dim=(32, 64), group="1..16", length="1..600", sequences="1..4"
)


@sparsecheck.adapter(REFERENCE, backward=False)
def reference(case: CaseView) -> Tensor:
    """The reference of TileLang's example, in torch."""
    t = case.tensors("thd")
    return reference_logits(t.q, t.k[:, 0], t.k_scale, t.weights, t.starts, t.ends)


def vllm_logits(q: Tensor, k: Tensor, k_scale: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Of the keys before `ends`. A page has 16 keys, then their scales. Pages are reversed."""
    from vllm.models.step5.common.ops.sparse_indexer_scores import paged_mqa_logits_sm90

    q, k = (x.to(torch.float8_e4m3fn) for x in (q, k))
    spare = -len(k) % 16
    keys = pad(k.view(torch.uint8), (0, 0, 0, spare)).view(-1, 16 * 256)
    scales = pad(k_scale, (0, spare)).contiguous().view(-1, 16).view(torch.uint8)
    pages = torch.cat([keys, scales], dim=1).flip(0).view(-1, 16, 1, 260)
    table = torch.arange(len(pages)).flip(0).to(ends).expand(len(q), -1)
    logits: Tensor = paged_mqa_logits_sm90(q[:, None], pages, weights, table, ends, len(k))
    return logits


# The kernel has 256 channels, and a program for each row and 32 keys.
VLLM = Domain(
    op="indexer",
    head_dim=256,
    group=(4, 8, 16),
    queries="one,few",
    length="1..100",
    sequences="1..3",
    strided=False,
)


@sparsecheck.adapter(VLLM, backward=False)
def vllm(case: CaseView) -> Tensor:
    """vLLM's scores for Step 5. It has no `starts`, so the logits before them become -inf."""
    t = case.tensors("thd")
    logits = vllm_logits(t.q, t.k[:, 0], t.k_scale, t.weights, t.ends)
    keys = torch.arange(logits.shape[1], device=case.device)
    return logits.masked_fill(keys < t.starts[:, None], -torch.inf)


AITER = Domain(
    op="indexer",
    head_dim=(32, 64),
    group=(16, 32),
    queries="fewer,one,few",
    length="1..400",
    sequences="1..4",
)


@sparsecheck.adapter(AITER, backward=False)
def aiter(case: CaseView) -> Tensor:
    """AITER's kernel. It is launched here, since its wrapper passes options for AMD's GPUs."""
    from aiter.ops.triton._triton_kernels.attention.fp8_mqa_logits import _fp8_mqa_logits_kernel

    t = case.tensors("thd")
    k = t.k[:, 0]
    logits: Tensor = t.weights.new_full((len(t.q), len(k)), -torch.inf)
    _fp8_mqa_logits_kernel[(len(t.q),)](
        *(t.q, k, t.k_scale.contiguous(), t.weights, t.starts, t.ends, logits, *logits.shape),
        *(case.heads, case.head_dim),
        *(stride for x in (t.q, k, t.weights, logits) for stride in x.stride()),
        BLOCK_KV=128,
        num_stages=2,
    )
    return logits
