"""The three autograd functions, used alone."""

import contextlib

import pytest
import torch

import sparsecheck
from support.tally import is_installed

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Resolved now, since Triton must be imported for the interpreter before anything else imports it.
FUNCTIONS = {
    name: getattr(sparsecheck, f"{name}_nsa")
    for name in ("torch", "triton", "tilelang")
    if is_installed(name)
}


@pytest.fixture(params=["torch", "triton", "tilelang"])
def nsa(request):
    if request.param not in FUNCTIONS:
        pytest.skip(f"{request.param} is not installed")
    return FUNCTIONS[request.param]


def inputs(batch=2, q_len=70, k_len=70, width=2, dtype=torch.float16, dim=64):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (
        torch.randn(batch, length, heads, dim, generator=generator).to(DEVICE, dtype)
        for length, heads in ((q_len, 3), (k_len, 1), (k_len, 1))
    )
    indices = torch.tensor([2, 0])[:width].expand(batch, q_len, 1, width).to(DEVICE)
    return q.requires_grad_(), k.requires_grad_(), v.requires_grad_(), indices


def test_it_passes_assert_correct_and_never_touches_an_unselected_block(nsa):
    q, k, v, indices = inputs()
    with torch.no_grad():
        k[:, 32:64] = v[:, 32:64] = torch.nan
    out, lse = nsa(q, k, v, indices, block_size=32)
    out.sum().backward()
    case = sparsecheck.Case.from_nsa(q, k, v, indices, block_size=32, grad_out=torch.ones_like(out))
    sparsecheck.assert_correct(case, out=out, lse=lse, dq=q.grad, dk=k.grad, dv=v.grad)
    assert (out.dtype, lse.dtype) == (torch.float16, torch.float32)


def test_the_lse_has_gradients_too(nsa):
    # With one visible key, lse = scale × q·k.
    q, k, v, indices = inputs(q_len=1, k_len=1)
    nsa(q, k, v, indices, block_size=32, scale=0.5)[1].sum().backward()
    torch.testing.assert_close(q.grad, 0.5 * k.detach().expand_as(q))
    torch.testing.assert_close(k.grad, 0.5 * q.detach().sum(dim=2, keepdim=True))
    assert v.grad is None or not v.grad.any()


@pytest.mark.parametrize("nothing", ["q_len", "k_len", "width", "batch"])
def test_a_call_with_nothing_to_attend_gives_zeros(nsa, nothing):
    q, k, v, indices = inputs(**{"q_len": 5, "k_len": 5, nothing: 0})
    out, lse = nsa(q, k, v, indices, block_size=32)
    gradients = torch.autograd.grad(out.sum(), (q, k, v), materialize_grads=True)
    assert out.shape == q.shape
    assert (lse == -torch.inf).all()
    assert not any(tensor.any() for tensor in (out, *gradients))


def test_a_pad_too_large_for_int32_stays_padding(nsa):
    q, k, v, indices = inputs(q_len=5, k_len=5)
    out, _ = nsa(q, k, v, torch.full_like(indices, 2**32), block_size=32)
    assert not out.any()


def test_a_bfloat16_stand_in_says_so(nsa):
    q, k, v, indices = inputs(q_len=5, k_len=5, dtype=torch.bfloat16)
    stands_in = DEVICE == "cpu" and nsa is not FUNCTIONS["torch"]
    with pytest.warns(match="float32 stand-in") if stands_in else contextlib.nullcontext():
        out, _ = nsa(q, k, v, indices, block_size=32)
    assert out.dtype is torch.bfloat16
    sparsecheck.assert_correct(sparsecheck.Case.from_nsa(q, k, v, indices, block_size=32), out=out)


def test_a_malformed_call_is_named(nsa):
    q, k, v, indices = inputs()
    with pytest.raises(sparsecheck.InputError, match=r"block_indices.shape is \(2, 69, 1, 2\)"):
        nsa(q, k, v, indices[:, 1:], block_size=32)
