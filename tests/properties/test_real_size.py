"""The one case of real size in a GPU's plan, and what a run makes of a kernel that declines it."""

import pickle
from dataclasses import replace

import pytest

from sparsecheck import Domain
from sparsecheck.oracle import evaluate
from sparsecheck.oracle.devices import HOST, Device
from sparsecheck.properties.generate.large import real_size_within
from sparsecheck.properties.planning import examination, schedule
from sparsecheck.properties.planning.examination import Examination
from sparsecheck.properties.planning.schedule import REAL_SIZE, whole_plan
from sparsecheck.properties.search import posing
from sparsecheck.properties.search.trial import run_trial
from sparsecheck.recipes.kernel import ONCE, Capabilities, Launch
from sparsecheck.spec import sample
from sparsecheck.spec.verdict import Backend, Result, Status

NARROW = {"head_dim": 16, "value_dim": "same", "group": 1, "kv_heads": 1, "block_size": 128}
NARROW |= {"width": 2, "sequences": 1, "values": "normal"}


class OnAGpu:
    """Exact, but for its `outcome` or for one wrong row."""

    device = "cuda"

    def __init__(self, outcome=None, wrong_token=None, **domain):
        self.capabilities = Capabilities(Domain(**NARROW, **domain), None)
        self._outcome, self._wrong_token = outcome, wrong_token

    def launch(self, case, specialisation=None, repeats=ONCE):
        if self._outcome:
            return Launch(self._outcome, Backend("gpu"), "its own words")
        out = evaluate(replace(case, sample=None)).values["out"]
        if self._wrong_token is not None:
            out[self._wrong_token] += 0.1
        return Launch(Result({"out": out}), Backend("gpu"))


@pytest.fixture
def examined(monkeypatch):
    """On that case alone."""
    monkeypatch.setattr(examination, "whole_plan", lambda c, _: schedule.gpu_cases(c)[1:])

    def examine(runner):
        running = Examination(runner)
        return [trial.verdict.status for trial in running.planned()], running.coverage()

    return examine


@pytest.mark.parametrize(
    ("keys", "tokens"),
    [
        ({}, 65_536),
        ({"op": "dense"}, 16_384),
        ({"length": "1..9000"}, 9000),
        ({"length": "1..4224"}, None),
        ({"op": "attention", "mask_mod": "sparsecheck.impls.presets.mods:dilated"}, None),
        ({"op": "pooling"}, None),
    ],
)
def test_it_is_as_long_as_the_domain_allows(keys, tokens):
    domain = pickle.loads(pickle.dumps(Domain(**keys)))  # as a worker sends it
    recipe = real_size_within(capabilities := Capabilities(domain, domain))
    assert (recipe and recipe.k_lens[0]) == tokens
    assert recipe is None or (recipe.grad_values and not capabilities.violations(recipe))


def test_only_a_gpu_owes_it():
    capabilities = OnAGpu().capabilities
    for device, count in ("cpu", 0), ("cuda", 1):
        assert sum(REAL_SIZE in each.owed for each in whole_plan(capabilities, device)) == count


@pytest.mark.parametrize("status", [Status.REFUSED, Status.NOT_RUN])
def test_a_kernel_may_decline_a_length_that_it_never_stated(status, examined):
    statuses, coverage = examined(OnAGpu(status))
    assert (statuses, coverage.gaps) == ([], ())
    said = f"65,536 tokens were not judged: {status}: its own words"
    assert ("real size", said) in coverage.lines(Status.PASS)


@pytest.mark.parametrize(
    ("status", "stated", "taken_as"),
    [
        (Status.NOT_RUN, {"length": "1..9000"}, Status.NOT_RUN),
        (Status.HANG, {"length": "1..9000"}, Status.HANG),
        (Status.HANG, {}, Status.NOT_RUN),
        (Status.CRASH, {}, Status.CRASH),
    ],
)
def test_anything_else_is_a_finding_or_a_gap(status, stated, taken_as, examined):
    statuses, coverage = examined(OnAGpu(status, **stated))
    assert statuses == [taken_as]
    assert bool(coverage.gaps) == (taken_as is Status.NOT_RUN)


class Crowded(Device):
    def put(self, array):
        raise MemoryError


@pytest.mark.parametrize("device", [Device("cpu", 2**27), HOST, Crowded("cpu", 2**27)])
def test_it_is_judged_whole_where_the_device_has_room(device, monkeypatch):
    monkeypatch.setattr(sample, "MAX_PAIRS", 20_000)
    monkeypatch.setattr(posing, "device_for", lambda *_: device)
    runner = OnAGpu(wrong_token=2345, length="1..4300")
    trial = run_trial(runner, real_size_within(runner.capabilities))
    assert (trial.verdict.is_large, trial.result) == (True, None)
    if device is HOST or isinstance(device, Crowded):
        assert trial.verdict.sampled.rows < 4300
    else:
        assert (trial.verdict.sampled, trial.verdict.comparisons["out"].token) == (None, 2345)
        assert trial.verdict.status is Status.WRONG
