"""PyTorch's fused attention raises no false alarm, in any value family."""

import pytest

from sparsecheck.oracle import evaluate
from sparsecheck.properties.generate.sizes import EFFORT
from sparsecheck.properties.generate.specialisations import plan_specialisations
from sparsecheck.properties.planning.examination import Examination
from sparsecheck.recipes.build import build_case
from sparsecheck.recipes.kernel import KernelRef

CASES = {"cuda": 200, "cpu": 3}
# cuDNN builds a kernel for each length, so it gets fewer cases.
BATCHES = [*(("cudnn", n) for n in range(8)), *(("flash", n) for n in range(30))]


def is_cudnn_s_nan(trial):
    """Its dq is NaN where a row's LSE is far below 0 and half a tile is padding."""
    wrong = [name for name, found in trial.verdict.comparisons.items() if found.is_wrong]
    if (trial.symptom, wrong) != ("non-finite dq", ["dq"]) or trial.recipe.k_lens[0] % 128 != 64:
        return False
    return evaluate(build_case(trial.recipe)).values["lse"].min() < -5


KNOWN = {"cudnn": is_cudnn_s_nan}


@pytest.mark.parametrize(("kernel", "batch"), BATCHES)
def test_no_false_alarm(kernel, batch, sandbox, crosscheck):
    if kernel == "cudnn" and sandbox.device == "cpu":
        pytest.skip("cuDNN needs a GPU")
    runner = sandbox.runner(KernelRef(kernel))
    plan = plan_specialisations(runner.capabilities.forward, EFFORT["cuda"], seed=batch)
    cases = CASES[sandbox.device] // (4 if kernel == "cudnn" else 1)
    crosscheck(
        [runner],
        plan[batch % len(plan)],
        crosscheck.scaled(cases, sandbox.device),
        batch,
        KNOWN.get(kernel),
    )


@pytest.mark.parametrize("batch", range(2))
@pytest.mark.parametrize("kernel", ["flash", "cudnn", "efficient", "math"])
def test_each_back_end_passes_as_dense_attention(kernel, batch, sandbox, crosscheck):
    if kernel in ("cudnn", "efficient") and sandbox.device == "cpu":
        pytest.skip("that back end needs a GPU")
    runner = sandbox.runner(KernelRef(kernel, op="dense"))
    specialisation = plan_specialisations(runner.capabilities.forward, EFFORT["cuda"], seed=0)[
        batch
    ]
    cases = {"cuda": 25 if kernel == "cudnn" else 100, "cpu": 8}[sandbox.device]
    crosscheck(
        [runner], specialisation, crosscheck.scaled(cases, sandbox.device), batch, KNOWN.get(kernel)
    )


@pytest.mark.parametrize("kernel", ["flash", "cudnn", "efficient"])
def test_each_back_end_covers_its_plan(kernel, sandbox, crosscheck):
    if kernel != "flash" and sandbox.device == "cpu":
        pytest.skip("that back end needs a GPU")
    runner = sandbox.runner(KernelRef(kernel, op="dense"))
    examination = Examination(runner)
    for trial in examination.planned():
        crosscheck.require_right(runner, trial, KNOWN.get(kernel))
    assert examination.coverage().gaps == ()
