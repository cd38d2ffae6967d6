import re
from dataclasses import replace

import numpy as np
import pytest

from sparsecheck import Conventions
from sparsecheck.oracle import evaluate
from sparsecheck.properties.fault_model import run_model
from sparsecheck.properties.faults import FAULTS
from sparsecheck.properties.generate.sizes import INTERPRETED_EFFORT
from sparsecheck.properties.judge.pass_rule import compare
from sparsecheck.properties.judge.style_choice import judge_by_its_own_style
from sparsecheck.recipes.build import build_case
from sparsecheck.recipes.encoding import Encoding
from sparsecheck.recipes.kernel import Launch
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.recipes.value_families import GRADIENT_FAMILIES, OF_ATTENTION
from sparsecheck.spec.styles import Rounding
from sparsecheck.spec.tensors import MAPS
from sparsecheck.spec.verdict import Backend, Result
from support import OUR_CAPABILITIES, generated
from support.frozen import BASE
from support.models import EAGER, LOGITS, MODELS, simulate, visible

LONG = Recipe(
    head_dim=32,
    value_dim=32,
    group=3,
    block_size=32,
    q_lens=(200,),
    k_lens=(200,),
    picks=5,
    grad_values="normal",
    encoding=Encoding(width=5),
)
TF32 = Conventions(float32_matmul="tf32")
BEYOND_FLOAT16 = "bottomless", "spikes"  # in q · k


def judged(case, result):
    return judge_by_its_own_style(case, Launch(result, Backend("cpu")), threads=1)


def failing(case, result):
    return [name for name, comparison in compare(case, result).items() if comparison.is_wrong]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "tf32"])
@pytest.mark.parametrize("values", OF_ATTENTION)
def test_right_kernels_pass_however_they_round(values, dtype):
    for grad_values, causal in zip(GRADIENT_FAMILIES, (True, False, True), strict=True):
        recipe = replace(LONG, values=values, grad_values=grad_values, causal=causal)
        changes = {"dtype": "float32", "conventions": TF32} if dtype == "tf32" else {"dtype": dtype}
        case = build_case(replace(recipe, **changes))
        for name, model in MODELS.items():
            if dtype == "tf32" and model.logits != "float32":
                continue  # tensor cores round only their operands
            result = simulate(case, model)
            if model is EAGER and dtype == "float16" and values in BEYOND_FLOAT16:
                assert "out" in failing(case, result)  # its q · k overflows
            else:
                assert judged(case, result).detail == "", f"{name}, dO {grad_values}"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_one_key_dropped_from_one_token_is_caught_and_located(dtype):
    def drops_a_key(case, span, kv_head):
        mask = visible(case, span, kv_head)
        mask[150, np.flatnonzero(mask[150])[-1]] = False
        return mask

    case = build_case(replace(LONG, dtype=dtype))
    out = compare(case, simulate(case, mask_of=drops_a_key))["out"]
    assert out.failed
    assert out.token == 150


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 50.0])
@pytest.mark.parametrize("name", ["out", "lse", "dq", "dk", "dv"])
def test_one_bad_element_fails_its_tensor_and_no_other(name, bad):
    case = build_case(BASE)
    result = simulate(case)
    result.tensors[name][-1, -1] = bad
    assert failing(case, result) == [name]
    worst = compare(case, result)[name]
    assert (worst.sequence, worst.token) == (2, 2 if name in ("dk", "dv") else 4)


def test_an_unselected_key_s_gradient_must_be_exactly_zero():
    case = build_case(replace(BASE, pattern="earliest"))
    result = simulate(case)
    result.tensors["dk"][80, 0, 0] = 1e-30
    assert failing(case, result) == ["dk"]


@pytest.mark.parametrize(
    ("conventions", "name", "change"),
    [
        (Conventions(lse_base=2), "lse", lambda lse, empty: lse / np.log(2)),
        (Conventions(empty_lse=0), "lse", lambda lse, empty: np.where(empty, 0, lse)),
        (Conventions(empty_lse="any"), "lse", lambda lse, empty: np.where(empty, np.nan, lse)),
        (
            Conventions(empty_out="nan"),
            "out",
            lambda o, empty: np.where(empty[..., None], np.nan, o),
        ),
    ],
)
def test_a_rival_convention_passes_only_when_declared(conventions, name, change):
    case = build_case(replace(BASE, empty_rows=True))
    tensors = simulate(case).tensors
    result = Result({name: change(tensors[name], tensors["lse"] == -np.inf)})
    assert failing(case, result) == [name]
    assert failing(replace(case, conventions=conventions), result) == []


