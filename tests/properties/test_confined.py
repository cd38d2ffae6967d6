"""A fault that lies on one path, loop, region or tiling is matched with that condition."""

from dataclasses import replace

import numpy as np
import pytest

from sparsecheck.properties.diagnosis.evidence import evidence_of
from sparsecheck.properties.diagnosis.matches import still_explain
from sparsecheck.properties.faults import FAULTS
from sparsecheck.properties.mutants.catalogue import ModelRunner
from sparsecheck.properties.mutants.scoring import fixed_recipe
from sparsecheck.properties.search.trial import run_trial
from support.diagnosis import RECIPE, TINY, changed, diagnosed


def test_a_fault_on_one_path_is_matched_with_that_condition():
    fault = changed("scale", lambda scale, at: 1.0 if at.problem.causal else scale)
    found = diagnosed(fault, TINY)
    assert [*map(str, found.causes)] == ["the scale is not applied, but only when causal"]


def test_a_fault_in_one_kind_of_fp8_scale_is_matched_with_that_kind():
    def by_token(v, at):
        is_struck = at.problem.quantized and at.problem.quantized.kind == "token"
        return FAULTS["v-takes-k-scale"].change(v, at) if is_struck else v

    recipe = replace(TINY, op="attention").opting(fp8="token")
    causes = diagnosed(changed("v", by_token), recipe, fp8="tensor,head,token").causes
    assert [(cause.id, cause.path) for cause in causes] == [
        ("v-takes-k-scale", "with an fp8 scale for each token")
    ]


def test_a_region_is_matched_although_the_smallest_case_lies_wholly_in_it():
    def last_token_loses_a_part(lses, problem):
        lses = lses.copy()
        lses[-1, :, 0] = -np.inf
        return lses

    recipe = replace(fixed_recipe("merge"), q_lens=(1,), k_lens=(1,))
    causes = diagnosed(changed("lses", last_token_loses_a_part), recipe).causes
    assert causes[0].id == "merged-parts-left-out"
    assert causes[0].path == "in the batch's last token"


def on_the_diagonal(at):
    return at.keys // 32 == at.position[:, None] // 32


def unscaled_before_the_diagonal(logits, at):
    return np.where(on_the_diagonal(at), logits, logits / at.scale)


def not_rescaled_on_the_diagonal(weights, at):
    before = np.where(on_the_diagonal(at), -np.inf, at.logits).max(axis=2, keepdims=True)
    return np.where(on_the_diagonal(at) | (at.copies == 0), weights, np.exp(at.logits - before))


def no_delta_on_the_diagonal(ds, at):
    return ds + on_the_diagonal(at) * at.p * at.delta


@pytest.mark.parametrize(
    ("stage", "change", "words", "loop"),
    [
        ("products", unscaled_before_the_diagonal, "the scale is not applied", "before"),
        ("weights", not_rescaled_on_the_diagonal, "the accumulator is not rescaled", "in"),
        ("ds", no_delta_on_the_diagonal, "dO · out", "in"),
    ],
)
def test_a_fault_in_one_of_two_key_loops_is_matched_with_that_loop(stage, change, words, loop):
    recipe = replace(fixed_recipe("dense"), group=1, q_lens=(70,), k_lens=(70,))
    recipe = recipe.opting(window=None, sinks=None)
    causes = diagnosed(changed(stage, change), recipe, causal="true", queries="same").causes
    assert words in causes[0].text
    assert {cause.path for cause in causes} == {f"{loop} the diagonal tile of 32 keys"}


def test_a_fault_in_a_merge_is_matched_where_the_kernel_picks_its_count_of_splits():
    def averaged(out, at):
        layout = replace(at.case.layout, splits=min(at.blocks.width, 5))
        at.case = replace(at.case, layout=layout)
        return FAULTS["splits-averaged"].change(out, at)

    recipe = replace(fixed_recipe("decode").stored(splits=1), group=2)
    causes = diagnosed(changed("out", averaged), recipe, splits="1").causes
    assert (causes[0].id, causes[0].own_splits) == ("splits-averaged", True)


def test_a_fault_in_one_region_of_a_result_is_matched_with_that_region():
    def later_channels_doubled(out, at):
        return out * np.where(np.arange(out.shape[-1]) < 16, 1, 2)

    (cause,) = diagnosed(changed("out", later_channels_doubled), TINY).causes
    assert str(cause) == "the result is 2 times the truth, but only in channels from 16 on"


def test_a_fault_is_matched_although_its_tile_changes_with_the_shapes():
    def ragged_tile_lost(copies, at):
        tile = 16 if at.problem.group == 1 else 8
        return copies * (np.arange(at.span.q_len) < at.span.q_len // tile * tile)[:, None]

    fault = changed("copies", ragged_tile_lost)
    (cause,) = diagnosed(fault, replace(TINY, q_lens=(27,), k_lens=(27,))).causes
    assert str(cause) == (
        "it leaves out tokens past the last whole tile of n, "
        "where the tiles' size depends on the shapes"
    )
    other = run_trial(ModelRunner(fault), replace(RECIPE, grad_values=None))
    assert still_explain(evidence_of(other), (cause,))
