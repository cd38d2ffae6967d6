"""The oracle and the pass rule say the same in numpy and in torch, on a GPU if there is one."""

from dataclasses import asdict, replace

import numpy as np
import pytest
import torch

from sparsecheck import Case, assert_correct
from sparsecheck.oracle import devices, evaluate
from sparsecheck.oracle.devices import HOST, Device, device_for
from sparsecheck.oracle.evaluate import evaluate_in_pieces, sampled_if_large
from sparsecheck.properties.judge.pass_rule import compare
from sparsecheck.properties.judge.style_fit import styles_of
from sparsecheck.recipes.build import build_case
from sparsecheck.recipes.encoding import Encoding
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.run import assertion
from sparsecheck.spec.attention import Attention
from sparsecheck.spec.operators import OPERATORS
from sparsecheck.spec.styles import ANY, Rounding
from sparsecheck.spec.verdict import Result
from support.pinned import lines, recipe_of

IN_FLOAT64 = Device()
IN_TORCH = Device("cuda" if torch.cuda.is_available() else "cpu", memory=2**24)
# Under logits in the hundreds float64 itself cancels, so two orders of summing lie further apart.
CANCELLING = "sharp", "falling", "very-negative", "bottomless"
RECIPE = Recipe(
    group=4,
    kv_heads=2,
    q_lens=(150, 70),
    k_lens=(150, 70),
    picks=2,
    empty_rows=True,
    grad_values="normal",
    encoding=Encoding(layout="packed", width=2),
)


def rounded(case):
    values = evaluate(case).values
    return {n: x if n == "lse" else case.problem.precision.round(x) for n, x in values.items()}


def in_torch(tensors):
    return {name: torch.tensor(x, device=IN_TORCH.name) for name, x in tensors.items()}


@pytest.mark.parametrize("op", [op for op, each in OPERATORS.items() if each.problem is Attention])
def test_both_back_ends_agree_on_values_and_tolerances(op):
    for number, line in enumerate(line for line in lines() if line["op"] == op):
        case = build_case(recipe := recipe_of(line))
        styles = [*styles_of(case), ANY]
        case = replace(case, rounding=Rounding(styles[number % len(styles)]))
        if "score_mod" in dict(recipe.options):
            assert device_for(case.problem, "cuda") is HOST
            continue
        ours, theirs = evaluate(case, device=IN_FLOAT64), evaluate(case, device=IN_TORCH)
        limit = 1e-8 if recipe.values in CANCELLING else 1e-12
        for name, values in ours.values.items():
            sigmas, where = ours.sigmas[name], f"{name} of {recipe}"
            size = (abs(values) + sigmas).max(initial=0, where=np.isfinite(values))
            np.testing.assert_allclose(theirs.values[name], values, 0, limit * size, err_msg=where)
            np.testing.assert_allclose(theirs.sigmas[name], sigmas, limit, err_msg=where)
        assert theirs.traits == pytest.approx(ours.traits)


@pytest.mark.parametrize("max_pairs", [None, 20_000])
@pytest.mark.parametrize("factor", [1.0, 1.003, 1.1, np.nan])
def test_pieces_on_a_device_are_judged_as_the_whole_is(factor, max_pairs):
    """The factors pass, fail the gate, fail many elements, and fail all alike."""
    case = sampled_if_large(build_case(RECIPE), max_pairs)
    tensors = rounded(case)
    tensors["dq"] = np.where(tensors["dq"] == 0, 0, factor * tensors["dq"])
    whole = compare(case, Result(tensors), evaluate(case, device=IN_FLOAT64))
    assert whole["dq"].is_wrong == (factor != 1)
    for result in (Result(tensors), Result(in_torch(tensors))):
        pieces = compare(case, result, evaluate_in_pieces(case, device=IN_TORCH))
        for name, comparison in whole.items():
            ours, theirs = asdict(comparison), asdict(pieces[name])
            close, also_close = ours.pop("closeness"), theirs.pop("closeness")
            if name != "lse":  # whose errors are float64's own
                assert also_close.pop("sketch") == pytest.approx(close.pop("sketch"), rel=1e-3)
                assert also_close == pytest.approx(close)
                assert theirs == pytest.approx(ours, nan_ok=True)
            assert theirs["failed"] == ours["failed"]


@pytest.mark.parametrize("device", [HOST, IN_TORCH, replace(IN_TORCH, memory=1)])
def test_every_row_comes_in_exactly_one_piece(device):
    case = build_case(RECIPE)
    pieces = list(evaluate_in_pieces(case, device=device))
    for name in case.results:
        rows = np.concatenate([rows for rows, truth in pieces if name in truth.values])
        assert sorted(rows) == list(range(np.prod(case.problem.shape_of(name)[:2])))
    with pytest.raises(AssertionError, match="were not judged"):
        compare(case, Result(rounded(case)), pieces[1:])


@pytest.mark.parametrize("name", ["out", "lse", "dq", "dk", "dv"])
def test_one_wrong_row_is_caught_wherever_it_lies(name, monkeypatch):
    monkeypatch.setattr(assertion, "device_for", lambda *_: IN_TORCH)
    case = build_case(replace(RECIPE, empty_rows=False))
    tensors = in_torch(rounded(case))
    assert_correct(case, **tensors)
    heads = tensors[name].shape[1]
    for sequence, token, head in (0, 0, 0), (0, 149, 1), (1, 37, 0), (1, 69, heads - 1):
        wrong = tensors[name].clone()
        wrong[150 * sequence + token, head] += 0.25
        with pytest.raises(
            AssertionError, match=f"sequence {sequence}, token {token}, head {head}"
        ):
            assert_correct(case, **tensors | {name: wrong})


def test_a_gpu_is_used_where_it_pays_and_has_room(monkeypatch):
    small, large = (
        build_case(replace(RECIPE, q_lens=n, k_lens=n)).problem for n in [(99,), (999,)]
    )
    monkeypatch.setattr(devices, "_free_bytes", lambda name: 8 * 2**30)
    assert device_for(small, "cuda") is device_for(large, "cpu") is HOST
    assert device_for(large, "cuda:1").name == "cuda:1"
    assert 3 * 2**30 < device_for(large, "cuda").memory < 4 * 2**30
    monkeypatch.setattr(devices, "_free_bytes", lambda name: 2**29)
    assert device_for(large, "cuda") is HOST


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_pytorchs_attention_is_judged_whole_under_the_cap(monkeypatch, recwarn):
    """It has eight times the pairs that numpy would judge whole."""
    monkeypatch.setattr(devices, "MEMORY_CAP", 2**30)
    q, k, v, grad_out = torch.randn(4, 1, 16_384, 8, 64, dtype=torch.bfloat16, device="cuda")
    leaves = [x.requires_grad_().transpose(1, 2) for x in (q, k, v)]
    out = torch.nn.functional.scaled_dot_product_attention(*leaves, is_causal=True).transpose(1, 2)
    dq, dk, dv = torch.autograd.grad(out, (q, k, v), grad_out)
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    assert_correct(Case.of("dense", q=q, k=k, v=v, grad_out=grad_out), out=out, dq=dq, dk=dk, dv=dv)
    assert 2**27 < torch.cuda.max_memory_allocated() - held < 2**30
    assert not [each for each in recwarn if "sample" in str(each.message)]
