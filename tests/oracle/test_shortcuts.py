"""What makes the oracle quick changes neither its values nor its tolerances."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from sparsecheck.oracle import evaluate, rounding
from sparsecheck.oracle.tiling import tiles
from sparsecheck.recipes.build import build_case
from sparsecheck.recipes.encoding import Encoding
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.recipes.value_families import VALUE_FAMILIES
from sparsecheck.spec.threads import spare_threads
from support.frozen import BASE


def of_length(length, kv_heads=1):
    sizes = {"q_lens": (length,), "k_lens": (length,), "group": 16, "block_size": 64, "picks": 4}
    recipe = Recipe(**sizes, kv_heads=kv_heads, grad_values="normal", encoding=Encoding(width=4))
    return build_case(recipe)


def assert_tolerances_are_those_of_float64(case, monkeypatch):
    quick = evaluate(case)
    monkeypatch.setattr(rounding, "_CANCELS", 0.0)
    for name, sigmas in evaluate(case).sigmas.items():
        np.testing.assert_allclose(quick.sigmas[name], sigmas, rtol=0.01, err_msg=name)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("values", VALUE_FAMILIES)
def test_tolerances_in_float32_are_those_of_float64(values, dtype, monkeypatch):
    case = build_case(replace(BASE, values=values, dtype=dtype))
    assert_tolerances_are_those_of_float64(case, monkeypatch)


@pytest.mark.parametrize("factor", [2.0**-100, 2.0**-50, 2.0**70])
@pytest.mark.parametrize("tensor", ["q", "v", "grad_out"])
def test_values_whose_squares_are_no_float32_keep_their_tolerances(tensor, factor, monkeypatch):
    case = build_case(replace(BASE, dtype="bfloat16"))
    case = case.having(**{tensor: getattr(case.problem, tensor) * np.float32(factor)})
    assert_tolerances_are_those_of_float64(case, monkeypatch)


@pytest.mark.parametrize("kv_heads", [1, 3])
def test_threads_change_no_bit(kv_heads):
    """Threads share out the tiles of one head, or whole heads."""
    case = of_length(300, kv_heads=kv_heads)
    alone, shared = evaluate(case), evaluate(case, threads=3)
    for name in alone.values:
        np.testing.assert_array_equal(shared.values[name], alone.values[name])
        np.testing.assert_array_equal(shared.sigmas[name], alone.sigmas[name])


@pytest.mark.parametrize("variable", ["OMP_NUM_THREADS", "PYTEST_XDIST_WORKER"])
def test_a_worker_among_others_takes_one_thread(variable, monkeypatch):
    for name in ("OMP_NUM_THREADS", "PYTEST_XDIST_WORKER"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {0, 1, 2})
    assert spare_threads() == 3
    monkeypatch.setenv(variable, "1")
    assert spare_threads() == 1


@pytest.mark.parametrize("length", [512, 5120, 20_480])
def test_the_pairs_worked_out_follow_the_visible_ones(length):
    case = of_length(length)
    copies = [tile.copies for tile in tiles(case.problem, next(case.problem.sequences()), 0)]
    assert sum(each.size for each in copies) < 5 * sum(each.sum() for each in copies)


def test_memory_grows_no_faster_than_the_tensors():
    peaks = []
    for case in (of_length(256), of_length(2560)):
        evaluate(of_length(1))
        tracemalloc.start()
        truth = evaluate(case)
        peaks.append(tracemalloc.get_traced_memory()[1] - 5 * truth.values["out"].nbytes)
        tracemalloc.stop()
    assert peaks[1] < 2 * peaks[0]
