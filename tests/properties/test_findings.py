"""One fault is one finding, and a known failure excuses no other fault."""

from dataclasses import replace

import numpy as np
import pytest

from sparsecheck.files.known_failures import KnownFailure
from sparsecheck.properties.diagnosis import Diagnosis, forms, investigate
from sparsecheck.properties.diagnosis.appearance import FEW_TOLERANCES
from sparsecheck.properties.diagnosis.experiments import Experiments
from sparsecheck.properties.diagnosis.findings import Excuses
from sparsecheck.properties.diagnosis.triage import Triage
from sparsecheck.properties.fault_model import run_model
from sparsecheck.properties.faults import FAULTS
from sparsecheck.properties.mutants.catalogue import ModelRunner
from sparsecheck.properties.mutants.scoring import fixed_recipe
from sparsecheck.properties.search.shrinking import largest_share
from sparsecheck.properties.search.trial import run_trial
from sparsecheck.recipes.encoding import Encoding
from sparsecheck.recipes.kernel import ONCE, Launch
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.verdict import Result, Status

PLAIN = Recipe(
    head_dim=32, value_dim=32, q_lens=(64,), k_lens=(64,), picks=3, encoding=Encoding(width=4)
)
HEADS, COUNTS = replace(PLAIN, kv_heads=2), PLAIN.stored(counts="tensor")
BOTH = HEADS.stored(counts="tensor")
POISONED = replace(PLAIN, picks=1, pattern="earliest").stored(counts="tensor", dead_memory="nan")


@pytest.fixture(params=["with models", "without"])
def with_or_without_models(request, monkeypatch):
    if request.param == "without":
        monkeypatch.setattr(forms, "clear_causes", lambda evidence: ())


def kernel(first, second=None):
    return ModelRunner(FAULTS[first]._replace(beside=second and FAULTS[second]))


class Changed(ModelRunner):
    """A right kernel whose launches pass through `change`."""

    def __init__(self, change):
        super().__init__(None)
        self.change, self.launches = change, 0

    def launch(self, case, specialisation=None, repeats=ONCE):
        self.launches += 1
        launch = super().launch(case)
        changed = self.change(case, launch.outcome.tensors)
        if isinstance(changed, dict):
            return replace(launch, outcome=Result(changed))
        return Launch(changed[0], launch.backend, changed[1])


def findings_of(runner, recipes, listed=(), investigate=lambda finding: None):
    entries = [
        each if isinstance(each, KnownFailure) else KnownFailure("", each) for each in listed
    ]
    findings = []
    triage = Triage(runner, findings, investigate, Excuses(entries))
    for recipe in recipes:
        if (trial := run_trial(runner, recipe)).is_finding(runner.capabilities):
            triage.add(trial)
    return findings


def known(findings):
    return [finding.expected is not None for finding in findings]


@pytest.mark.parametrize("recipes", [(COUNTS, POISONED, BOTH), (POISONED, BOTH, COUNTS)])
def test_one_fault_with_two_symptoms_is_one_finding(with_or_without_models, recipes):
    (finding,) = findings_of(kernel("ignores-counts"), recipes)
    assert finding.symptoms == ["wrong out", "non-finite out"]
    assert finding.cases.total() == 3


@pytest.mark.parametrize("recipes", [(HEADS, COUNTS), (BOTH,)])
def test_two_faults_with_one_symptom_are_two_even_in_one_case(with_or_without_models, recipes):
    findings = findings_of(kernel("ignores-counts", "first-kv-head"), recipes)
    names = sorted(finding.fault for finding in findings)
    assert ["counts" in names[0], "kv_heads" in names[1]] == [True, True]
    assert len(names) == 2


def diagnosed_findings_of(runner, recipes):
    def explain(finding):
        _, finding.diagnosis = investigate(runner, finding.trial, 0.0)

    return findings_of(runner, recipes, investigate=explain)


def test_a_model_shows_a_second_fault_beneath_one_that_every_case_has():
    recipes = PLAIN, HEADS, BOTH
    assert len(diagnosed_findings_of(kernel("no-scale"), recipes)) == 1
    assert len(diagnosed_findings_of(kernel("no-scale", "first-kv-head"), recipes)) == 2


def test_a_model_that_fits_only_some_cases_of_a_fault_does_not_divide_it():
    def spoil(case, tensors):
        tensors = run_model(case, FAULTS["no-scale"])
        return tensors | {"out": tensors["out"] + np.sin(case.problem.heads - 1)}

    (finding,) = diagnosed_findings_of(Changed(spoil), (PLAIN, HEADS))
    assert finding.diagnosis.causes == ()


def test_errors_that_lie_in_few_places_by_chance_do_not_divide_a_fault():
    def spoil(case, tensors):
        out = tensors["out"].copy()
        out[-1 if case.problem.kv_heads == 1 else slice(None)] += np.arange(out.shape[2]) % 3
        return tensors | {"out": out}

    assert len(findings_of(Changed(spoil), (PLAIN, HEADS))) == 1


