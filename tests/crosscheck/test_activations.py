"""`assert_correct` on activations and gradients of trained models, from ci/save_activations.py."""

import os

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import sparsecheck

pytestmark = [pytest.mark.activations, pytest.mark.usefixtures("gpu")]
BLOCK = 64


def through(backend):
    def attend(q, k, v, ids):
        k, v = (x.repeat_interleave(q.shape[2], dim=2) for x in (k, v))
        with sdpa_kernel(backend):
            inputs = (x.transpose(1, 2) for x in (q, k, v))
            return scaled_dot_product_attention(*inputs, is_causal=True).transpose(1, 2)

    return attend


def eager(q, k, v, ids):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    is_future = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool, device=q.device).triu(1)
    logits = (q @ k.mT * q.shape[3] ** -0.5).masked_fill(is_future, -torch.inf)
    return (logits.float().softmax(dim=3).to(q.dtype) @ v).transpose(1, 2)


def flex(q, k, v, ids):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    mask = create_block_mask(lambda b, h, i, j: j <= i, 1, 1, q.shape[1], q.shape[1])
    inputs = (x.transpose(1, 2) for x in (q, k, v))
    return torch.compile(flex_attention)(*inputs, block_mask=mask, enable_gqa=True).transpose(1, 2)


def ours(name):
    return lambda q, k, v, ids: getattr(sparsecheck, name)(q, k, v, ids, block_size=BLOCK)[0]


KERNELS = {
    "flash": through(SDPBackend.FLASH_ATTENTION),
    "efficient": through(SDPBackend.EFFICIENT_ATTENTION),
    "cudnn": through(SDPBackend.CUDNN_ATTENTION),
    "eager": eager,
    "flex": flex,
    "triton": ours("triton_nsa"),
    "tilelang": ours("tilelang_nsa"),
}


@pytest.fixture(scope="module")
def layers():
    if not (path := os.environ.get("SPARSECHECK_ACTIVATIONS")):
        pytest.skip("needs SPARSECHECK_ACTIVATIONS")
    with np.load(path) as file:
        names = dict.fromkeys(name.rpartition(".")[0] for name in file)
        return [[file[f"{name}.{key}"] for key in ("q", "k", "v", "grad_out")] for name in names]


@pytest.mark.filterwarnings("error:not judged")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kernel", KERNELS)
def test_right_gradients_pass_and_those_a_tenth_off_fail(kernel, dtype, layers):
    for layer in layers:
        q, k, v, grad_out = (torch.from_numpy(x).cuda()[None] for x in layer)
        q, k, v = (x.to(dtype).requires_grad_() for x in (q, k, v))
        grad_out = grad_out.to(dtype)
        ids = torch.arange(-(-q.shape[1] // BLOCK), device="cuda").expand(1, q.shape[1], 1, -1)
        out = KERNELS[kernel](q, k, v, ids)
        out.backward(grad_out)
        case = sparsecheck.Case.from_nsa(q, k, v, ids, block_size=BLOCK, grad_out=grad_out)
        gradients = {"dq": q.grad, "dk": k.grad, "dv": v.grad}
        sparsecheck.assert_correct(case, out=out, **gradients)
        for name, gradient in gradients.items():
            with pytest.raises(AssertionError, match=f"{name}: "):
                sparsecheck.assert_correct(case, out=out, **{name: 1.1 * gradient})
