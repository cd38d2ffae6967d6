"""Faults that were once given the cause of another. Each gets its own, or none."""

from dataclasses import replace

import numpy as np
import pytest

from sparsecheck.impls.adapter.launching import DirectRunner
from sparsecheck.impls.loading import load_kernel
from sparsecheck.properties.diagnosis import diagnose
from sparsecheck.properties.diagnosis.evidence import evidence_of
from sparsecheck.properties.diagnosis.matches import find_causes
from sparsecheck.properties.mutants.catalogue import ModelRunner
from sparsecheck.properties.mutants.scoring import fixed_recipe
from sparsecheck.properties.search.trial import run_trial
from sparsecheck.recipes.encoding import Encoding
from sparsecheck.recipes.kernel import KernelRef
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.verdict import Status
from support import KERNELS, diagnosis
from support.diagnosis import TINY, changed

SMALL = {"head_dim": "16,32", "length": "1..100", "kv_heads": "1,2", "block_size": "16,64"}


def diagnosed(name, like, domain, **sizes):
    """The failure, the ids of what reproduces it by chance, and its diagnosis."""
    ref = KernelRef(f"{KERNELS / 'misleading.py'}:{name}", like, SMALL | domain)
    runner = DirectRunner(*load_kernel(ref), "cpu")
    capabilities = runner.capabilities
    recipe = Recipe(op=capabilities.forward.op, conventions=capabilities.conventions, **sizes)
    assert not capabilities.violations(recipe)
    trial = run_trial(runner, recipe)
    return trial, {cause.id for cause in find_causes(trial)}, diagnose(runner, [trial])


def test_detached_keys_and_values_are_not_a_skipped_slot():
    sizes = {"q_lens": (2,), "k_lens": (2,), "grad_values": "normal"}
    _, by_chance, found = diagnosed("detaches_k_and_v", "nsa", {"group": "1,2"}, **sizes)
    assert "skips-first-slot" in by_chance
    assert [*map(str, found.explanations)] == ["in dk and dv, the result is 0"]


def test_a_mask_row_without_the_past_is_not_a_transposed_mask():
    sizes = {
        "q_lens": (2,),
        "k_lens": (18,),
        "encoding": Encoding(layout="packed"),
        "pattern": "local",
    }
    domain = {"group": "1,2", "backward": "false"}
    _, by_chance, found = diagnosed("mask_row_lacks_the_past", "mask2d", domain, **sizes)
    assert {"mask-transposed", "loop-without-past"} & by_chance
    assert found.explanations == ()
    assert "Tq unlike Tk" in found.needs


def test_a_bit_past_the_end_is_not_an_empty_split():
    stored = Encoding(layout="packed", blocks_as="mask", splits=2, slack=True, dead_memory="junk")
    sizes = {"q_lens": (1,), "k_lens": (5,), "encoding": stored}
    _, by_chance, found = diagnosed("trusts_bits_past_the_end", "decode", {"group": "1,2"}, **sizes)
    assert "empty-split-is-nan" in by_chance
    assert found.explanations == ()
    assert "junk in dead memory" in found.needs


def test_padded_keys_in_the_backward_are_not_blamed_on_ordinary_values():
    sizes = {"q_lens": (3,), "k_lens": (3,), "causal": False, "grad_values": "normal"}
    domain = {"group": "1", "causal": "false", "block_size": "16"}
    trial, _, found = diagnosed("backward_pads_keys", "sdpa", domain, values="negative", **sizes)
    assert trial.symptom == "non-finite dq"
    assert {cause.id for cause in found.explanations} == {"tail-unmasked", "key-count-slip"}


def test_sums_in_half_precision_are_not_a_missing_rescaling():
    sizes = {"q_lens": (64,), "k_lens": (64,), "block_size": 64, "grad_values": "ones", "group": 2}
    trial, _, found = diagnosed("adds_in_half", "nsa", {"group": "1,2"}, **sizes)
    assert trial.symptom in ("wrong dk", "wrong dv")
    assert found.explanations == ()
    assert found.measured[0].startswith("the errors are small, and in d")


class Racing(ModelRunner):
    """Each launch spoils another token."""

    def __init__(self):
        super().__init__(None)
        self._tokens = np.random.default_rng(0)

    def launch(self, case, *arguments):
        launch = super().launch(case)
        out = launch.outcome.tensors["out"]
        out[self._tokens.integers(len(out)), -1] += 0.4
        return launch


@pytest.mark.parametrize("status", [Status.FLAKY, Status.WRONG])
def test_a_race_gets_no_place_even_if_it_was_launched_only_once(status):
    runner, lengths = Racing(), (37, 37)
    recipe = Recipe(head_dim=24, value_dim=24, kv_heads=2, q_lens=lengths, k_lens=lengths)
    trial = run_trial(runner, replace(recipe, conventions=runner.capabilities.conventions))
    assert trial.symptom == "wrong out"
    found = diagnose(runner, [replace(trial, verdict=replace(trial.verdict, status=status))])
    assert (found.pattern, found.keys, found.measured, found.explanations) == ("", "", (), ())


