"""Every finding has a script that fails with the fault, and passes without it."""

import re
from dataclasses import replace

import pytest

from sparsecheck import Conventions
from sparsecheck.files.case_file import SavedCase, format_case
from sparsecheck.properties.search.trial import run_trial
from sparsecheck.recipes.kernel import KernelRef
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.run.reproducer import replaying_script, standalone_script
from support import KERNELS, python
from support.frozen import FAMILY

SMALL = Recipe(group=2, q_lens=(40, 40), k_lens=(40, 40), grad_values="normal")


def nearly_right(name):
    return KernelRef(f"{KERNELS / 'nearly_right.py'}:{name}", "nsa")


def ran(folder, script):
    (folder / "script.py").write_text(script)
    outcome = python(folder / "script.py")
    assert "Traceback" not in outcome.stderr, outcome.stderr
    return outcome.returncode


@pytest.mark.parametrize(
    ("kernel", "strided"),
    [("trusts_the_batch_stride", "interleaved"), ("backward_ignores_strides", "grad")],
)
def test_it_keeps_the_strides(sandbox, tmp_path, kernel, strided):
    runner = sandbox.runner(nearly_right(kernel))
    assert run_trial(runner, SMALL).verdict.status == "pass"
    script = standalone_script(runner, run_trial(runner, SMALL.stored(strided=strided)))
    assert len(script) < 150_000  # the truth and its tolerances take 82,000
    assert ran(tmp_path, script) == 1
    assert ran(tmp_path, script.replace(f"'{kernel}'", "'right'")) == 0


@pytest.mark.parametrize(("kernel", "recipe"), [("torch", FAMILY["sparse-mla"]), ("flex", SMALL)])
def test_a_built_in_kernel_has_one(sandbox, tmp_path, kernel, recipe):
    runner = sandbox.runner(KernelRef(kernel, op=recipe.op))
    recipe = replace(recipe, grad_values=None, conventions=Conventions(lse_base=2))
    script = standalone_script(runner, run_trial(runner, recipe))
    assert ran(tmp_path, script) == 1
    assert (
        ran(tmp_path, re.sub(r"(?<=got.get\(name\) is not None)", ' and name != "lse"', script))
        == 0
    )


def test_a_large_case_is_built_again(sandbox, tmp_path):
    ref = nearly_right("wraps_at_512")
    recipe = Recipe(head_dim=256, group=2, q_lens=(600,), k_lens=(600,), pattern="local")
    trial = run_trial(runner := sandbox.runner(ref), recipe)
    assert (trial.verdict.status, standalone_script(runner, trial)) == ("wrong", None)
    script = replaying_script(format_case(SavedCase(ref, recipe)))
    assert len(script) < 5000
    assert ran(tmp_path, script.replace("wraps_at_512", "right")) == 0
    assert ran(tmp_path, script) == 1