@pytest.mark.parametrize(("listed", "count"), [((), 1), (["wrong out"], 2)])
def test_a_model_divides_failures_with_one_need_only_if_the_first_is_excused(listed, count):
    def spoil(case, tensors):
        tensors = run_model(case, FAULTS["first-kv-head"])
        has_both = case.problem.kv_heads > 1 and case.visited_blocks().counts is not None
        return tensors | {"out": tensors["out"] + has_both}

    assert len(findings_of(Changed(spoil), (HEADS, BOTH), listed)) == count


def test_a_group_and_several_kv_heads_are_two_ways_to_one_fault():
    def spoil(case, tensors):
        return tensors | {"out": tensors["out"] + (case.problem.heads > 1)}

    assert len(findings_of(Changed(spoil), (HEADS, replace(PLAIN, group=2)))) == 1


def test_short_lists_and_empty_ones_are_two_ways_to_one_fault():
    def spoil(case, tensors):
        is_padded = (case.visited_blocks().indices[-16:, :, :3] < 0).any()
        return tensors | {"out": tensors["out"] + is_padded}

    recipes = replace(PLAIN, varied_picks=True), replace(PLAIN, empty_rows=True)
    assert all(findings_of(Changed(spoil), [recipe]) for recipe in recipes)
    assert len(findings_of(Changed(spoil), recipes)) == 1


def test_many_blocks_and_large_ones_are_two_ways_to_one_fault():
    def spoil(case, tensors):
        return tensors | {"out": tensors["out"] + (max(case.problem.k_lens) > 64)}

    long = replace(PLAIN, q_lens=(128,), k_lens=(128,))
    assert len(findings_of(Changed(spoil), (long, replace(long, block_size=32)))) == 1


def test_failures_with_one_need_that_differ_only_in_their_shapes_are_one_fault():
    def spoil(case, tensors):
        problem = case.problem
        is_large = problem.block_size > 16 or max(problem.k_lens) > 64
        return tensors | {"out": tensors["out"] + (problem.kv_heads > 1 and is_large)}

    recipes = replace(HEADS, q_lens=(160,), k_lens=(160,)), replace(HEADS, block_size=32)
    assert len(findings_of(Changed(spoil), recipes)) == 1


@pytest.mark.parametrize(("first", "count"), [(None, 1), ("first-kv-head", 2)])
def test_a_failure_that_needs_much_is_another_fault_only_by_a_models_word(first, count):
    def spoil(case, tensors):
        problem = case.problem
        has_counts = case.visited_blocks().counts is not None
        is_rare = has_counts and not problem.causal
        tensors = run_model(case, FAULTS.get(first))
        return tensors | {"out": tensors["out"] + (is_rare or (problem.kv_heads > 1 and not first))}

    rare = replace(COUNTS, causal=False)
    assert len(findings_of(Changed(spoil), (HEADS, rare))) == count


def test_a_second_fault_is_not_shrunk_into_the_first():
    def spoil(case, tensors):
        tensors = run_model(case, FAULTS["no-scale"])
        return tensors | {"out": tensors["out"] + (case.problem.kv_heads > 1)}

    runner, first = Changed(spoil), Diagnosis(causes=(FAULTS["no-scale"].cause,))
    smallest, second = investigate(runner, run_trial(runner, HEADS), 2.0, [first])
    assert (smallest.recipe.kv_heads, second.causes) == (2, ())


def test_a_loss_of_precision_is_one_fault_at_any_number_of_tolerances():
    def blur(case, tensors):
        out, share = tensors["out"], 0.014 if case.problem.kv_heads > 1 else 0.001
        noise = np.random.default_rng(0).choice([-share, share], out.shape)
        return tensors | {"out": out + noise * abs(out).max(axis=2, keepdims=True)}

    runner = Changed(blur)
    faint, clear = (largest_share(run_trial(runner, recipe)) for recipe in (PLAIN, HEADS))
    assert 1 < faint < FEW_TOLERANCES < clear
    assert len(findings_of(runner, (PLAIN, HEADS))) == 1


def test_every_excused_failure_is_examined(with_or_without_models):
    """The second fault is only in the last case, which has the first too."""
    recipes = [*(replace(HEADS, seed=seed) for seed in range(26)), BOTH]
    alone = findings_of(kernel("first-kv-head"), recipes[-3:], ["wrong out"])
    assert known(alone) == [True]
    findings = findings_of(kernel("first-kv-head", "ignores-counts"), recipes, ["wrong out"])
    assert known(findings) == [True, False]
    assert "listed for another finding" in findings[1].unlisted


def test_the_work_is_bounded_once_a_kernel_fails_anyway():
    def spoil(case, tensors):
        return (
            tensors | {"out": np.sin(tensors["out"]) + 1} if case.problem.kv_heads > 1 else tensors
        )

    runners = Changed(spoil), Changed(spoil)
    small = replace(HEADS, q_lens=(16,), k_lens=(16,))
    for runner, cases in zip(runners, (25, 30), strict=True):
        findings_of(runner, [replace(small, seed=seed) for seed in range(cases)])
    each = Changed(spoil)
    run_trial(each, small)
    assert runners[1].launches - runners[0].launches <= 5 * each.launches


