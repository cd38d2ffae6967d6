"""Right float32 kernels from PyTorch, one with TF32 matrix products and one without."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import sparsecheck
from sparsecheck import Conventions, Domain


@sparsecheck.adapter(Domain(dtype="fp32"), conventions=Conventions(float32_matmul="tf32"))
def cublas_tf32(case):
    t = case.tensors("bthd")
    leaves = (t.q, t.k, t.v)
    torch.set_float32_matmul_precision("high")
    try:  # the worker is shared, so the backward runs here too, and the setting is put back
        out, lse = sparsecheck.torch_nsa(
            *leaves, t.block_indices, block_size=case.block_size, scale=case.scale
        )
        gradients = torch.autograd.grad(out, leaves, t.grad_out) if out.requires_grad else ()
    finally:
        torch.set_float32_matmul_precision("highest")
    return {"out": out, "lse": lse} | dict(zip(("dq", "dk", "dv"), gradients, strict=False))


@sparsecheck.adapter(
    Domain(dtype="fp32", selection="full", dead_memory="plain", causal=(True, False)),
    conventions=Conventions(repeats="budget"),
)
def efficient(case):
    t = case.tensors("bhtd")
    k, v = (x.repeat_interleave(case.group, dim=1) for x in (t.k, t.v))
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        return torch.nn.functional.scaled_dot_product_attention(
            t.q, k, v, is_causal=case.causal, scale=case.scale
        )
