"""Cases small enough to work out on paper."""

import math

import numpy as np
import pytest

from sparsecheck import Case, Conventions, InputError
from sparsecheck.oracle import evaluate

LN = math.log


def truth(q, k, v, indices, grad_out=None, block_size=1, scale=1.0, **options):
    """One head of one channel; `indices` has a list for each query."""

    def column(values):
        return np.array(values, dtype=np.float16).reshape(1, -1, 1, 1)

    case = Case.from_nsa(
        *map(column, (q, k, v)),
        np.array(indices)[None, :, None],
        block_size=block_size,
        scale=scale,
        grad_out=None if grad_out is None else column(grad_out),
        **options,
    )
    return {name: values.ravel().tolist() for name, values in evaluate(case).values.items()}


def test_two_keys_with_weights_one_to_three():
    # p = (1/4, 3/4), out = 7, dp = (8, 16), delta = 14, ds = (-3/2, 3/2)
    got = truth(q=[1], k=[0, 1], v=[4, 8], indices=[[0, 1]], grad_out=[2], scale=LN(3))
    assert got["out"] == pytest.approx([7])
    assert got["lse"] == pytest.approx([LN(4)])
    assert got["dv"] == pytest.approx([0.5, 1.5])
    assert got["dq"] == pytest.approx([1.5 * LN(3)])
    assert got["dk"] == pytest.approx([-1.5 * LN(3), 1.5 * LN(3)])


def test_a_negative_scale_turns_the_weights_round():
    assert truth([1], [0, 1], [4, 8], [[0, 1]], scale=-LN(3))["out"] == pytest.approx([5])


def test_logits_far_apart_do_not_overflow():
    got = truth([100], [-100, 100], [4, 8], [[0, 1]])
    assert (got["out"], got["lse"]) == ([8], [10_000])


KEYS = {"k": [0] * 5, "v": [1, 2, 4, 8, 16], "block_size": 2}


@pytest.mark.parametrize(
    ("indices", "options", "out"),
    [
        ([[0, 1], [2, 0]], {}, [15 / 4, 19 / 3]),  # the last query sits at the last key
        ([[2, 1], [-1, 2]], {}, [6, 16]),  # a future block, a hole and a ragged tail
        ([[2, 1], [3, 99]], {"causal": False}, [28 / 3, 0]),  # ids past the end are padding
        ([[0, 1], [2, 0]], {"block_counts": 1}, [1.5, 16]),
        ([[0, 1], [2, 0]], {"block_counts": np.array([[[2], [0]]])}, [15 / 4, 0]),
        ([[0, 1], [0, 1]], {"conventions": Conventions(alignment="top-left")}, [1, 1.5]),
        ([[0, 0, 1]], {"conventions": Conventions(duplicates="once")}, [15 / 4]),
        ([[0, 0, 1]], {"conventions": Conventions(duplicates="twice")}, [3]),
        (
            [[1, 2], [1, 2], [1, 2]],
            {"causal": False, "conventions": Conventions(non_causal="skips-future-blocks")},
            [6, 6, 28 / 3],
        ),
    ],
)
def test_equal_weights_average_exactly_the_visible_keys(indices, options, out):
    assert truth([0] * len(indices), indices=indices, **KEYS, **options)["out"] == pytest.approx(
        out
    )


def test_a_query_before_the_first_key_is_empty():
    got = truth(q=[1, 1], k=[0], v=[3], indices=[[0], [0]], grad_out=[5, 7])
    assert got == {"out": [0, 3], "lse": [-math.inf, 0], "dq": [0, 0], "dk": [0], "dv": [7]}


def test_block_ids_count_from_each_sequence():
    got = truth([0] * 4, [0] * 4, [1, 2, 4, 8], [[0]] * 4, cu_seqlens=[0, 1, 1, 4], block_size=2)
    assert got["out"] == pytest.approx([1, 2, 3, 3])


def test_neighbouring_query_heads_share_a_kv_head():
    q, k = np.zeros((1, 1, 4, 1), np.float16), np.zeros((1, 1, 2, 1), np.float16)
    v = np.array([3, 5], np.float16).reshape(1, 1, 2, 1)
    grad_out = np.array([1, 2, 4, 8], np.float16).reshape(q.shape)
    case = Case.from_nsa(q, k, v, np.zeros((1, 1, 2, 1), int), block_size=1, grad_out=grad_out)
    values = evaluate(case).values
    assert (values["out"].ravel().tolist(), values["dv"].ravel().tolist()) == (
        [3, 3, 5, 5],
        [3, 12],
    )


def test_nan_is_an_error_only_where_attention_reads():
    assert truth([1], [0, math.nan], [4, math.nan], [[0]], grad_out=[1])["dv"] == [1, 0]
    with pytest.raises(InputError, match="k at token 1 of its sequence is nan"):
        truth([1], [0, math.nan], [4, 4], [[1]])


def test_a_repeated_block_needs_a_convention_unless_it_is_hidden():
    assert truth([0, 0], [0, 0], [1, 2], [[0, 1, 1], [1, -1, -1]])["out"] == [1, 2]
    with pytest.raises(InputError, match="names block 1 twice at token 1, KV head 0"):
        truth([0, 0], [0, 0], [1, 2], [[0, 1, 1], [1, 1, -1]])
