"""fla-core, which we did not write, passes inside its domain."""

import pytest

from sparsecheck.properties.diagnosis import investigate
from sparsecheck.properties.faults import FAULTS
from sparsecheck.properties.generate.sizes import EFFORT
from sparsecheck.properties.generate.specialisations import plan_specialisations
from sparsecheck.properties.search.timed import Search
from sparsecheck.recipes.kernel import KernelRef
from support.tally import is_installed

SPECIALISATIONS = 10  # fla autotunes each for about a minute
CASES = {"cuda": 200, "cpu": 1}
# The interpreter takes its kernels one token at a time.
INTERPRETED = {"length": "1..20", "block_size": "16", "kv_heads": "1", "sequences": "1"}


@pytest.mark.skipif(not is_installed("fla"), reason="fla-core is not installed")
@pytest.mark.parametrize("position", range(SPECIALISATIONS))
def test_fla_passes_inside_its_domain(position, sandbox, crosscheck):
    runner = sandbox.runner(KernelRef("fla", domain=INTERPRETED if sandbox.device == "cpu" else {}))
    plan = plan_specialisations(runner.capabilities.forward, EFFORT[sandbox.device], seed=0)
    cases = crosscheck.scaled(CASES[sandbox.device], sandbox.device)
    crosscheck([runner], plan[position], cases, position)


@pytest.mark.skipif(not is_installed("fla"), reason="fla-core is not installed")
@pytest.mark.parametrize("position", range(2))
def test_each_stage_of_fla_s_gated_nsa_passes(position, sandbox, crosscheck):
    small = INTERPRETED if sandbox.device == "cpu" else {}
    runner = sandbox.runner(KernelRef("fla", op="nsa-full", domain=small))
    plan = plan_specialisations(runner.capabilities.forward, EFFORT[sandbox.device], seed=0)
    cases = crosscheck.scaled({"cuda": 60, "cpu": 1}[sandbox.device], sandbox.device)
    crosscheck([runner], plan[position], cases, position)


@pytest.mark.skipif(not is_installed("fla"), reason="fla-core is not installed")
@pytest.mark.usefixtures("gpu")  # it takes a minute in the interpreter
def test_an_int_count_is_found_to_be_ignored(sandbox):
    runner = sandbox.runner(KernelRef("fla", domain={"counts": "int"}))
    trial = next(
        trial for trial in Search(runner, 60, seed=0) if trial.is_finding(runner.capabilities)
    )
    assert FAULTS["ignores-counts"].cause in investigate(runner, trial, seconds=5)[1].causes