def test_a_scale_from_the_padded_dim_is_not_the_default_scale_beside_a_second_fault():
    padded = changed("scale", lambda scale, at: (16 if at.problem.head_dim == 16 else 32) ** -0.5)
    recipe = replace(TINY, head_dim=16, value_dim=16, scale=0.4)
    found = diagnosis.diagnosed(padded, recipe, head_dim="16,24")
    assert [cause.id for cause in found.causes] == ["default-scale-of-padded-dim"]


def test_nan_from_an_unwritten_scratch_is_named_although_it_has_lost_its_mark():
    trial, _, found = diagnosed(
        "shifts_by_scratch", "nsa", {"backward": "false"}, q_lens=(20,), k_lens=(20,)
    )
    assert not evidence_of(trial).is_poison()
    assert [cause.id for cause in found.causes] == ["unwritten"]


def test_errors_in_a_row_s_smallest_elements_are_not_an_epsilon_that_spares_them():
    doubled = changed("pool1d", lambda p, at: np.where(p < 1e-3, 2 * p, p))
    sizes = {"block_size": 32, "head_dim": 64, "q_lens": (64,), "k_lens": (64,), "group": 1}
    recipe = replace(fixed_recipe("pooling"), dtype="bfloat16", values="peaked", scale=0.3, **sizes)
    runner = ModelRunner(doubled, "pooling")
    trial = run_trial(runner, replace(recipe, kv_heads=1, seed=0))
    assert trial.verdict.status is Status.WRONG
    assert find_causes(trial) == ()


def padded_with_zeros(scores):
    return np.pad(scores, [(0, 0), (0, -scores.shape[1] % 32)])


@pytest.mark.parametrize(
    ("ranked", "cause_id"),
    [
        (padded_with_zeros, "row-padded-with-zeros"),
        (lambda scores: scores.view(np.int32), "negative-bits-not-flipped"),
    ],
)
def test_negative_scores_that_masked_ones_outrank_are_not_said_to_be_dropped(ranked, cause_id):
    def chosen(indices, problem):
        ranks = ranked(np.where(problem.in_range(), problem.scores, -np.inf).astype(np.float32))
        order = (-ranks.astype(float)).argsort(kind="stable")[:, : problem.top_k]
        is_live = (problem.starts[:, None] <= order) & (order < problem.ends[:, None])
        spare = [(0, 0), (0, problem.top_k - order.shape[1])]
        return np.pad(np.where(is_live, order, -1), spare, constant_values=-1)

    recipe = replace(fixed_recipe("topk"), q_lens=(1,) * 3, k_lens=(1,) * 3).opting(top_k=2)
    causes = diagnosis.diagnosed(changed("chosen", chosen), recipe, top_k="1..3").causes
    assert [cause.id for cause in causes] == [cause_id]


@pytest.mark.parametrize(
    ("axis", "reach"),
    [
        ("queries", {"length": "1..600"}),
        ("heads", {"group": "1..32"}),
        ("channels", {"head_dim": "16,32,128"}),
    ],
)
def test_zeros_in_a_case_under_one_tile_are_not_a_result_that_is_always_0(axis, reach):
    domain, sizes = {"group": "1,2", "backward": "false"} | reach, {"q_lens": (2,), "k_lens": (2,)}
    trial, _, found = diagnosed(f"whole_tiles_of_{axis}", "nsa", domain, **sizes)
    assert trial.symptom == "wrong out"
    assert "the result is 0" not in map(str, found.explanations)


@pytest.mark.parametrize("name", ["out", "lse"])
@pytest.mark.parametrize(("factor", "other"), [(1e-2, 0), (1e-5, 0), (1 / 30, 1 / 32)])
def test_a_result_that_is_far_too_small_is_no_other_small_one(name, factor, other):
    runner = ModelRunner(changed(name, lambda x, at: x * factor), "nsa")
    evidence = evidence_of(run_trial(runner, replace(fixed_recipe("nsa"), dtype="bfloat16")))
    truth = evidence.expected[name]
    assert evidence.is_reproduced_by({name: truth * factor})
    assert not evidence.is_reproduced_by({name: np.nan_to_num(truth, neginf=0) * other})


def test_a_hundredth_of_the_truth_gets_its_factor():
    recipe = replace(diagnosis.RECIPE, dtype="bfloat16", grad_values=None)
    found = diagnosis.diagnosed(changed("out", lambda x, at: x / 100), recipe, backward="false")
    assert [*map(str, found.explanations)] == ["in out, the result is 0.01 times the truth"]


def test_a_tiny_gradient_is_not_that_of_a_smaller_scale():
    def shrunk(tensors, at):
        return {name: x / 1e4 if name == "dq" else x for name, x in tensors.items()}

    recipe = replace(diagnosis.RECIPE, dtype="bfloat16")
    found = diagnosis.diagnosed(changed("results", shrunk), recipe)
    assert {cause.id for cause in found.causes} <= {"constant-factor"}
