"""Masks, caches and pooled maps, in cases small enough to work out on paper."""

import math

import numpy as np
import pytest

from sparsecheck import Case
from sparsecheck.oracle import evaluate
from sparsecheck.spec.attention import Attention, Pooling
from sparsecheck.spec.cache import Cache
from sparsecheck.spec.lay_out import tables_of
from sparsecheck.spec.layout import Layout
from sparsecheck.spec.masks import CAUSAL, Blocks

VALUES = [1, 2, 4, 8, 16]


def case_of(op, q, k, indices, v=None, cache=None, fill=0.0, **fields):
    """One channel and one KV head, in blocks of 2. q: [tokens, heads]."""
    q, k, v = (np.float32(x).reshape(len(x), -1, 1) for x in (q, k, k if v is None else v))
    fields = {"q_lens": (len(q),), "k_lens": (len(k),), "scale": 1.0, "dtype": "float16", **fields}
    if op == "pooling":
        return Case(op, Pooling(q=q, k=k, v=v[..., :0], tile=2, **fields))
    blocks = Blocks(np.array(indices), 2, query_block=2 if op == "mask2d" else 1)
    origins = cache.origins(fields["k_lens"]) if cache else ()
    problem = Attention(q=q, k=k, v=v, masks=(CAUSAL, blocks), origins=origins, **fields)
    return Case(op, problem, Layout(cache=cache, as_mask=True, fill=fill))


def cache_of(kind, capacity, page_seed=None):
    return Cache(kind=kind, capacity=capacity, page_size=2, page_seed=page_seed)


def test_each_head_of_a_group_has_its_own_tiles_and_both_reach_dv():
    # The queries sit at keys 3 and 4. Head 0 sees block 0, and head 1 sees blocks 1 and 2.
    grad_out = np.float32([[2, 6], [2, 6]])[..., None]
    lists = [[[0, -1], [1, 2]]] * 2
    case = case_of("mask2d", [[0, 0]] * 2, [0] * 5, lists, VALUES, grad_out=grad_out)
    values = evaluate(case).values
    assert values["out"].ravel() == pytest.approx([1.5, 6, 1.5, 28 / 3])
    assert values["dv"].ravel() == pytest.approx([2, 2, 5, 5, 2])
    assert tables_of(case)["block_mask"].tolist() == [[[[1, 0, 0]], [[0, 1, 1]]]]


def test_a_1d_mask_is_padded_to_the_longest_sequence():
    lists, lengths = [[[0]], [[0]], [[0]], [[1]]], {"q_lens": (1, 3), "k_lens": (1, 3)}
    for fill, x in ((0.0, 0), (40.0, 1)):
        case = case_of("mask1d", [0] * 4, [0] * 4, lists, fill=fill, **lengths)
        mask = tables_of(case)["block_mask"][:, 0].tolist()
        assert mask == [[[1, x], [x, x], [x, x]], [[1, 0], [1, 0], [0, 1]]]


@pytest.mark.parametrize(
    ("kind", "stored", "out"),
    [("right", [*VALUES, -1, -1, -1], 6), ("left", [-1, -1, -1, *VALUES], 1)],
)
def test_blocks_align_to_the_cache(kind, stored, out):
    case = case_of("decode", [0], [0] * 5, [[[1]]], VALUES, cache=cache_of(kind, 8))
    assert (
        case.layout.cache.holding(case.attention.v, case.problem.k_lens, -1).ravel().tolist()
        == stored
    )
    assert evaluate(case).values["out"].item() == pytest.approx(out)


def test_the_block_table_leads_to_each_key():
    cache, lengths = cache_of("paged", 4, page_seed=1), (3, 2)
    pages = cache.holding(np.float32(VALUES), lengths, -1)
    table = cache.block_table(lengths)
    assert table[0].tolist() != [0, 1]
    assert pages[table].reshape(2, 4).tolist() == [[1, 2, 4, -1], [8, 16, -1, -1]]


def test_the_pooled_maps():
    # Head 0 weights the keys 1 : 3 : 4, and head 1 equally. A lone token follows.
    k, lengths = [0, math.log(3), math.log(4), 0], {"q_lens": (3, 1), "k_lens": (3, 1)}
    maps = evaluate(case_of("pooling", [[1, 0]] * 4, k, [[[0, 1]]] * 4, **lengths)).values
    by_head = {
        "pool1d": [
            [[1, 0], [3 / 4, 0], [3 / 8, 1 / 2], [1, 0]],
            [[1, 0], [1 / 2, 0], [1 / 3, 1 / 3], [1, 0]],
        ],
        "pool2d": [
            [[1, 0], [3 / 7, 4 / 7], [1, 0], [0, 0]],
            [[1, 0], [1 / 2, 1 / 2], [1, 0], [0, 0]],
        ],
        "target": [[[1, 0], [1, 0], [3 / 7, 4 / 7], [1, 0]]],
    }
    for name, expected in by_head.items():
        np.testing.assert_allclose(maps[name].swapaxes(0, 1), expected, rtol=2e-6)
    assert maps["target"][0, 0, 0] == pytest.approx(1 / (1 + 1e-6), rel=1e-12)
