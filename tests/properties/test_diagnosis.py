from dataclasses import replace

import numpy as np
import pytest

from sparsecheck.properties.diagnosis import diagnose, experiments, proof
from sparsecheck.properties.diagnosis.evidence import evidence_of
from sparsecheck.properties.diagnosis.lineup import Lineup
from sparsecheck.properties.diagnosis.matches import find_causes, still_explain
from sparsecheck.properties.diagnosis.observations import Observation
from sparsecheck.properties.diagnosis.suspects import Suspect
from sparsecheck.properties.fault_model import run_model
from sparsecheck.properties.faults import FAULTS
from sparsecheck.properties.faults.stage_variants import of_live_slots
from sparsecheck.properties.faults.variants import KINDS, variants
from sparsecheck.properties.mutants.catalogue import ModelRunner
from sparsecheck.properties.mutants.scoring import fixed_recipe
from sparsecheck.properties.search.trial import run_trial
from sparsecheck.recipes.build import build_case
from sparsecheck.recipes.stored_tensors import recipe_holding
from support.diagnosis import RECIPE, TINY, changed, diagnosed


def diagnosis_of(fault, **changes):
    runner = ModelRunner(FAULTS[fault])
    return diagnose(runner, [run_trial(runner, replace(RECIPE, **changes))])


@pytest.mark.parametrize(
    ("fault", "pattern"),
    [
        ("counts-without-offset", "out: only the second sequence"),
        ("drops-ragged-block", "out: only the ragged tail"),
        ("first-kv-head", "out: only KV head 1"),
        ("value-dim-is-head-dim", "out: only channels from 16 on"),
        ("delta-of-first-head", "dq: only heads after the first of a group"),
    ],
)
def test_the_pattern_and_the_cause_are_named(fault, pattern):
    diagnosis = diagnosis_of(fault)
    assert diagnosis.pattern.startswith(pattern)
    assert [cause.id for cause in diagnosis.causes] == [FAULTS[fault].cause.id]


@pytest.mark.parametrize(
    ("fault", "keys"),
    [
        ("one-key-ahead", "wrongly attends key 1"),
        ("skips-block-at-query", "misses key 0"),
        ("tail-unmasked", "has weights that add up to only 0.125"),
        ("no-scale", "attends exactly the right keys"),
    ],
)
def test_the_probe_spells_out_the_keys(fault, keys):
    sizes = {"q_lens": (2,), "k_lens": (2,), "causal": fault != "tail-unmasked"}
    assert diagnosis_of(fault, **sizes).keys.endswith(keys)


def test_a_rival_convention_is_named_and_not_adopted():
    trial = run_trial(ModelRunner(FAULTS["lse-in-base-two"]), RECIPE)
    assert trial.symptom == "wrong lse"
    assert [*map(str, find_causes(trial))] == [
        "LSE in base 2 (if intended: --convention lse_base=2)"
    ]


def test_an_unknown_fault_matches_nothing():
    squared = FAULTS["empty-row-is-nan"]._replace(change=lambda out, at: out**2)
    assert find_causes(run_trial(ModelRunner(squared), RECIPE)) == ()


def test_a_match_that_fresh_cases_refute_gives_way_to_one_that_they_bear_out():
    """With D = 16, a missing scale is a factor of 4."""
    recipe = replace(TINY, head_dim=16, value_dim=16, grad_values="normal")
    found = diagnosed(changed("dq", lambda dq, at: 4 * dq), recipe, head_dim="16,24")
    assert [*map(str, found.causes)] == ["in dq, the result is 4 times the truth"]
    assert [cause.id for cause in found.refuted] == ["dq-without-scale"]


def test_a_match_is_dropped_if_it_would_fail_a_case_that_the_kernel_passes():
    """Both lose a lone key of logit -120, but only the match would spoil normal values too."""
    lone = replace(TINY, q_lens=(1,), k_lens=(1,), values="negative")
    found = diagnosed(changed("copies", underflows), lone)
    assert FAULTS["drops-last-key"].cause in found.refuted
    assert found.causes == ()
    assert found.inferred.id == "finite-floor"


