"""The search and the shrinker, on runners that stand in for kernels."""

import itertools
from types import SimpleNamespace

from sparsecheck import Domain
from sparsecheck.oracle import evaluate
from sparsecheck.properties.generate.races import STRESS_LAUNCHES
from sparsecheck.properties.search import timed
from sparsecheck.properties.search.shrinking import COMPILE_LIMIT, shrink
from sparsecheck.properties.search.timed import Search
from sparsecheck.recipes.domain import violations
from sparsecheck.recipes.kernel import Capabilities, Launch
from sparsecheck.spec.verdict import Backend, Result, Status

SMALL = {"head_dim": "16,24", "value_dim": "same", "group": "1..3", "block_size": 16, "kv_heads": 2}


class FakeRunner:
    device = "cpu"

    def __init__(self, behave=lambda case: None, compile_seconds=0.0, **choices):
        domain = Domain(**{**SMALL, "static": "head_dim,group", "length": "1..70", **choices})
        self.capabilities, self.specialisations = (
            Capabilities(domain, domain, declared=False),
            set(),
        )
        self._behave, self._compile_seconds = behave, compile_seconds

    def launch(self, case, specialisation=None, repeats=None):
        seconds = 0.0 if specialisation in self.specialisations else self._compile_seconds
        self.specialisations.add(specialisation)
        outcome = self._behave(case) or Result(evaluate(case).values)
        return Launch(outcome, Backend("cpu"), "Error: text", seconds)


def first(count, runner):
    return list(itertools.islice(Search(runner, budget=600, seed=0), count))


def test_a_budget_of_zero_still_judges_one_case():
    trials = list(Search(FakeRunner(), budget=0, seed=0))
    assert [trial.verdict.status for trial in trials] == [Status.PASS]


def test_cases_are_distinct_and_spread_over_specialisations():
    trials = first(96, FakeRunner())
    assert len({trial.recipe for trial in trials}) == 96
    assert len({(trial.recipe.head_dim, trial.recipe.group) for trial in trials}) == 6


def test_the_order_of_cases_does_not_depend_on_the_time_that_compiling_takes():
    quick, slow = (first(40, FakeRunner(compile_seconds=seconds)) for seconds in (0.0, 25.0))
    assert [(t.recipe, t.relation) for t in quick] == [(t.recipe, t.relation) for t in slow]


def test_compiling_adds_only_so_much_to_the_budget(monkeypatch):
    runner = FakeRunner(compile_seconds=10.0)
    clock = SimpleNamespace(monotonic=lambda: 10.0 * len(runner.specialisations))
    monkeypatch.setattr(timed, "time", clock)
    assert len(list(Search(runner, budget=10, seed=0))) > 16
    assert clock.monotonic() == 30


def test_a_refused_specialisation_is_not_drawn_again():
    trials = first(150, FakeRunner(lambda case: case.problem.group > 1 and Status.REFUSED))
    refused = [trial.recipe for trial in trials if trial.verdict.status is Status.REFUSED]
    assert 4 <= len(refused) <= 4 * 3
    assert all(recipe.group > 1 for recipe in refused)


def test_a_refused_backward_leaves_the_forward_checked():
    trials = first(40, FakeRunner(lambda case: case.has_gradients and Status.REFUSED))
    assert sum(trial.verdict.status is Status.PASS for trial in trials) > 25


def test_refusing_ragged_lengths_does_not_rule_out_a_specialisation():
    runner = FakeRunner(lambda case: case.problem.k_lens[0] % 16 > 0 and Status.REFUSED)
    passed = [t.recipe for t in first(120, runner) if t.verdict.status is Status.PASS]
    assert len({(recipe.head_dim, recipe.group) for recipe in passed}) == 6


def test_a_kernel_that_refuses_everything_ends_the_search():
    assert len(first(1000, FakeRunner(lambda case: Status.REFUSED))) <= 6 * 3


def test_shrinking_keeps_only_what_the_failure_needs():
    runner = FakeRunner(
        lambda case: case.problem.k_lens[0] > 16 and case.problem.group > 1 and Status.CRASH
    )
    failure = next(t for t in first(30, runner) if t.verdict.status is Status.CRASH)
    recipe = shrink(runner, failure).recipe
    assert (recipe.k_lens, recipe.group, recipe.head_dim, recipe.encoding.width) == (
        (17,),
        2,
        16,
        1,
    )
    assert (recipe.values, recipe.grad_values) == ("normal", None)
    assert violations(runner.capabilities.forward, recipe) == []


def test_shrinking_is_bounded_in_compiles():
    runner = FakeRunner(lambda case: Status.CRASH, compile_seconds=9.0, static="length,width,group")
    failure = next(iter(Search(runner, budget=0, seed=0)))
    assert shrink(runner, failure).recipe != failure.recipe
    assert len(runner.specialisations) <= 1 + COMPILE_LIMIT


def test_a_gpu_search_fills_the_device_and_launches_many_times():
    runner = FakeRunner(length="1..2048", static="length,head_dim,group")
    runner.device = "cuda"
    stress = first(3, runner)[2]
    assert stress.verdict.launches == STRESS_LAUNCHES
    assert sum(stress.recipe.q_lens) * stress.recipe.kv_heads >= 4096
