"""Memory guards, repeated launches and copies, on CPU tensors."""

import itertools
from dataclasses import replace

import pytest
import torch
from torch import empty

from sparsecheck import Conventions, adapter, torch_nsa
from sparsecheck.impls.adapter.launching import DirectRunner
from sparsecheck.properties.search.trial import run_trial
from sparsecheck.recipes.encoding import Encoding
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.verdict import Status

RECIPE = Recipe(group=2, q_lens=(20, 20), k_lens=(20, 20), picks=2, encoding=Encoding(width=2))


def trial_of(after, recipe=RECIPE, launches=1, layout="bthd"):
    """`after` gets the inputs and the right output, and returns the kernel's."""

    @adapter
    def kernel(case):
        t = case.tensors(layout)
        inputs = t.q, t.k, t.v, t.block_indices
        return after(t, torch_nsa(*inputs, block_size=16, cu_seqlens=t.cu_seqlens)[0])

    return run_trial(DirectRunner(kernel, kernel.capabilities, "cpu"), recipe, launches)


def beside(tensor, offset):
    return tensor.as_strided((1,), (1,), tensor.storage_offset() + offset)


@torch.library.custom_op("sparsecheck_tests::allocated", mutates_args=())
def allocated_in_an_operator(out: torch.Tensor) -> torch.Tensor:
    return empty(out.shape, dtype=out.dtype)


ALLOCATORS = {
    "empty": lambda out: torch.empty(out.shape, dtype=out.dtype),
    "empty_like": lambda out: torch.empty_like(out),
    "empty_strided": lambda out: torch.empty_strided(out.shape, out.stride(), dtype=out.dtype),
    "imported empty": lambda out: empty(out.shape, dtype=out.dtype),
    "empty in a custom operator": lambda out: allocated_in_an_operator(out),
    "new_empty": lambda out: out.new_empty(out.shape),
    "zeros": lambda out: torch.zeros(*out.shape, dtype=out.dtype),
    "zeros_like": lambda out: torch.zeros_like(out),
    "new_zeros": lambda out: out.new_zeros(out.shape),
}


@pytest.mark.parametrize("name", ALLOCATORS)
@pytest.mark.parametrize(("side", "words"), [(-1, "before"), (0, None), (1, "past the end of")])
def test_a_write_beside_any_allocation_is_found(name, side, words):
    def after(t, right):
        out = ALLOCATORS[name](right)
        assert out.isnan().all() if "empty" in name else not out.any()
        beside(out, out.numel() if side > 0 else side).zero_()
        return out.copy_(right)

    trial = trial_of(after)
    assert trial.symptom == ("out-of-bounds write" if words else "pass")
    assert (words or "") in trial.verdict.detail
    assert torch.empty(3).storage_offset() == 0


@pytest.mark.parametrize(
    ("name", "offset"), [("q", 0), ("k", -1), ("v", 2 * 20 * 16), ("block_indices", 1)]
)
def test_a_write_to_an_input_or_its_margin_is_found(name, offset):
    def after(t, right):
        beside(getattr(t, name), offset).add_(1)
        return right

    assert f"input modified: the kernel wrote to {name}" in trial_of(after).verdict.detail


def every_fourth(change):
    calls = itertools.count()

    def after(t, right):
        if next(calls) % 4 == 0:
            right[1, 5] = change(right[1, 5])
        return right

    return after


@pytest.mark.parametrize("repeats", ["bitwise", "budget"])
def test_a_race_is_flaky_with_its_rate_even_if_it_strikes_the_first_launch(repeats):
    recipe = replace(RECIPE, conventions=Conventions(repeats=repeats))
    verdict = trial_of(every_fourth(lambda row: row + 1), recipe, launches=20).verdict
    assert verdict.status is Status.FLAKY
    assert verdict.detail.startswith("5 of 20 launches (25%)")
    assert (verdict.comparisons["out"].sequence, verdict.comparisons["out"].token) == (1, 5)


@pytest.mark.parametrize(
    ("repeats", "status"), [("bitwise", Status.FLAKY), ("budget", Status.PASS)]
)
def test_only_declared_atomics_may_change_the_last_bit(repeats, status):
    recipe = replace(RECIPE, conventions=Conventions(repeats=repeats))
    next_bit = every_fourth(lambda row: (row.view(torch.int16) + 1).view(torch.float16))
    assert trial_of(next_bit, recipe, launches=8).verdict.status is status


@pytest.mark.parametrize("layout", ["bthd", "thd"])
def test_copies_of_a_case_must_agree(layout):
    def wraps(t, right):
        right.view(-1)[2**14 :] = 0
        return right

    recipe = replace(RECIPE, copies=20, grad_values="normal")
    assert trial_of(lambda t, right: right, recipe, layout=layout).symptom == "pass"
    detail = trial_of(wraps, replace(recipe, grad_values=None), layout=layout).verdict.detail
    assert detail.startswith("copies differ: out of copy 12 of 20")


@pytest.mark.parametrize("repeats", ["bitwise", "budget"])
def test_a_race_in_a_later_copy_is_flaky(repeats):
    launches = itertools.count()

    def races(t, right):
        right[-1, -1] += next(launches) == 5
        return right

    recipe = replace(RECIPE, copies=3, conventions=Conventions(repeats=repeats))
    assert trial_of(lambda t, right: right, recipe, launches=8).symptom == "pass"
    verdict = trial_of(races, recipe, launches=8).verdict
    assert (verdict.status, verdict.deviating) == (Status.FLAKY, 1)
