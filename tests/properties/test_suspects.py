"""A model must compute what its words say, and an error in one would end a check."""

from dataclasses import replace

import numpy as np
import pytest

from sparsecheck.properties.diagnosis.evidence import pairs_of
from sparsecheck.properties.diagnosis.predictions import Predictions
from sparsecheck.properties.diagnosis.signatures import NO_EFFECT
from sparsecheck.properties.diagnosis.suspects import every_suspect
from sparsecheck.properties.fault_model import run_model
from sparsecheck.properties.faults import FAULTS
from sparsecheck.properties.faults.rarer_splits import in_each_split
from sparsecheck.properties.faults.registry import RARER
from sparsecheck.properties.generate.sizes import EFFORT
from sparsecheck.properties.generate.strategies import draw_recipes
from sparsecheck.properties.mutants.catalogue import CAPABILITIES_OF
from sparsecheck.properties.mutants.scoring import fixed_recipe
from sparsecheck.recipes.build import build_case
from support.diagnosis import TINY

EVERY = 41  # each operator starts at another suspect


@pytest.mark.parametrize(("start", "op"), [*enumerate(CAPABILITIES_OF)])
def test_suspects_predict_results_of_the_right_shapes(start, op):
    recipes = draw_recipes(CAPABILITIES_OF[op], {}, EFFORT["cpu"], 30, random_seed=0)
    recipe = min((recipe for recipe in recipes if pairs_of(recipe) > 8), key=pairs_of)
    predictions = Predictions(build_case(recipe))
    shapes = {name: predictions.right[name].shape for name in predictions.names}
    suspects = [*every_suspect()][start::EVERY]
    predicted = [each for each in map(predictions.of, suspects) if each is not None]
    assert len(predicted) > len(suspects) / 2
    assert all({name: each[name].shape for name in shapes} == shapes for each in predicted)


DECODE = replace(
    fixed_recipe("decode").stored(width=4, splits=1),
    group=2,
    q_lens=(1, 1),
    k_lens=(128, 70),
    picks=4,
)


def test_the_ragged_block_of_a_left_padded_cache_is_the_one_that_the_cache_ends_in():
    case = build_case(DECODE.stored(cache="left"))
    ends = {span.origin + span.k_len for span in case.problem.sequences()}
    assert ends == {128}
    assert np.array_equal(
        run_model(case, FAULTS["drops-ragged-block"])["out"], run_model(case)["out"]
    )


def test_a_mask_is_walked_in_the_order_of_its_blocks():
    fault, masked = FAULTS["output-not-rescaled"], DECODE.stored(blocks_as="mask")
    cases = [build_case(masked.stored(order=order)) for order in ("ascending", "shuffled")]
    one, other = (run_model(case, fault)["out"] for case in cases)
    assert np.array_equal(one, other)
    assert not np.allclose(one, run_model(cases[0])["out"], atol=0.01)


@pytest.mark.parametrize(("splits", "is_right"), [(1, False), (2, False), (4, True)])
def test_a_split_of_one_block_has_nothing_to_rescale(splits, is_right):
    case = build_case(DECODE.stored(splits=splits))
    out = run_model(case, in_each_split(FAULTS["output-not-rescaled"]))["out"]
    assert np.allclose(out, run_model(case)["out"], atol=0.01) == is_right


def test_a_backward_that_takes_other_heads_reads_their_own_lse():
    """With equal KV heads, it then only moves shares of dk from one to the other."""
    case = build_case(replace(fixed_recipe("dense"), group=2, kv_heads=2))
    case = case.having(**{n: getattr(case.problem, n)[:, :1].repeat(2, axis=1) for n in "kv"})
    right = run_model(case)["dk"]
    moved = run_model(case, FAULTS["heads-interleaved"], backward_only=True)["dk"]
    assert np.allclose(moved.sum(axis=1), right.sum(axis=1), atol=0.02)
    assert not np.allclose(moved, right, atol=0.02)


def test_the_blocks_of_a_left_padded_cache_are_walked_from_the_cache_s_start():
    """The second sequence has 5 keys in one block, and 16 in the next."""
    recipe = replace(DECODE, block_size=16, k_lens=(32, 21), picks=2, values="rising")
    case = build_case(recipe.stored(cache="left", blocks_as="mask", width=2))
    out = run_model(case, RARER["output-overwritten"])["out"][1]
    only_last = case.having(v=case.problem.v * (np.arange(53) >= 37)[:, None, None])
    assert np.allclose(out, run_model(only_last)["out"][1], atol=0.01)


def test_a_suspect_that_reads_outside_k_predicts_nothing():
    words = "for K alone, a sequence's offset among the keys is a tile of 128 too low"
    suspect = next(each for each in every_suspect() if each.cause.text == words)
    predictions = Predictions(build_case(TINY))
    assert predictions.signature(suspect) != NO_EFFECT
    assert predictions.of(suspect) is None


def test_interleaved_shares_are_summed_by_the_head_s_index_modulo_the_kv_heads():
    case = build_case(replace(fixed_recipe("dense"), group=2, kv_heads=2))
    apart = case.having(**{n: getattr(case.problem, n).repeat(2, axis=1) for n in "kv"})
    by_head = run_model(apart)["dv"]
    summed = run_model(case, RARER["shares-interleaved"])["dv"]
    assert np.allclose(summed, by_head[:, :2] + by_head[:, 2:], atol=0.02)