def test_errors_outside_the_few_places_of_a_known_failure_are_another_fault():
    def spoil(case, tensors):
        out = tensors["out"].copy()
        out[-1 if case.problem.kv_heads == 1 else slice(None)] += np.arange(out.shape[2]) % 3
        return tensors | {"out": out}

    assert known(findings_of(Changed(spoil), (PLAIN, HEADS), ["wrong out"])) == [True, False]


def test_an_entry_may_name_another_symptom_of_a_fault_that_a_model_reproduces():
    findings = findings_of(kernel("ignores-counts"), (COUNTS, POISONED), ["non-finite out"])
    assert known(findings) == [True]


def test_without_a_model_each_symptom_must_be_listed(monkeypatch):
    monkeypatch.setattr(forms, "clear_causes", lambda evidence: ())
    runner, recipes = kernel("ignores-counts"), (COUNTS, POISONED)
    assert known(findings_of(runner, recipes, ["wrong out", "non-finite out"])) == [True]
    assert known(findings_of(runner, recipes, ["wrong out"])) == [True, False]


@pytest.mark.parametrize("recipes", [(COUNTS, POISONED, HEADS), (HEADS, POISONED, COUNTS)])
def test_the_entries_for_two_symptoms_of_one_fault_do_not_excuse_two_faults(recipes):
    runner, listed = kernel("ignores-counts", "first-kv-head"), ["wrong out", "non-finite out"]
    assert sorted(known(findings_of(runner, recipes, listed))) == [False, True]
    assert known(findings_of(runner, recipes, [*listed, "wrong out"])) == [True, True]


def test_an_entry_whose_cause_is_not_shown_excuses_nothing_and_says_so():
    def explain(finding):
        finding.diagnosis = Diagnosis(measured=("it leaves out block 0",))

    def finding_under(cause):
        entry = KnownFailure("", "wrong out", cause)
        return findings_of(kernel("ignores-counts"), [COUNTS], [entry], explain)[0]

    assert finding_under("leaves out block 0").expected
    assert not (finding := finding_under("ds is wrong")).expected
    assert 'the cause "ds is wrong", which is not shown' in finding.unlisted


def test_a_stray_write_and_its_crash_are_one_fault_and_a_wrong_result_another():
    def overrun(case, tensors):
        (q_len, *_), (k_len, *_) = case.problem.q_lens, case.problem.k_lens
        if q_len < k_len and q_len % 16:
            died = Status.CRASH, "Aborted: the kernel's process died"
            return died if case.problem.kv_heads > 1 else (Status.WRONG, "out-of-bounds write: out")
        return tensors | {"out": tensors["out"] + (q_len < k_len)}

    recipes = replace(PLAIN, q_lens=(1,)), replace(HEADS, q_lens=(7,))
    findings = findings_of(Changed(overrun), recipes)
    assert [finding.symptoms for finding in findings] == [
        ["out-of-bounds write", "crash (Aborted)"],
        ["wrong out"],
    ]


def test_a_run_that_is_stopped_while_a_failure_is_examined_still_has_its_finding():
    def stop(case, tensors):
        raise KeyboardInterrupt

    findings, trial = [], run_trial(kernel("ignores-counts"), BOTH)
    with pytest.raises(KeyboardInterrupt):
        Triage(Changed(stop), findings, lambda finding: None).add(trial)
    assert [finding.trial for finding in findings] == [trial]


def test_no_experiment_makes_a_case_many_times_as_large():
    runner = ModelRunner(FAULTS["no-relu"], "indexer")
    found = run_trial(runner, fixed_recipe("indexer"))
    lengths = (1025,) * 17
    huge = replace(found.recipe, q_lens=lengths, k_lens=lengths)
    assert not runner.capabilities.violations(huge)
    assert forms.vary(runner, found, huge) is None
    assert Experiments(runner, found).trial(huge) is None


@pytest.mark.parametrize("order", [1, -1])
def test_a_property_that_launches_what_a_fault_needs_is_no_second_finding(order):
    runner, findings = ModelRunner(FAULTS["splits-averaged"], "decode"), []
    split = replace(fixed_recipe("decode"), group=1)
    whole = split.stored(splits=1)
    trials = [run_trial(runner, split), run_trial(runner, whole, relation="split-count")]
    assert [trial.symptom for trial in trials] == ["wrong out", "breaks split-count"]
    triage = Triage(runner, findings, lambda finding: None)
    for trial in trials[::order]:
        triage.add(trial)
    assert len(findings) == 1


@pytest.mark.parametrize(("is_proven", "count"), [(False, 2), (True, 1)])
def test_two_forms_that_get_the_same_match_are_one_finding(is_proven, count):
    def diagnose(finding):
        finding.diagnosis = Diagnosis(causes=(FAULTS["no-scale"].cause,) * is_proven)

    runner = kernel("ignores-counts", "first-kv-head")
    findings = findings_of(runner, (HEADS, COUNTS), investigate=diagnose)
    assert len(findings) == count
    assert sum(finding.cases.total() for finding in findings) == 2