def test_an_lse_stored_in_half_precision_is_allowed_that_rounding():
    case = build_case(replace(LONG, values="zero-q"))
    tensors = {"lse": case.problem.precision.round(simulate(case).tensors["lse"])}
    assert failing(case, Result(tensors)) == ["lse"]
    assert failing(case, Result(tensors, lse_dtype="float16")) == []


@pytest.mark.parametrize("factor", [1.005, 0.995])
def test_a_scale_half_a_percent_off_is_caught_although_every_element_is_within_tolerance(factor):
    case = build_case(replace(LONG, dtype="bfloat16", group=8, causal=False))
    tensors = simulate(case.having(scale=case.attention.scale * factor)).tensors
    out = compare(case, Result({"out": tensors["out"]}))["out"]
    assert not out.failed
    assert re.search(r"the softmax scale is off by [+-]0\.[45]\d%", out.systematic)


def test_noise_within_tolerance_everywhere_is_caught_by_its_rms():
    case = build_case(LONG)
    truth = evaluate(case)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], size=case.problem.shape_of("dv"))
    dv = compare(case, Result({"dv": truth.values["dv"] + 2 * signs * truth.sigmas["dv"]}))["dv"]
    assert (dv.failed, "RMS error is 2.00σ" in dv.systematic) == (0, True)


def test_float16_probabilities_rounded_to_bfloat16_are_caught():
    case = build_case(replace(LONG, grad_values=None))
    assert failing(case, Result(run_model(case, FAULTS["weights-in-bfloat16"]))) == ["out"]


def test_tf32_passes_only_when_declared():
    tf32 = build_case(replace(LONG, dtype="float32", conventions=TF32))
    assert failing(replace(tf32, conventions=Conventions()), simulate(tf32)) != []


def pooled_as_kernels_round(case, style):
    """One head at a time, with each intermediate that the style rounds in the dtype."""
    rounded, size = case.problem.precision.round, case.problem.block_size
    logits = LOGITS[style.logits](
        rounded,
        case.attention.q.swapaxes(0, 1),
        case.attention.k[:, 0],
        np.float32([case.attention.scale]),
    )
    logits = np.where(np.tri(len(case.attention.q)), logits, -1e30)
    weights = np.exp(logits - logits.max(axis=2, keepdims=True))
    starts = np.arange(0, len(case.attention.q), size)
    pool1d = rounded(np.maximum.reduceat(weights / weights.sum(2, keepdims=True), starts, axis=2))

    def normalised(rows):
        return rounded(rows / rounded(rounded(rows.sum(axis=2, keepdims=True)) + np.float32(1e-6)))

    maps = pool1d, normalised(np.maximum.reduceat(pool1d, starts, axis=1))
    maps += (normalised(pool1d.max(axis=0, keepdims=True)),)
    return Result({name: m.swapaxes(0, 1) for name, m in zip(MAPS, maps, strict=True)})


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("values", OF_ATTENTION)
def test_right_pooling_kernels_pass_however_they_round(values, dtype):
    case = build_case(replace(LONG, op="pooling", grad_values=None, values=values, dtype=dtype))
    for name, model in MODELS.items():
        if model is not EAGER or dtype != "float16" or values not in BEYOND_FLOAT16:
            styled = replace(case, rounding=Rounding(model.logits))
            assert failing(styled, pooled_as_kernels_round(case, model)) == [], name


def test_the_gate_applies_to_most_generated_cases():
    cases = map(build_case, generated(OUR_CAPABILITIES, each=3, effort=INTERPRETED_EFFORT))
    gates = [compare(case, Result(run_model(case)))["out"].gate for case in cases]
    assert np.mean([gate is not None and gate < 0.02 for gate in gates]) > 0.8
