"""The operators other than nsa: every implementation against the oracle, and each other."""

import math
from dataclasses import replace

import numpy as np
import pytest

from sparsecheck.oracle import evaluate
from sparsecheck.properties.generate.sizes import EFFORT, INTERPRETED_EFFORT
from sparsecheck.properties.generate.specialisations import plan_specialisations
from sparsecheck.properties.generate.strategies import draw_recipes
from sparsecheck.properties.judge.pass_rule import disagreement
from sparsecheck.properties.planning.examination import Examination
from sparsecheck.properties.search.trial import run_trial
from sparsecheck.recipes.build import build_case
from sparsecheck.recipes.catalogue import BUILT_IN, DEFAULT_KERNELS, OUR_DOMAINS
from sparsecheck.recipes.kernel import KernelRef
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.case import Case
from sparsecheck.spec.layout import Layout
from sparsecheck.spec.masks import Blocks
from sparsecheck.spec.verdict import Result, Status
from support import OTHER_OPS
from support.frozen import FAMILY
from support.tally import is_installed, name_of

# For each operator and kernel: cases, and the specialisations that they are spread over.
DEPTHS = {
    op: {"cuda": (320, 4), "cpu": (10, 1)} if op in FAMILY else {"cuda": (504, 6), "cpu": (16, 2)}
    for op in OTHER_OPS
}
DEPTHS["merge"] = DEPTHS["dsa"] = DEPTHS["dense"]
PLANS = {
    op: plan_specialisations(OUR_DOMAINS[op], EFFORT["cuda"], seed=0)[: DEPTHS[op]["cuda"][1]]
    for op in OTHER_OPS
}
LANGUAGES = [
    pytest.param(name, marks=pytest.mark.skipif(not is_installed(name), reason=f"needs {name}"))
    for name in ("triton", "tilelang")
]
VISITS = [
    pytest.param(suffix, op, position, id=f"{op}{suffix}-{name_of(specialisation)}")
    for suffix, op in (
        ("-simulate", "mask1d"),
        *(("", op) for op in OTHER_OPS if op != "attention"),
    )
    for position, specialisation in enumerate(PLANS[op])
]


def result_of(runner, case):
    launch = runner.launch(case, specialisation=case.op)
    assert isinstance(launch.outcome, Result), launch.detail
    return launch.outcome


@pytest.mark.parametrize(("suffix", "op", "position"), VISITS)
def test_every_implementation_matches_the_oracle(suffix, op, position, sandbox, crosscheck):
    cases, specialisations = DEPTHS[op][sandbox.device]
    names, count = DEFAULT_KERNELS, math.ceil(cases / min(specialisations, len(PLANS[op])))
    if position >= specialisations:
        names, count = ("torch", "triton"), 1  # the interpreter compiles nothing
    kernels = [name + suffix for name in names if is_installed(name) and name + suffix in BUILT_IN]
    if not kernels:
        pytest.skip("needs triton or tilelang")
    runners = [sandbox.runner(KernelRef(kernel, op=op)) for kernel in kernels]
    crosscheck(runners, PLANS[op][position], crosscheck.scaled(count, sandbox.device), position)


@pytest.mark.parametrize("op", BUILT_IN["flex"].sources)
def test_flex_attention_raises_no_false_alarm(op, sandbox, crosscheck):
    runner = sandbox.runner(KernelRef("flex", op=op))
    specialisation = plan_specialisations(runner.capabilities.forward, EFFORT["cuda"], seed=0)[0]
    cases = {"cuda": 60, "cpu": 6}[sandbox.device]
    crosscheck([runner], specialisation | {"group": 2}, crosscheck.scaled(cases, sandbox.device))


@pytest.mark.parametrize("language", LANGUAGES)
def test_the_sparse_and_the_simulating_kernel_agree(language, sandbox):
    sparse = sandbox.runner(KernelRef(language, op="mask1d"))
    simulating = sandbox.runner(KernelRef(f"{language}-simulate"))
    for recipe in draw_recipes(
        simulating.capabilities, PLANS["mask1d"][0], INTERPRETED_EFFORT, 5, 1
    ):
        case = build_case(recipe)
        one, other = result_of(sparse, case), result_of(simulating, case)
        assert other.tensors.keys() == {"out", "lse", "dq", "dk", "dv"}
        assert disagreement(case, evaluate(case), one, other.tensors) == ""


def opening_recipe(op, **fields):
    """In a specialisation that is compiled anyway."""
    sizes = {key: value for key, value in PLANS[op][0].items() if value != "same"}
    return Recipe(op=op, **{"value_dim": sizes["head_dim"], **sizes, **fields})


@pytest.mark.parametrize("language", LANGUAGES)
def test_a_decoded_token_is_the_last_row_of_the_prefill(language, sandbox):
    recipe = opening_recipe("mask1d", group=4, q_lens=(150,), k_lens=(150,))
    prefill = build_case(replace(recipe.stored(width=3), picks=3))
    rows = result_of(sandbox.runner(KernelRef(language, op="mask1d")), prefill).tensors

    cached = replace(recipe, op="decode", q_lens=(1,))
    cache = cached.stored(cache="paged", page_size=16, page_order="shuffled", splits=2).cache
    selection = Blocks(prefill.selection.indices[-1:], recipe.block_size)
    last = replace(prefill.problem.masked_by(selection), q=prefill.problem.q[-1:], q_lens=(1,))
    step = Case("decode", last, Layout(cache=cache))
    decoded = result_of(sandbox.runner(KernelRef(language, op="decode")), step)
    truth = evaluate(step)
    assert disagreement(step, truth, decoded, {n: rows[n][-1:] for n in ("out", "lse")}) == ""
    assert disagreement(step, truth, decoded, {"out": rows["out"][-2:-1]}) != ""


@pytest.mark.parametrize("cache", ["right", "left", "paged"])
@pytest.mark.parametrize("language", LANGUAGES)
def test_an_lse_of_0_survives_empty_splits_and_a_dead_cache_of_nan(language, cache, sandbox):
    recipe = opening_recipe("decode", q_lens=(1, 1, 1), k_lens=(1, 0, 70), values="zero-q")
    recipe = recipe.stored(layout="packed", cache=cache, splits=7, slack=True, dead_memory="nan")
    runner = sandbox.runner(KernelRef(language, op="decode"))
    lse = result_of(runner, build_case(recipe)).tensors["lse"]
    assert lse[:2, 0].tolist() == [0, -np.inf]
    assert run_trial(runner, recipe).verdict.status is Status.PASS


@pytest.mark.parametrize("op", OUR_DOMAINS)
def test_a_right_kernel_can_be_judged_on_all_of_its_plan(op, sandbox, crosscheck):
    """Without a GPU the longest cases are left to `make check`."""
    short = {"length": "1..600"} if sandbox.device == "cpu" else {}
    runner = sandbox.runner(KernelRef("torch", op=op, domain=short))
    examination = Examination(runner)
    for trial in examination.planned():
        crosscheck.require_right(runner, trial)
    assert examination.coverage().gaps == ()