def underflows(copies, at):
    first_channel = at.problem.q[0, 0, 0] * at.problem.k[:, 0, 0] * at.problem.scale
    return copies * (first_channel.max() > -100)


def test_rivals_are_told_apart_if_the_domain_allows_it_and_otherwise_tie():
    fault, recipe = FAULTS["never-causal"], replace(TINY, q_lens=(2,), k_lens=(2,))
    assert [cause.id for cause in diagnosed(fault, recipe).causes] == ["never-causal"]
    tied = {cause.id for cause in diagnosed(fault, recipe, length="1..16", queries="same").causes}
    assert tied == {"never-causal", "causal-by-block"}


def test_zeros_everywhere_prove_no_mechanism():
    found = diagnosed(changed("out", lambda out, at: 0 * out), TINY, width=1, length="1..16")
    assert "skips-first-slot" in {cause.id for cause in found.refuted}
    assert {cause.id for cause in found.causes} == {"result-zero"}


def test_zeros_from_a_list_shorter_than_a_tile_do_not_prove_that_the_result_is_zero():
    runner = ModelRunner(changed("out", lambda out, at: out * (at.blocks.width > 24)), "sparse-mla")
    short = replace(fixed_recipe("sparse-mla"), q_lens=(2,), k_lens=(2,), picks=1, group=1)
    found = diagnose(runner, [run_trial(runner, replace(short, grad_values=None).stored(width=1))])
    assert found.causes == ()


def test_nothing_matches_if_no_fresh_case_can_be_run(monkeypatch):
    monkeypatch.setattr(experiments, "SECONDS", -1.0)
    monkeypatch.setattr(proof, "OTHER_KINDS", ())
    found = diagnosed(FAULTS["no-scale"], TINY)
    assert (found.causes, FAULTS["no-scale"].cause in found.refuted) == ((), True)


def test_a_fault_is_matched_although_fresh_cases_show_a_second_one():
    both = FAULTS["one-key-ahead"]._replace(beside=FAULTS["first-kv-head"])
    assert [cause.id for cause in diagnosed(both, TINY).causes] == ["one-key-ahead"]


def test_no_second_fault_excuses_a_suspect_in_rows_that_the_kernel_gets_right():
    early_rows = changed("last_key", lambda last_key, at: last_key + (at.position < 8))
    failure, longer = (
        Observation.of(run_trial(ModelRunner(early_rows), recipe), in_backward=False)
        for recipe in (TINY, replace(TINY, q_lens=(16,), k_lens=(16,)))
    )
    lineup = Lineup(failure, [Suspect(FAULTS["one-key-ahead"])])
    assert lineup.suspects
    assert lineup.hear(longer, may_be_another=True)
    assert not lineup.suspects


