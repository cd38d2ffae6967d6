"""Races and integer limits, which only a GPU shows."""

import shutil

import pytest

from sparsecheck.files.case_file import SavedCase, format_case
from sparsecheck.properties.generate.large import large_recipes, real_size_within
from sparsecheck.properties.generate.races import STRESS_LAUNCHES, stress_recipe
from sparsecheck.properties.generate.sizes import EFFORT
from sparsecheck.properties.generate.specialisations import plan_specialisations
from sparsecheck.properties.generate.strategies import draw_recipes
from sparsecheck.properties.search.trial import run_trial
from sparsecheck.recipes.catalogue import TUNED_OPS
from sparsecheck.recipes.kernel import KernelRef
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.run.workers.isolation import Sandbox
from sparsecheck.spec.verdict import Status
from support import KERNELS, python
from support.frozen import FAMILY
from support.tally import is_installed

pytestmark = pytest.mark.usefixtures("gpu")


def ours(sandbox, kernel, op=None):
    if not is_installed(kernel):
        pytest.skip(f"{kernel} is not installed")
    return sandbox.runner(KernelRef(kernel, op=op))


@pytest.mark.parametrize("kernel", ["triton", "tilelang"])
def test_our_kernels_repeat_bit_for_bit_on_a_full_gpu(kernel, sandbox):
    runner = ours(sandbox, kernel)
    for specialisation in plan_specialisations(runner.capabilities.forward, EFFORT["cuda"], seed=0)[
        :2
    ]:
        plainest = draw_recipes(runner.capabilities, specialisation, EFFORT["cuda"], 1, 0)[0]
        recipe = stress_recipe(runner.capabilities, specialisation, plainest)
        verdict = run_trial(runner, recipe, STRESS_LAUNCHES).verdict
        assert verdict.status is Status.PASS, verdict.detail


@pytest.mark.parametrize("op", [*FAMILY, "attention", "merge", "dsa"])
@pytest.mark.parametrize("kernel", ["triton", "tilelang"])
def test_the_other_operators_repeat_on_a_full_gpu(kernel, op, sandbox):
    runner = ours(sandbox, kernel, op)
    specialisation = plan_specialisations(runner.capabilities.forward, EFFORT["cuda"], seed=0)[0]
    plainest = draw_recipes(runner.capabilities, specialisation, EFFORT["cuda"], 1, 0)[0]
    recipe = stress_recipe(runner.capabilities, specialisation, plainest)
    assert recipe != plainest
    verdict = run_trial(runner, recipe, STRESS_LAUNCHES).verdict
    assert verdict.status is Status.PASS, verdict.detail


@pytest.mark.parametrize("op", ["nsa", "mask2d", "dense", "sparse-mla"])
def test_a_case_of_real_size_is_judged_whole(op, sandbox, crosscheck):
    runner = ours(sandbox, "triton", op)
    trial = run_trial(runner, real_size_within(runner.capabilities))
    crosscheck.require_right(runner, trial)
    assert (trial.verdict.is_large, trial.verdict.sampled) == (True, None)


def large_verdicts(ref):
    with Sandbox() as own:  # it holds tens of gigabytes until it ends
        runner = own.runner(ref)
        verdicts = [
            run_trial(runner, recipe).verdict for recipe in large_recipes(runner.capabilities)
        ]
    for verdict in verdicts:
        if verdict.status is Status.NOT_RUN:
            pytest.skip(verdict.detail)
    return verdicts


@pytest.mark.whole_gpu
@pytest.mark.skipif(not is_installed("tilelang"), reason="tilelang is not installed")
def test_large_cases_pass_our_kernels_and_fail_32_bit_offsets():
    """One test, because two at once would not fit on a GPU."""
    for kernel in ("triton", "tilelang"):
        for verdict in large_verdicts(KernelRef(kernel)):
            assert verdict.status is Status.PASS, f"{kernel}: {verdict.detail}"
    many_heads, many_elements = large_verdicts(KernelRef(f"{KERNELS / 'narrow_offsets.py'}:kernel"))
    print(many_elements.status, many_elements.detail)
    assert many_heads.status is Status.PASS
    assert many_elements.status in (Status.WRONG, Status.CRASH)


@pytest.mark.whole_gpu
@pytest.mark.parametrize("op", TUNED_OPS[1:])
@pytest.mark.parametrize("kernel", ["triton", "tilelang"])
def test_large_cases_pass_our_other_tuned_kernels(kernel, op):
    if not is_installed(kernel):
        pytest.skip(f"{kernel} is not installed")
    for verdict in large_verdicts(KernelRef(kernel, op=op)):
        assert verdict.status is Status.PASS, verdict.detail


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.skipif(not is_installed("triton"), reason="triton is not installed")
@pytest.mark.parametrize(
    ("kernel", "status", "words"),
    [("reads_past_q", 1, "Invalid __global__ read"), ("right", 0, "no invalid access")],
)
def test_the_sanitizer_finds_a_read_that_changes_no_result(tmp_path, kernel, status, words):
    ref = KernelRef(f"{KERNELS / 'interpreted.py'}:{kernel}", like="nsa")
    (tmp_path / "case.json").write_text(format_case(SavedCase(ref, Recipe())))
    run = python("-m", "sparsecheck", "replay", tmp_path / "case.json", "--sanitize")
    assert run.returncode == status, run.stdout + run.stderr
    assert words in run.stdout


@pytest.mark.parametrize("language", ["triton", "tilelang"])
def test_pooling_never_holds_the_attention_matrix(language):
    if not is_installed(language):
        pytest.skip(f"{language} is not installed")
    tokens = 32768
    program = f"""
import torch
from sparsecheck.impls.{language} import {language}_pooling as pooling
q = torch.randn({tokens}, 1, 64, device="cuda").half()
pooling(q, q, torch.tensor([0, len(q)], device="cuda").int(), len(q), 0.125, 128)
print("", torch.cuda.max_memory_allocated())
"""
    run = python("-c", program)
    assert run.returncode == 0, run.stderr
    print(run.stdout)
    assert int(run.stdout.split()[-1]) < 2 * tokens**2 / 16
