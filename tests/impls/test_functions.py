"""The three autograd functions, used alone."""

import contextlib

import pytest
import torch

import sparsecheck
from sparsecheck.impls.emulation.triton_interpreter import allow_run_time_ranges
from sparsecheck.impls.presets.packed import dense, pack
from support.tally import is_installed

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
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


def inputs(batch=2, q_len=70, k_len=70, width=2, dtype=torch.float16, dim=64, heads=3):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (
        torch.randn(batch, length, count, dim, generator=generator).to(DEVICE, dtype)
        for length, count in ((q_len, heads), (k_len, 1), (k_len, 1))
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
    with pytest.warns(match="float32 fallback") if stands_in else contextlib.nullcontext():
        out, _ = nsa(q, k, v, indices, block_size=32)
    assert out.dtype is torch.bfloat16
    sparsecheck.assert_correct(sparsecheck.Case.from_nsa(q, k, v, indices, block_size=32), out=out)


def test_a_malformed_call_is_named(nsa):
    q, k, v, indices = inputs()
    with pytest.raises(sparsecheck.InputError, match=r"block_indices.shape is \(2, 69, 1, 2\)"):
        nsa(q, k, v, indices[:, 1:], block_size=32)


def check_with_gradients(nsa, q, k, v, indices, block_size):
    out, lse = nsa(q, k, v, indices, block_size=block_size)
    grad_out = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    dq, dk, dv = torch.autograd.grad(out, (q, k, v), grad_out)
    case = sparsecheck.Case.from_nsa(q, k, v, indices, block_size=block_size, grad_out=grad_out)
    sparsecheck.assert_correct(case, out=out, lse=lse, dq=dq, dk=dk, dv=dv)


@pytest.mark.parametrize("group", [33, 64, 70, 130])
def test_a_group_may_fill_a_tile_or_several(nsa, group):
    q, k, v, indices = inputs(batch=1, q_len=6, heads=group)
    check_with_gradients(nsa, q, k, v, indices, block_size=32)


def test_a_block_that_all_select_among_many_that_few_do(nsa):
    """Its readers are cut into pieces, and Triton's tokens change places."""
    q, k, v, _ = inputs(batch=1, q_len=70, k_len=400, heads=16)
    others = torch.randint(1, 10, (1, 70, 1, 1), generator=torch.Generator().manual_seed(0))
    check_with_gradients(nsa, q, k, v, torch.cat([others, 0 * others], dim=3).to(DEVICE), 32)


@pytest.mark.skipif("triton" not in FUNCTIONS, reason="triton is not installed")
def test_triton_seats_tokens_with_equal_lists_in_one_tile():
    from sparsecheck.impls.triton.walks import plan_walks

    q, k, v, _ = inputs(batch=1, q_len=16, k_len=400, heads=16)
    indices = (torch.arange(16, device=DEVICE) % 4).view(1, 16, 1, 1)
    *_, packed = pack(q, k, v, indices, 32, None, None, None, True)
    allow_run_time_ranges()
    assert plan_walks(packed, group=16).lengths[::4, 0].tolist() == [1, 1, 1, 1]


@pytest.mark.parametrize("shape", [(1, 1, 64), (1, 3, 64), (0, 1, 64)], ids=str)
def test_an_axis_of_one_gets_its_usual_stride(shape):
    gapped = torch.zeros(shape[1], shape[0], 72).transpose(0, 1)[..., :64]
    assert dense(gapped).stride() == torch.zeros(shape).stride()


@pytest.mark.skipif("triton" not in FUNCTIONS, reason="triton is not installed")
def test_a_mod_is_called_only_on_pairs_that_exist():
    from sparsecheck.impls.triton import triton_attention

    q, k, v, _ = inputs(batch=1, q_len=30, k_len=30)
    starts = torch.tensor([0, 20, 30], dtype=torch.int32, device=DEVICE)
    weights = torch.linspace(0.5, 2, 30, device=DEVICE)  # one for each packed key, and no more
    mods = {
        "mask_mod": lambda b, h, i, j: weights[starts[b] + j] > 0.6,
        "score_mod": lambda s, b, h, i, j: s * weights[starts[b] + j],
    }
    grad_out = torch.ones_like(q)
    allow_run_time_ranges()
    out, lse = triton_attention(q[0], k[0], v[0], starts, 0.125, cu_seqlens_k=starts, **mods)
    out.backward(grad_out[0])
    case = sparsecheck.Case.of(
        "attention", q=q, k=k, v=v, cu_seqlens=starts, grad_out=grad_out, **mods
    )
    sparsecheck.assert_correct(case, out=out[None], lse=lse[None], dq=q.grad, dk=k.grad, dv=v.grad)
