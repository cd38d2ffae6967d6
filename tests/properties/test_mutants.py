"""Every seeded fault is caught by generation. `sparsecheck mutants` gives the full score."""

import ast
import functools
import itertools
import re
from collections import Counter

import pytest

from sparsecheck.cli import scoreboard
from sparsecheck.impls.adapter.launching import DirectRunner
from sparsecheck.impls.loading import load_kernel
from sparsecheck.oracle import evaluate
from sparsecheck.properties.diagnosis import Diagnosis
from sparsecheck.properties.diagnosis.inference import SUGGESTIONS
from sparsecheck.properties.diagnosis.matches import cause_texts
from sparsecheck.properties.fault_model import run_model
from sparsecheck.properties.faults import FAULTS, Cause
from sparsecheck.properties.faults.meetings import TWO
from sparsecheck.properties.faults.registry import traits_of
from sparsecheck.properties.generate.sizes import EFFORT
from sparsecheck.properties.generate.strategies import draw_recipes
from sparsecheck.properties.judge.pass_rule import compare
from sparsecheck.properties.mutants.answers import Answer
from sparsecheck.properties.mutants.catalogue import CAPABILITIES_OF, MUTANTS, Mutant
from sparsecheck.properties.mutants.patched import patched_sources
from sparsecheck.properties.mutants.patches import PATCHES, patches_of_set
from sparsecheck.properties.mutants.scoring import Score, fixed_recipe, score
from sparsecheck.properties.planning.schedule import HEAVY, whole_plan
from sparsecheck.properties.search.trial import run_trial
from sparsecheck.recipes.build import build_case
from sparsecheck.recipes.catalogue import OUR_MODS
from sparsecheck.recipes.kernel import KernelRef
from sparsecheck.recipes.operator_domains import varies
from sparsecheck.run.session import Settings
from sparsecheck.spec.verdict import Result, Status
from support import ROOT, python
from support.tally import is_installed


@functools.lru_cache(maxsize=512)
def case_and_truth(recipe):
    case = build_case(recipe)
    return case, evaluate(case)


@pytest.fixture(autouse=True)
def no_truth_is_kept():
    yield
    case_and_truth.cache_clear()


def fails(fault, recipe):
    case, truth = case_and_truth(recipe)
    return any(c.is_wrong for c in compare(case, Result(run_model(case, fault)), truth).values())


def size_of(recipe):
    return sum(recipe.q_lens) * max(recipe.k_lens) * recipe.group * recipe.kv_heads


@pytest.mark.parametrize("op", [op for op in CAPABILITIES_OF if op != "attention"])
def test_generated_cases_catch_every_fault_of_the_model_and_pass_the_model_itself(op):
    specialisation = {"head_dim": 24} if varies(op, "head_dim") else {}
    recipes = draw_recipes(CAPABILITIES_OF[op], specialisation, EFFORT["cpu"], 400, random_seed=0)
    recipes.sort(key=size_of)

    def can_show(name, recipe):
        """Saves time only: the rarest triggers come with the largest cases."""
        needs = {"eight-slots-only": recipe.picks > 8 < recipe.blocks_spanned}
        return (needs | {"first-heads-repeat": recipe.group > 16}).get(name, True)

    missed = [
        name
        for name, fault in FAULTS.items()
        if op in (["nsa"] if fault.is_common else fault.ops)
        and not any(can_show(name, recipe) and fails(fault, recipe) for recipe in recipes)
    ]
    assert missed == []
    assert not any(fails(None, recipe) for recipe in itertools.islice(recipes, 100))


@pytest.mark.parametrize("op", CAPABILITIES_OF)
def test_the_fixed_input_of_the_scoreboard_is_a_case_that_a_right_kernel_passes(op):
    assert not fails(None, fixed_recipe(op))


def test_the_plan_alone_catches_every_fault_of_a_feature_and_of_two():
    capabilities = CAPABILITIES_OF["attention"].override(OUR_MODS, {})
    plan = sorted(
        (p.recipe for p in whole_plan(capabilities, "cpu") if p.cost < HEAVY), key=size_of
    )
    traits = {recipe: traits_of(build_case(recipe)) for recipe in plan}
    faults = [f for f in FAULTS.values() if f.ops == ["attention"]]
    missed = [
        fault.name
        for fault in faults
        if not any(traits[r].issuperset(fault.needs) and fails(fault, r) for r in plan)
    ]
    assert missed == []
    assert not any(fails(None, recipe) for recipe in plan[:100])

    kinds = Counter(
        mutant.kind
        for mutant in MUTANTS
        if mutant.op == "attention" and mutant.where in ("model", "wrapper")
    )
    assert min(kinds.values()) >= 3
    assert kinds[TWO] >= 10
    for fault in (fault for fault in faults if fault.kind == TWO):
        for alone, other in itertools.permutations(fault.needs):
            with_one = [r for r in plan if alone in traits[r] and other not in traits[r]]
            assert with_one
            assert not any(fails(fault, recipe) for recipe in with_one[:3]), fault.name


