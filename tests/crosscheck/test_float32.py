"""The float32 and TF32 tolerances, on right kernels that use a GPU's tensor cores."""

import os

import pytest

from sparsecheck.properties.diagnosis import diagnose
from sparsecheck.properties.generate.sizes import EFFORT
from sparsecheck.properties.generate.specialisations import plan_specialisations
from sparsecheck.properties.search.trial import run_trial
from sparsecheck.recipes.kernel import KernelRef
from sparsecheck.recipes.recipe import Recipe
from support import KERNELS
from support.tally import is_installed

pytestmark = pytest.mark.usefixtures("gpu")

PYTORCH = os.path.relpath(KERNELS / "single_precision.py")  # the name that reports show
CUBLAS = f"{PYTORCH}:cublas_tf32"
# Wider float32 tiles do not fit in shared memory.
FLA_IN_FLOAT32 = {"dtype": "fp32", "head_dim": "16..128:8", "value_dim": "same"}
RIGHT_KERNELS = {
    "fla": KernelRef("fla", domain=FLA_IN_FLOAT32, conventions={"float32_matmul": "tf32"}),
    "cublas": KernelRef(CUBLAS),
    "efficient": KernelRef(f"{PYTORCH}:efficient"),
}


@pytest.mark.parametrize("position", range(3))
@pytest.mark.parametrize("kernel", RIGHT_KERNELS)
def test_no_false_alarm(kernel, position, sandbox, crosscheck):
    if kernel == "fla" and not is_installed("fla"):
        pytest.skip("fla-core is not installed")
    runner = sandbox.runner(RIGHT_KERNELS[kernel])
    specialisation = plan_specialisations(runner.capabilities.forward, EFFORT["cuda"], seed=0)[
        position
    ]
    crosscheck([runner], specialisation, crosscheck.scaled(150, "cuda"), position)


def test_undeclared_tf32_fails_and_is_named(sandbox):
    runner = sandbox.runner(KernelRef(CUBLAS, conventions={"float32_matmul": "ieee"}))
    sizes = {"head_dim": 64, "value_dim": 64, "group": 16, "q_lens": (128,), "k_lens": (128,)}
    trial = run_trial(runner, Recipe(dtype="float32", **sizes))
    assert trial.symptom == "wrong out"
    assert diagnose(runner, [trial]).causes[0].id == "tf32"
