"""A kernel with a modelled fault may do more than its model, in ways that prove nothing."""

from dataclasses import replace

import numpy as np

from sparsecheck.properties.diagnosis import Diagnosis
from sparsecheck.properties.diagnosis.allowances import past_the_edge
from sparsecheck.properties.diagnosis.evidence import evidence_of
from sparsecheck.properties.diagnosis.findings import Finding
from sparsecheck.properties.diagnosis.matches import UNWRITTEN, plain_causes
from sparsecheck.properties.diagnosis.suspects import suspects_for, under
from sparsecheck.properties.diagnosis.ties import thinned
from sparsecheck.properties.faults import FAULTS, Cause
from sparsecheck.properties.judge.pass_rule import compare
from sparsecheck.properties.mutants.catalogue import ModelRunner
from sparsecheck.properties.mutants.scoring import fixed_recipe
from sparsecheck.properties.search.trial import run_trial
from support.diagnosis import TINY, changed, diagnosed

ONE_QUERY = replace(fixed_recipe("mla-decode"), group=2, q_lens=(1,), k_lens=(5,))
WORDS = "a sequence's count of keys is rounded up to a multiple of"


def ids_of(fault, recipe, **domain):
    return [cause.id for cause in diagnosed(fault, recipe, **domain).causes]


def nan_where_a_block_begins(out, at):
    """With the query's own key hidden, its block is wholly masked there."""
    position = at.span.positions[:, None]
    return np.where((position >= 0) & (position % at.size == 0), np.nan, out)


def test_a_fault_is_matched_although_its_smallest_case_shows_only_a_side_effect():
    fault = FAULTS["hides-own-key"]._replace(beside=changed("out", nan_where_a_block_begins))
    recipe = replace(fixed_recipe("dense"), q_lens=(1,), k_lens=(17,), group=1, kv_heads=1)
    recipe = replace(recipe.opting(window=None, sinks="none"), block_size=16, grad_values=None)
    assert "hides-own-key" in ids_of(fault, recipe, block_size="16", causal="true")


def test_a_row_on_the_edge_of_overflow_may_fall_to_either_side():
    own, right = np.array([[[np.nan], [np.nan], [1.0]]]), np.ones((1, 3, 1))
    smaller = np.array([[[np.nan], [1.0], [1.0]]])
    got = np.array([[[1.0], [1.0], [np.nan]]])
    got, own, right, smaller = ({"out": each} for each in (got, own, right, smaller))
    moved = past_the_edge(got, own, right, [smaller, own])
    np.testing.assert_array_equal(moved["out"].ravel(), [np.nan, 1, 1])


def test_a_guarded_sum_that_underflows_from_0_is_not_blamed_on_a_lower_start():
    guarded = changed("divisor", lambda total, at: np.where(total < 1e-38, np.inf, total))
    fault = FAULTS["maximum-starts-at-zero"]._replace(beside=guarded)
    assert ids_of(fault, replace(ONE_QUERY, values="negative")) == ["maximum-starts-at-zero"]


def test_a_tile_that_straddles_the_cache_s_end_is_not_a_mask_by_blocks():
    def straddling(copies, at):
        return np.maximum(copies, at.exists & (at.keys // 64 * 64 < at.span.shift))

    recipe = replace(ONE_QUERY, q_lens=(8,), k_lens=(64,), block_size=16)
    ids = ids_of(changed("copies", straddling), recipe, queries="one,few", block_size="16")
    assert "keys-added" in ids
    assert "causal-by-block" not in ids


def test_a_merge_has_no_matrix_product_to_blame_on_tf32():
    def rounded(shares, at):
        return shares.astype(np.float16).astype(np.float32)

    recipe = replace(fixed_recipe("merge"), dtype="float32", group=2)
    evidence = evidence_of(run_trial(ModelRunner(changed("normalised", rounded), "merge"), recipe))
    tolerant = compare(under("float32_matmul", "tf32", evidence.case), evidence.result)
    assert not any(each.is_wrong for each in tolerant.values())
    assert plain_causes(evidence) == ()


def test_nan_behind_a_ragged_tail_is_matched_by_the_rows_that_read_it():
    def reading(out, at):
        return out + at.case.layout.fill * 0 if at.span.k_len % 32 else out

    recipe = ONE_QUERY.stored(dead_memory="nan")
    assert ids_of(changed("out", reading), recipe) == ["loads-dead-memory"]


def test_a_tie_of_sizes_is_one_line_that_keeps_every_model():
    tie = tuple(Cause("key-count-slip", f"{WORDS} {n}") for n in (8, 16))
    (cause,) = thinned(tie)
    assert str(cause) == f"{WORDS} 8 (other sizes fit too)"
    assert {each.text for each in tie} <= {each.cause.text for each in suspects_for(cause)}


def test_findings_are_twins_by_a_proven_cause_but_not_by_unwritten_memory():
    scale, again, unwritten, also = findings = [
        Finding(TINY, diagnosis=Diagnosis(causes=(cause,)))
        for cause in (*[FAULTS["no-scale"].cause] * 2, UNWRITTEN, UNWRITTEN)
    ]
    assert again.twin_among(findings) is scale
    assert also.twin_among(findings) is unwritten.twin_among(findings) is None
