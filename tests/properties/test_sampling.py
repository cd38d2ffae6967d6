"""Cases past the size that is judged whole. Here that size is lowered, to keep them small."""

import math
from dataclasses import replace

import numpy as np
import pytest

from sparsecheck import Conventions, Domain
from sparsecheck.oracle import evaluate, sampled_if_large
from sparsecheck.properties.diagnosis import NOT_DIAGNOSED, investigate
from sparsecheck.properties.faults import FAULTS
from sparsecheck.properties.generate.large import long_context_recipe, long_context_within
from sparsecheck.properties.judge.pass_rule import compare
from sparsecheck.properties.judge.style_choice import judge_by_its_own_style
from sparsecheck.properties.mutants.catalogue import ModelRunner
from sparsecheck.properties.search.trial import run_trial
from sparsecheck.recipes.build import build_case, bytes_to_judge
from sparsecheck.recipes.encoding import Encoding
from sparsecheck.recipes.kernel import Capabilities, Launch
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.recipes.value_families import OF_ATTENTION
from sparsecheck.spec import sample
from sparsecheck.spec.result_copy import read_result
from sparsecheck.spec.verdict import Backend, Result, Status
from support import CAPABILITIES_BY_OP
from support.models import MODELS, simulate

PAIRS = 150_000
OWN = Recipe(
    group=2,
    kv_heads=2,
    head_dim=24,
    value_dim=24,
    q_lens=(70, 0, 500),
    k_lens=(70, 0, 523),
    picks=3,
    grad_values="normal",
    encoding=Encoding(layout="packed", width=3),
)
GENERATED = replace(OWN, grad_tokens=24, pattern="nsa")
BOTH = pytest.mark.parametrize("recipe", [GENERATED, OWN], ids=["sparse dO", "full dO"])


@pytest.fixture(autouse=True)
def _lowered(monkeypatch):
    monkeypatch.setattr(sample, "MAX_PAIRS", PAIRS)


def sampled(recipe):
    case = sampled_if_large(build_case(recipe))
    assert case.sample.queries.mean() < 0.6
    return case


def wrong(case, result):
    return {name: c for name, c in compare(case, result).items() if c.is_wrong}


def test_a_case_at_the_limit_is_judged_whole():
    case, pairs = build_case(replace(OWN, group=16)), 570 * 32 * 96
    assert sampled_if_large(case, pairs).sample is None
    assert sampled_if_large(case, pairs - 1).sample is not None


def test_lists_that_few_rows_share_count_for_the_keys_that_they_gather():
    case = build_case(replace(OWN, group=1))
    assert sampled_if_large(case, 2 * 570 * 2 * 96).sample is not None


@BOTH
@pytest.mark.parametrize(
    ("op", "window"),
    [("nsa", None), ("mask1d", None), ("mask2d", None), ("dense", "none"), ("dense", 7)],
)
def test_the_sampled_truth_is_that_part_of_the_whole(recipe, op, window):
    if window:
        recipe = replace(recipe, op=op, picks=1, options=(("window", window),)).stored(width=1)
    case = sampled(recipe if window else replace(recipe, op=op, empty_rows=True))
    part, whole = evaluate(case), evaluate(replace(case, sample=None))
    for name, values in part.values.items():
        by_unit = len(whole.values[name]), case.problem.kv_heads, *values.shape[1:]
        units = case.sample.units(name)
        expected = whole.values[name].reshape(by_unit)[units]
        assert expected.any()
        np.testing.assert_allclose(values, expected, atol=1e-12)


@BOTH
def test_boundaries_are_always_in_the_sample(recipe):
    queries = sampled(recipe).sample.queries.all(axis=1)
    sequences = [0, 69, 70, 569]
    tiles = [70 + edge + side for edge in (16, 32, 64, 128, 256, 496) for side in (-1, 0)]
    blocks = [70 - 23 + edge + side for edge in (32, 64, 128, 256, 512) for side in (-1, 0)]
    assert queries[sequences + tiles + blocks].all()


def test_a_sparse_do_keeps_every_key_and_a_full_one_the_outer_blocks():
    assert sampled(GENERATED).sample.keys.all()
    keys = sampled(OWN).sample.keys
    assert keys[-11:].all()
    assert keys[70:86].any(axis=1).all()
    assert not keys.all()


def test_some_keys_are_judged_even_where_every_query_reads_them_all():
    dense = replace(OWN.stored(width=33), picks=33, causal=False, q_lens=(500,), k_lens=(523,))
    assert sampled_if_large(build_case(dense)).sample.keys.any()


@BOTH
@pytest.mark.parametrize("values", OF_ATTENTION)
def test_right_kernels_raise_no_alarm(recipe, values):
    for dtype in ("float16", "bfloat16"):
        case = sampled(replace(recipe, values=values, dtype=dtype, empty_rows=True))
        for style in ("flash", "base 2", "eager"):
            overflows = (style, dtype) == ("eager", "float16") and values in (
                "bottomless",
                "spikes",
            )
            if not overflows:  # in q · k
                result = read_result(case, simulate(case, MODELS[style]).tensors)
                verdict = judge_by_its_own_style(case, Launch(result, Backend("cpu")), threads=1)
                assert verdict.detail == "", style