def test_a_causal_mask_that_slips_may_bare_the_keys_past_the_end():
    def local(copies, at):
        position = at.position[:, None]
        return at.selected * (at.keys % 16 <= position) * (at.keys // 16 <= position // 16)

    recipe = replace(TINY.stored(width=2), q_lens=(17,), k_lens=(17,), picks=2)
    causes = diagnosed(changed("copies", local), recipe, causal="true", block_size="16").causes
    assert {cause.id for cause in causes} == {"causal-key-slip"}
    assert causes[0].text.endswith("no other mask hides the keys past the end")


def test_a_loop_that_stays_on_its_first_slot_counts_that_block_again_and_again():
    def stuck(blocks, at):
        is_first = np.arange(blocks.shape[1]) == at.ids[:, :1]
        return is_first * (at.ids >= 0).sum(axis=1, keepdims=True)

    (model,) = (fault for fault in of_live_slots() if fault.cause.text.endswith("always 0"))
    case = build_case(replace(RECIPE, grad_values=None))
    predicted, got = run_model(case, model), run_model(case, changed("blocks", stuck))
    assert np.array_equal(predicted["lse"], got["lse"])


def test_a_sequence_that_shrank_to_nothing_does_not_stay_empty_in_every_fresh_case():
    recipe = fixed_recipe("mask1d").stored(layout="packed")
    recipe = replace(recipe, q_lens=(0, 2), k_lens=(0, 2), grad_values=None)
    causes = diagnosed(FAULTS["first-sequence-mask"], recipe, sequences="1..2").causes
    assert "first-sequence-mask" in [cause.id for cause in causes]


@pytest.mark.parametrize("dead_memory", ["plain", "junk"])
def test_a_longer_sequence_with_the_first_one_s_mask_reads_its_padding(dead_memory):
    recipe = replace(fixed_recipe("mask2d"), q_lens=(20, 70), k_lens=(20, 70), grad_values=None)
    case = build_case(recipe.stored(layout="packed", dead_memory=dead_memory))
    lse = run_model(case, FAULTS["first-sequence-mask"])["lse"]
    past_the_first = lse[20 + recipe.block_size :]
    assert (np.isinf(past_the_first) == (dead_memory == "plain")).all()


def test_a_term_that_is_nearly_lost_is_not_said_to_be_left_out():
    fault = changed("delta", lambda delta, at: delta / at.problem.value_dim)
    (cause,) = diagnosed(fault, replace(TINY, grad_values="normal")).causes
    assert cause.text == "the term dO · out in ds is divided by Dv"


def test_a_ranking_by_logits_is_not_blamed_on_a_tiny_scale():
    """Near a scale of 0, summed probabilities rank blocks as summed logits do."""
    fault = changed("importance", lambda importance, at: at.p.prod(axis=2))
    recipe = replace(fixed_recipe("nsa-full"), group=4, block_size=16, grad_values=None)
    found = diagnosed(fault, recipe.opting(top_k=4))
    assert [cause.id for cause in found.causes] == ["ranked-by-logits"]


def test_a_model_of_the_tail_keeps_the_window():
    (tail,) = (fault for fault in variants() if fault.name == "tail-from-next-sequence")
    case = build_case(replace(fixed_recipe("dense"), grad_values=None))
    assert dict(case.problem.settings())["window"] < case.problem.keys
    assert np.array_equal(run_model(case, tail)["out"], run_model(case)["out"])


def test_saved_tensors_get_a_match_from_generated_cases():
    saved = recipe_holding(build_case(TINY))
    assert [cause.id for cause in diagnosed(FAULTS["no-scale"], saved).causes] == ["no-scale"]


def test_a_fault_is_matched_in_a_kernel_with_another_lse_base():
    runner = ModelRunner(FAULTS["lse-without-sum"]._replace(beside=FAULTS["lse-in-base-two"]))
    runner.capabilities = runner.capabilities.override({}, {"lse_base": "2"})
    trial = run_trial(runner, replace(TINY, conventions=runner.capabilities.conventions))
    assert [cause.id for cause in diagnose(runner, [trial]).causes] == ["lse-without-sum"]


@pytest.mark.parametrize(
    ("stage", "change", "text"),
    [
        ("scale", lambda scale, at: 1.3 * scale, "the logits are 1.3 times the right ones"),
        (
            "v",
            lambda v, at: v[at.keys // 2 * 2],
            "V, the key's index is rounded down to a multiple",
        ),
        ("copies", lambda copies, at: copies * (at.keys != 0), "it leaves out the first key"),
    ],
)
def test_a_fault_that_has_no_model_of_its_own_is_matched_by_a_variant(stage, change, text):
    fault = changed(stage, change)
    (cause,) = diagnosed(fault, TINY).causes
    assert text in cause.text
    other = replace(RECIPE, grad_values=None)
    assert still_explain(evidence_of(run_trial(ModelRunner(fault), other)), (cause,)) == (cause,)
    assert not still_explain(
        evidence_of(run_trial(ModelRunner(FAULTS["no-scale"]), other)), (cause,)
    )


def test_a_scale_of_dv_is_not_the_default_although_the_failure_has_no_rope_channels():
    fault = changed("scale", lambda scale, at: at.problem.value_dim**-0.5)
    recipe = replace(fixed_recipe("mla-decode").opting(rope_dim=None), group=2, scale=0.4)
    assert recipe.head_dim == recipe.value_dim
    assert [cause.id for cause in diagnosed(fault, recipe).causes] == ["scale-of-value-dim"]


def diagnosis_of_variant(op, text, recipe):
    namesakes = (fault for kind in KINDS for fault in kind() if fault.cause.text == text)
    fault = max(namesakes, key=lambda fault: op in fault.ops or not fault.needs)
    return [cause.text for cause in diagnosed(fault, recipe).causes]


LINES = replace(fixed_recipe("vertical-slash"), group=2, block_size=16).opting(
    columns=32, diagonals=4
)


SPECIAL = {
    "vertical-slash": LINES,
    "sparse-mla": replace(fixed_recipe("sparse-mla"), picks=5).stored(width=5),
    "merge": replace(fixed_recipe("merge"), group=2).opting(parts=4),
    "topk": fixed_recipe("topk").opting(scores="ties", top_k=8),
}


def test_a_crowded_tie_of_wordings_gives_the_plainest():
    """With so few sequences, a slip in a tile of any size reads the first one's columns."""
    text = "in reading the columns, the sequence's index is always 0"
    several = replace(LINES, q_lens=(96, 96), k_lens=(96, 96))
    assert diagnosis_of_variant("vertical-slash", text, several) == [text]


@pytest.mark.parametrize(
    ("op", "text"),
    [
        ("merge", "the denominator is rescaled after a part is added, not before"),
        ("merge", "the merge leaves out the last part"),
        ("indexer", "it leaves out keys past the last whole tile of 16 of a range"),
        ("pooling", "a tile's maximum leaves out every second token"),
        ("dsa", "a vector's largest size leaves out channels from 16 on"),
        ("nsa", "the accumulator holds only the last block"),
        ("nsa", "the LSE adds a natural logarithm to a maximum in base 2"),
        ("nsa", "in reading q, a row's stride lacks the count of heads"),
        ("vertical-slash", "it leaves out a column just after a diagonal's tile"),
        ("decode", "a split leaves out its last slot"),
        ("decode", "in each split, the LSE adds a base-2 logarithm to a natural maximum"),
        ("mla-decode", "the rope channels' product lacks the scale"),
        ("sparse-mla", "slots past a list's end hold id 0, up to a tile of 32"),
        ("pooling", "every token of a tile is divided by the first one's denominator"),
        ("dsa", "values keep 2 of fp8's 3 mantissa bits"),
        ("indexer", "a product after the ReLU is squared"),
        ("pooling", "in reading the 1D map, the column's index is one too high"),
        ("topk", "of the scores that tie, only one is ever taken"),
        ("decode", "a split takes in the next one's first key"),
        ("nsa", "in both sums, a term decays without the scale"),
        (
            "merge",
            "in reading a part's LSE, for the last part alone, the tokens are reversed",
        ),
        ("nsa-full", "in the swa branch, the scale is not applied"),
        ("pooling", "the pooled map is 0 for the query's own block, which still counts"),
        ("merge", "for the last part alone, a term of the numerator is a power of 2, not of e"),
        ("mask1d", "in reading the block mask, a row's stride is a column's"),
        ("nsa", "V is 0 for the key at the query's position, which still counts"),
        ("mla-decode", "in reading q, for the rope channels alone, head 0 stands for all"),
        (
            "topk",
            "it takes the first k columns that reach the threshold, so ties push out better ones",
        ),
    ],
)
def test_a_variant_of_each_kind_is_told_from_the_others(op, text):
    recipe = replace(SPECIAL.get(op, fixed_recipe(op)), grad_values=None)
    assert text in diagnosis_of_variant(op, text, replace(recipe, group=min(recipe.group, 2)))


def test_joined_sequences_do_not_tie_with_faults_that_change_no_tensor_either():
    recipe = replace(fixed_recipe("dense"), q_lens=(9, 7), k_lens=(9, 7), grad_values=None)
    text = "the packed sequences are taken for one"
    assert diagnosis_of_variant("dense", text, recipe.stored(layout="packed")) == [text]
