import pytest
import torch

import sparsecheck
from sparsecheck import Case, InputError, assert_correct


@pytest.fixture
def call():
    generator = torch.Generator().manual_seed(0)
    q, k, v, grad_out = (
        torch.randn(2, 40, heads, 16, generator=generator).bfloat16() for heads in (4, 2, 2, 4)
    )
    indices = torch.tensor([1, 0]).expand(2, 40, 2, 2)
    out, lse = sparsecheck.torch_nsa(
        *(x.requires_grad_() for x in (q, k, v)), indices, block_size=16
    )
    out.backward(grad_out)
    case = Case.from_nsa(q, k, v, indices, block_size=16, grad_out=grad_out)
    return case, {"out": out.detach(), "lse": lse, "dq": q.grad, "dk": k.grad, "dv": v.grad}


def test_a_failure_says_where_it_is(call):
    case, tensors = call
    assert_correct(case, **tensors)
    tensors["dk"][1, 7, 0, 3] += 1
    message = "dk: 1 of 2,560 elements .* sequence 1, token 7, head 0, channel 3, is .*; expected"
    with pytest.raises(AssertionError, match=message):
        assert_correct(case, **tensors)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({}, "nothing to check"),
        ({"dq": None}, "dq is None; expected a tensor"),
        ({"grad_q": torch.ones(1)}, "is 'grad_q'; expected one of out, lse, dq"),
        ({"lse": torch.ones(2, 4, 40)}, r"lse.shape is \(2, 4, 40\); expected \(2, 40, 4\)"),
    ],
)
def test_a_call_that_would_check_nothing_is_an_error(call, tensors, message):
    with pytest.raises(InputError, match=message):
        assert_correct(call[0], **tensors)
