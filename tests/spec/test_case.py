import re

import numpy as np
import pytest
import torch

from sparsecheck import Case, InputError
from sparsecheck.files.digests import digest_of


def arguments(**changes):
    return {
        "q": torch.randn(1, 8, 4, 16).half(),
        "k": torch.randn(1, 8, 2, 16).half(),
        "v": torch.randn(1, 8, 2, 24).half(),
        "block_indices": torch.zeros(1, 8, 2, 1, dtype=torch.int32),
        "block_size": 4,
    } | changes


def test_torch_and_numpy_give_one_case():
    given = arguments(
        block_counts=torch.ones(1, 8, 2).long(), cu_seqlens=torch.tensor([0, 3, 3, 8])
    )
    as_numpy = {k: v.numpy() if torch.is_tensor(v) else v for k, v in given.items()}
    case = Case.from_nsa(**given)
    assert digest_of(case) == digest_of(Case.from_nsa(**as_numpy))
    assert (case.problem.q_lens, case.problem.dtype, case.attention.scale) == (
        (3, 0, 5),
        "float16",
        0.25,
    )


def test_a_case_keeps_its_values_when_the_kernel_overwrites_its_inputs():
    given = arguments(block_indices=torch.zeros(1, 8, 2, 1, dtype=torch.int64))
    case = Case.from_nsa(**given)
    before = digest_of(case)
    given["q"].zero_()
    given["block_indices"].fill_(1)
    assert digest_of(case) == before


def test_queries_and_keys_can_have_their_own_offsets():
    case = Case.from_nsa(**arguments(cu_seqlens=([0, 1, 8], np.array([0, 6, 8]))))
    assert (case.problem.q_lens, case.problem.k_lens) == ((1, 7), (6, 2))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": [1.0]}, "q is [1.0]; expected a tensor"),
        ({"q": torch.ones(8, 4, 16).half()}, "q.shape is (8, 4, 16); expected (B, Tq, Hq, D)"),
        (
            {"k": torch.ones(1, 8, 2, 8).half()},
            "k.shape is (1, 8, 2, 8); expected (1, Tk, Hkv, 16)",
        ),
        ({"v": torch.ones(1, 7, 2, 8).half()}, "v.shape is (1, 7, 2, 8); expected (1, 8, 2, Dv)"),
        ({"v": torch.ones(1, 8, 2, 8)}, "v.dtype is 'float32'; expected q's dtype, float16"),
        ({"q": torch.ones(1, 8, 3, 16).half()}, "head count is 3; expected a multiple of k's 2"),
        (
            {"block_indices": torch.ones(1, 8, 2, 1)},
            "block_indices.dtype is 'float32'; expected an",
        ),
        ({"block_indices": torch.ones(1, 8, 4, 1).int()}, "(1, 8, 4, 1); expected (1, 8, 2, S)"),
        ({"block_size": 0}, "block_size is 0; expected an integer of at least 1"),
        ({"block_size": 4.0}, "block_size is 4.0; expected an integer"),
        ({"block_counts": -1}, "block_counts is -1; expected an integer of at least 0"),
        ({"block_counts": -torch.ones(1, 8, 2).int()}, "at token 0, KV head 0 is -1; expected"),
        ({"block_counts": torch.ones(8).int()}, "block_counts.shape is (8,); expected (1, 8, 2)"),
        ({"scale": 0}, "scale is 0; expected a finite, non-zero number"),
        ({"scale": float("nan")}, "scale is nan; expected a finite"),
        ({"cu_seqlens": [0, 5, 3, 8]}, "cu_seqlens is [0, 5, 3, 8]; expected offsets that rise"),
        ({"cu_seqlens": [0, 7]}, "expected offsets that rise from 0 to q's 8 tokens"),
        ({"grad_out": torch.ones(1, 8, 4, 16)}, "(1, 8, 4, 16); expected (1, 8, 4, 24)"),
        ({"causal": "no"}, "causal is 'no'; expected true or false"),
    ],
)
def test_a_malformed_case_names_the_field_the_value_and_what_was_expected(changes, message):
    with pytest.raises(InputError, match=re.escape(message)):
        Case.from_nsa(**arguments(**changes))