@BOTH
@pytest.mark.parametrize(
    ("name", "token", "head"),
    [("out", 255, 3), ("lse", 0, 2), ("dq", 499, 1), ("dk", 522, 1), ("dv", 512, 0)],
)
def test_a_fault_at_a_boundary_is_caught_and_named_by_its_true_place(recipe, name, token, head):
    case = sampled(recipe)
    result = simulate(case)
    result.tensors[name][70 + token, head] += 0.1
    (failing, worst), *others = wrong(case, result).items()
    assert (failing, worst.sequence, worst.token, worst.head, others) == (name, 2, token, head, [])


@BOTH
@pytest.mark.parametrize("fault", ["one-key-ahead", "weights-in-bfloat16"])
def test_a_seeded_fault_is_caught_on_the_sample(recipe, fault):
    verdict = run_trial(ModelRunner(FAULTS[fault]), recipe).verdict
    assert verdict.status is Status.WRONG
    assert verdict.sampled.rows < verdict.sampled.all_rows == 570 * 4


@BOTH
def test_gradient_faults_that_the_whole_shows_are_caught_on_the_sample(recipe):
    faults = [fault for fault in FAULTS.values() if fault.kind == "backward" and fault.is_common]
    whole, part, caught = build_case(recipe), sampled(recipe), 0
    for fault in faults:
        result = ModelRunner(fault).launch(whole).outcome
        assert wrong(part, result).keys() == wrong(whole, result).keys(), fault.name
        caught += bool(wrong(part, result))
    assert caught >= 5


@pytest.mark.parametrize(
    ("recipe", "name", "value", "expected"),
    [
        (OWN, "out", np.nan, "a finite value"),
        (OWN, "lse", -np.inf, "a finite value"),
        (OWN, "dv", np.inf, "a finite value"),
        (GENERATED, "dq", 0.001, "0"),
    ],
)
def test_what_is_plainly_wrong_is_caught_outside_the_sample(recipe, name, value, expected):
    case = sampled(recipe)
    result, token = simulate(case), np.flatnonzero(~case.sample.flags(name)[:, 1])[-1]
    result.tensors[name][token, -1] = value
    assert wrong(case, result).keys() == {name}
    text = wrong(case, result)[name].describe(name)
    assert (
        f"outside the sample are plainly wrong; the first, at sequence 2, token {token - 70},"
        in text
    )
    assert text.endswith(f"is {value}; expected {expected}")


def test_empty_rows_outside_the_sample_are_held_to_the_convention():
    case = sampled(replace(OWN, empty_rows=True))
    out = simulate(case).tensors["out"]
    out[case.sample.empty & ~case.sample.queries.repeat(2, axis=1)] = np.nan
    assert wrong(case, Result({"out": out}))["out"].outside_sample
    out[case.sample.empty] = np.nan
    for declared in ("nan", "any"):
        assert not wrong(
            replace(case, conventions=Conventions(empty_out=declared)), Result({"out": out})
        )


def test_a_failure_is_shrunk_until_it_can_be_judged_whole_and_diagnosed():
    runner = ModelRunner(FAULTS["one-key-ahead"])
    smallest, diagnosis = investigate(runner, run_trial(runner, GENERATED), math.inf)
    assert smallest.verdict.sampled is None
    assert FAULTS["one-key-ahead"].cause in diagnosis.causes


def test_a_failure_that_stays_large_says_that_it_has_no_diagnosis():
    runner = ModelRunner(FAULTS["one-key-ahead"])
    smallest, diagnosis = investigate(runner, run_trial(runner, GENERATED), 0.0)
    assert (smallest.recipe, smallest.result, diagnosis.pattern) == (GENERATED, None, NOT_DIAGNOSED)


@pytest.mark.parametrize("op", ["nsa", "mask1d", "mask2d", "decode"])
def test_a_long_context_needs_a_domain_that_allows_it(op):
    assert long_context_within(CAPABILITIES_BY_OP[op]) is None
    capabilities = CAPABILITIES_BY_OP[op].override({"length": "1..5000"}, {})
    recipe = long_context_within(capabilities)
    assert (recipe.k_lens, recipe.head_dim, capabilities.violations(recipe)) == ((5000,), 128, [])
    assert bool(recipe.grad_values) == (op != "decode")


def test_a_backward_that_allows_no_long_context_leaves_the_forward():
    recipe = long_context_within(Capabilities(Domain(length="1..8192"), Domain()))
    assert (recipe.k_lens, recipe.grad_values) == ((8192,), None)


def test_the_long_context_case_is_expected_to_fit_in_16_gb():
    assert bytes_to_judge(long_context_recipe()) < 16e9