@pytest.mark.parametrize(
    "mutant",
    [m for m in MUTANTS if (m.op, m.where) == ("attention", "wrapper")],
    ids=lambda m: m.name,
)
def test_the_plan_alone_catches_every_fault_in_how_a_cache_is_held(mutant):
    kernel, capabilities = load_kernel(mutant.ref)
    runner = DirectRunner(kernel, capabilities, "cpu")
    plan = (p.recipe for p in whole_plan(capabilities, "cpu") if p.cost < HEAVY)
    cached = sorted((recipe for recipe in plan if recipe.has_cache), key=size_of)
    assert any(run_trial(runner, recipe).verdict.status is Status.WRONG for recipe in cached)


@pytest.mark.parametrize("patch", PATCHES, ids=lambda patch: patch.name)
def test_a_patch_still_applies_to_the_kernel(patch):
    source = patched_sources(patch)[patch.file]
    assert patch.new in source
    assert ast.parse(source).body


@pytest.mark.skipif(not is_installed("triton"), reason="triton is not installed")
def test_a_fault_inside_a_real_kernel_is_caught_and_named(sandbox):
    (mutant,) = (mutant for mutant in MUTANTS if mutant.name == "triton-lse-mixes-bases")
    result = score(mutant, sandbox.runner(mutant.ref), budget=0, seed=0)
    assert (result.symptom, result.matches) == ("wrong lse", Answer.RIGHT)


@pytest.mark.skipif(not is_installed("triton"), reason="triton is not installed")
def test_the_plan_has_a_rise_that_a_lazy_maximum_must_follow(sandbox):
    (mutant,) = (m for m in MUTANTS if m.name == "triton-lazy-maximum-overflows-weights")
    runners = [sandbox.runner(ref) for ref in (mutant.ref, KernelRef("triton"))]
    recipes = (planned.recipe for planned in whole_plan(runners[0].capabilities, "cpu"))
    recipe = next(r for r in recipes if r.values == "stepped" and max(r.k_lens) > 256)
    assert [run_trial(runner, recipe).symptom for runner in runners] == ["non-finite out", "pass"]


@pytest.mark.parametrize(
    ("wrong", "right", "family"),
    [
        ("subtracts_the_largest_half", "dense", "spikes"),
        ("sums_v_in_half", "dense", "v-large"),
        ("indexes_in_half", "indexer", "full-scale"),
    ],
)
def test_the_plan_leaves_the_range_of_a_mask_and_of_a_half_sum(sandbox, wrong, right, family):
    file = ROOT / "tests" / "kernels" / "out_of_range.py"
    runners = [sandbox.runner(KernelRef(f"{file}:{name}")) for name in (wrong, right)]
    plan = whole_plan(runners[0].capabilities, "cpu")
    recipes = [planned.recipe for planned in plan if planned.recipe.values == family]
    of_wrong, of_right = ({run_trial(one, r).verdict.status for r in recipes} for one in runners)
    assert "wrong" in of_wrong
    assert of_right == {"pass"}


def test_the_command_scores_us_beside_the_common_rules():
    run = python("-m", "sparsecheck", "mutants", "ignores-counts", "scales-q", "--budget", "1")
    assert run.returncode == 0, run.stderr
    rows = {" ".join(line.split()) for line in run.stdout.splitlines()}
    assert {"sparsecheck 1 2", "allclose(1e-2) 0 1", "twice eager 0 1"} <= rows
    assert {"matches 1 0 0", "matches 0 1 0", "1 with 1 finding"} <= rows


def test_every_label_is_the_id_of_a_cause():
    ids = cause_texts().keys() | {cause.id for cause in SUGGESTIONS}
    assert {label for mutant in MUTANTS for label in mutant.causes} - ids == set()


def test_a_cause_is_scored_by_its_id_and_not_by_its_words():
    def score_of(*findings):
        return Score(Mutant("", "", "triton", ("right",)), diagnoses=list(findings))

    right, other = Cause("right", "other words"), Cause("other", "the right words")
    assert score_of(Diagnosis(causes=(other, right))).matches is Answer.RIGHT
    assert score_of(Diagnosis(causes=(right,)), Diagnosis(causes=(other,))).matches is Answer.WRONG
    suggesting = score_of(Diagnosis(inferred=other))
    assert (suggesting.matches, suggesting.suggests) == (Answer.SILENT, Answer.WRONG)


def test_a_set_of_patches_is_one_file_and_is_scored_apart(monkeypatch, capsys):
    fields = "language = 'triton'\nkind = ''\nmistake = ''\nfile = ''\nold = ''\nnew = ''\n"
    (patch,) = patches_of_set("unseen", f"[first]\n{fields}op = 'dense'\ncauses = []")
    assert (patch.name, patch.op, patch.of_set) == ("unseen-first", "dense", "unseen")
    unseen = Mutant(patch.name, "", "triton", (), of_set="unseen")
    monkeypatch.setattr(scoreboard, "MUTANTS", (*MUTANTS, unseen))
    monkeypatch.setattr(scoreboard, "_score", lambda mutant, settings: Score(mutant, "wrong out"))
    scoreboard.run_mutants(["unseen", "triton-lse-mixes"], Settings())
    assert {"unseen: 1", "tuned: 1"} == set(
        re.findall(r"patches, (\w+: \d+)", capsys.readouterr().out)
    )
