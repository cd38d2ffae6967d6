from dataclasses import replace

import pytest

from sparsecheck.properties.diagnosis import diagnose
from sparsecheck.properties.diagnosis.matches import find_causes
from sparsecheck.properties.faults import FAULTS
from sparsecheck.properties.mutants.catalogue import ModelRunner
from sparsecheck.properties.search.trial import run_trial
from sparsecheck.recipes.encoding import Encoding
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.verdict import Status
from support import OUR_CAPABILITIES

RECIPE = Recipe(
    value_dim=40,
    group=2,
    kv_heads=2,
    q_lens=(40, 37),
    k_lens=(40, 37),
    picks=3,
    varied_picks=True,
    grad_values="normal",
    encoding=Encoding(layout="packed", width=4, counts="tensor"),
    conventions=OUR_CAPABILITIES.conventions,
)


def diagnosis_of(fault, **changes):
    runner = ModelRunner(FAULTS[fault])
    return diagnose(runner, [run_trial(runner, replace(RECIPE, **changes))])


@pytest.mark.parametrize(
    ("fault", "pattern"),
    [
        ("counts-without-offset", "out: only the second sequence"),
        ("drops-ragged-block", "out: only the ragged tail"),
        ("first-kv-head", "out: only KV head 1"),
        ("value-dim-is-head-dim", "out: only channels from 16 on"),
        ("delta-of-first-head", "dq: only heads after the first of a group"),
    ],
)
def test_the_pattern_and_the_cause_are_named(fault, pattern):
    diagnosis = diagnosis_of(fault)
    assert diagnosis.pattern.startswith(pattern)
    assert [cause.id for cause in diagnosis.causes] == [FAULTS[fault].cause.id]


@pytest.mark.parametrize(
    ("fault", "keys"),
    [
        ("one-key-ahead", "wrongly attends key 1"),
        ("skips-block-at-query", "misses key 0"),
        ("tail-unmasked", "has weights that add up to only 0.125"),
        ("no-scale", "attends exactly the right keys"),
    ],
)
def test_the_probe_spells_out_the_keys(fault, keys):
    sizes = {"q_lens": (2,), "k_lens": (2,), "causal": fault != "tail-unmasked"}
    assert diagnosis_of(fault, **sizes).keys.endswith(keys)


def test_a_rival_convention_is_named_and_not_adopted():
    trial = run_trial(ModelRunner(FAULTS["lse-in-base-two"]), RECIPE)
    assert trial.symptom == "wrong lse"
    assert [*map(str, find_causes(trial))] == [
        "LSE in base 2 (if intended: --convention lse_base=2)"
    ]


def test_an_unknown_fault_matches_nothing():
    squared = FAULTS["empty-row-is-nan"]._replace(change=lambda out, at: out**2)
    assert find_causes(run_trial(ModelRunner(squared), RECIPE)) == ()


def test_a_match_that_a_larger_case_refutes_gets_a_second_opinion():
    runner = ModelRunner(FAULTS["dq-without-scale"]._replace(change=lambda dq, at: 4 * dq))
    runner.capabilities = OUR_CAPABILITIES
    steps = [run_trial(runner, replace(RECIPE, head_dim=dim, value_dim=dim)) for dim in (32, 16)]
    diagnosis = diagnose(runner, steps)
    assert [*map(str, diagnosis.causes)] == ["in the backward, dq lacks the scale"]
    assert str(diagnosis.inferred) == "dq is 4 times the truth"


def test_a_match_is_dropped_if_it_would_fail_a_case_that_the_kernel_passes():
    """Both lose a lone key of logit -120, but only the match would spoil normal values too."""
    runner = ModelRunner(FAULTS["drops-last-key"]._replace(stage="copies", change=underflows))
    lone = Recipe(head_dim=24, value_dim=24, q_lens=(1,), k_lens=(1,), values="negative")
    diagnosis = diagnose(runner, [run_trial(runner, replace(lone, conventions=RECIPE.conventions))])
    assert FAULTS["drops-last-key"].cause in diagnosis.refuted
    assert diagnosis.causes == ()
    assert diagnosis.inferred.id == "finite-floor"


def underflows(copies, at):
    first_channel = at.problem.q[0, 0, 0] * at.problem.k[:, 0, 0] * at.problem.scale
    return copies * (first_channel.max() > -100)


def test_the_pattern_of_a_race_is_that_of_the_launch_shown():
    launches = []
    for fault in ("counts-without-offset", "first-kv-head"):
        trial = run_trial(ModelRunner(FAULTS[fault]), RECIPE)
        launches.append(replace(trial, verdict=replace(trial.verdict, status=Status.FLAKY)))
    pattern = diagnose(ModelRunner(None), launches).pattern
    assert pattern.startswith("in that launch, out: only KV head 1")
