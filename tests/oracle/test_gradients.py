from dataclasses import replace

import numpy as np
import pytest

from sparsecheck import Conventions
from sparsecheck.oracle import evaluate, tiling
from sparsecheck.recipes.build import build_case
from support.frozen import BASE

RECIPES = {
    "causal": BASE,
    "not causal, negative scale": replace(BASE, causal=False, scale=-0.4),
    "empty rows": replace(BASE, empty_rows=True, future_blocks=True),
    "duplicates": replace(BASE, duplicates=True, conventions=Conventions(duplicates="twice")),
}


@pytest.mark.parametrize("tensor", ["q", "k", "v"])
@pytest.mark.parametrize("name", RECIPES)
def test_gradients_match_central_differences(name, tensor):
    case = build_case(RECIPES[name])
    gradient = evaluate(case).values[f"d{tensor}"]
    point, rng = getattr(case.problem, tensor).astype(np.float64), np.random.default_rng(0)

    def loss(values):
        moved = case.having(grad_out=None, **{tensor: values})
        return (evaluate(moved).values["out"] * case.attention.grad_out).sum()

    for _ in range(3):
        step = 1e-5 * rng.normal(size=point.shape)
        slope = (loss(point + step) - loss(point - step)) / 2
        assert (gradient * step).sum() == pytest.approx(slope, rel=1e-6)


def test_neither_values_nor_tolerances_depend_on_the_tiling(monkeypatch):
    case = build_case(replace(BASE, values="repeated"))
    whole = evaluate(case)
    monkeypatch.setattr(tiling, "TILE_PAIRS", 1)
    monkeypatch.setattr(tiling, "TILE_ROWS", 1)
    tiled = evaluate(case)
    for name in whole.values:
        np.testing.assert_allclose(tiled.values[name], whole.values[name], atol=1e-12)
        np.testing.assert_allclose(tiled.sigmas[name], whole.sigmas[name], rtol=1e-6)


def test_the_tolerance_is_zero_exactly_where_nothing_is_attended():
    truth = evaluate(build_case(replace(BASE, pattern="earliest", empty_rows=True)))
    empty, unseen = truth.values["lse"] == -np.inf, ~truth.values["dv"].any(axis=2)
    assert empty.any()
    assert unseen.any()
    for name, exact in (("out", empty), ("dq", empty), ("dk", unseen), ("dv", unseen)):
        assert (truth.sigmas[name][exact] == 0).all()
        assert (truth.sigmas[name][~exact] > 0).all()
