"""A default plan finds faults of features that have shipped, and passes their right twins."""

from dataclasses import replace

import pytest

from sparsecheck import Domain, InputError
from sparsecheck.impls.adapter.launching import DirectRunner
from sparsecheck.impls.loading import load_kernel
from sparsecheck.oracle import evaluate
from sparsecheck.properties.judge.pass_rule import compare
from sparsecheck.properties.planning.examination import Examination
from sparsecheck.properties.search.trial import run_trial
from sparsecheck.recipes.build import build_case
from sparsecheck.recipes.kernel import KernelRef
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.verdict import Result
from support import KERNELS

TWINS = [
    ("cap_times_x", "right_cap", "flash_attn_func", "wrong out"),
    ("hidden_split_is_nan", "right_mla", None, "non-finite out"),
    ("backward_has_another_length", "right_variable", None, "wrong dq"),
    ("sink_in_each_split", "right_kvcache", "flash_attn_with_kvcache", "wrong out"),
]


def runner_of(name, like=None, **domain):
    return DirectRunner(
        *load_kernel(KernelRef(f"{KERNELS / 'featured.py'}:{name}", like, domain)), "cpu"
    )


@pytest.mark.parametrize(("wrong", "right", "like", "symptom"), TWINS)
def test_the_plan_finds_it(wrong, right, like, symptom):
    trials = Examination(runner_of(wrong, like)).planned()
    found = next(trial for trial in trials if trial.verdict.status != "pass")
    assert found.symptom == symptom
    assert run_trial(runner_of(right, like), found.recipe).verdict.status == "pass"


def test_a_right_kernel_with_a_cache_passes_the_preset_s_plan():
    runner = runner_of("right_kvcache", "flash_attn_with_kvcache", length="1..300")
    trials = list((examination := Examination(runner)).planned())
    assert [trial.verdict.detail for trial in trials if trial.verdict.status != "pass"] == []
    assert examination.coverage().gaps == ()
    assert {trial.recipe.encoding.cache for trial in trials} == {"right", "left", "paged"}
    assert any("k_appended" in trial.verdict.comparisons for trial in trials)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("cap", [2, 15, 50])
def test_a_cap_hides_neither_a_plain_style_nor_an_eager_one(cap, dtype):
    sizes = {"head_dim": 64, "value_dim": 64, "q_lens": (90,), "k_lens": (90,), "group": 2}
    recipe = Recipe(op="dense", dtype=dtype, scale=0.3, **sizes).opting(softcap=cap)
    for values in ("normal", "peaked", "sharp"):
        plain, eager = (
            run_trial(runner_of(name, "flash_attn_func"), replace(recipe, values=values))
            for name in ("right_cap", "eager_cap")
        )
        assert (plain.verdict.detail, plain.recipe.rounding) == ("", "float32")
        assert eager.verdict.detail == ""


def test_rounded_fp8_keys_may_change_the_winner_among_huge_logits():
    sizes = {"q_lens": (64,), "k_lens": (64,), "block_size": 64, "scale": 2.5}
    recipe = Recipe(op="dense", dtype="bfloat16", values="very-negative", **sizes).opting(fp8=16)
    case = build_case(recipe)
    rounded = {name: case.problem.precision.round(getattr(case.problem, name)) for name in "kv"}
    out = evaluate(case.having(quantized=None, **rounded)).values["out"]
    assert abs(out - evaluate(case).values["out"]).max() > 0.1
    assert not compare(case, Result({"out": out}))["out"].is_wrong


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"append": True}, "append=true and cache=none have no meaning together"),
        ({"tree": True, "key_stride": 2}, "tree=true and key_stride=2 have no meaning together"),
        ({"queries": "mixed"}, "queries=mixed and layout=batched have no meaning together"),
        ({"softcap": -1}, "softcap is -1.0; expected a finite number above 0"),
    ],
)
def test_a_domain_without_a_meaning_names_its_keys(keys, message):
    with pytest.raises(InputError, match=message):
        Domain(op="attention", **keys)


def test_a_feature_that_a_preset_cannot_pass_is_an_error_and_no_finding():
    runner = runner_of("right_cap", "flash_attn_func", tree="true")
    with pytest.raises(InputError, match="the domain has tree; expected none"):
        next(Examination(runner).planned())
