"""What the plan holds, read off its recipes, and what a run makes of refusals."""

import functools
import itertools
from dataclasses import replace

import numpy as np
import pytest

from sparsecheck import Domain
from sparsecheck.oracle import evaluate
from sparsecheck.properties.planning.examination import Examination
from sparsecheck.properties.planning.packing import owed_by
from sparsecheck.properties.planning.schedule import race_case, share_of, whole_plan
from sparsecheck.recipes.build import build_case
from sparsecheck.recipes.domain import STORED_KEYS, compile_key
from sparsecheck.recipes.kernel import Capabilities, Launch
from sparsecheck.recipes.keys import KEYS
from sparsecheck.recipes.operator_domains import varies
from sparsecheck.spec.profiles import PROFILES, Shard
from sparsecheck.spec.verdict import Backend, Result, Status
from support import CAPABILITIES_BY_OP, OUR_CAPABILITIES

# Pairs that no case can have, or in which one value has nothing to act on.
IMPOSSIBLE = (
    "empty_sequences=true",
    "blocks_as=mask",
    "page_order=shuffled",
    "lookahead=",
    "blocks=none",
    *(f"cache={kind} with page_size" for kind in ("none", "right", "left")),
    "cache=none with slack",
    "cache=none with page_layout",
    "sequences=1 with queries=mixed",
)
TINY = {"head_dim": 16, "value_dim": "same", "group": "1,2", "kv_heads": 1, "block_size": 16}
TINY |= {"width": 4, "sequences": 1, "length": "1..70", "values": "normal", "grad_values": "normal"}


def recipes_of(capabilities, device="cpu"):
    return [planned.recipe for planned in whole_plan(capabilities, device)]


@pytest.mark.parametrize("op", CAPABILITIES_BY_OP)
def test_the_plan_has_every_named_value_in_few_cases_and_compiles(op):
    capabilities = CAPABILITIES_BY_OP[op]
    recipes, domain = recipes_of(capabilities), capabilities.forward
    assert not any(map(capabilities.violations, recipes))
    for key in (key for key in STORED_KEYS if varies(op, key)):
        named = {value for value in domain[key] if type(value) is not int}
        named -= set() if capabilities.backward else {"grad"}
        if key != "grad_values" or capabilities.backward:
            assert named <= {recipe.value_of(key) for recipe in recipes}, key
    assert len(recipes) <= (300 if op == "attention" else 90)
    assert len({compile_key(domain, recipe) for recipe in recipes}) <= 7
    met = {owed for planned in whole_plan(capabilities, "cpu") for owed in planned.owed}
    left = [str(owed) for owed in owed_by(capabilities) if owed not in met]
    if op == "attention":  # a cache and fp8 have no gradients; test_features has those pairs
        left = [text for text in left if "grad_lse=true" not in text and text != "page_size=1"]
    assert [text for text in left if not any(words in text for words in IMPOSSIBLE)] == []


def test_every_pair_of_features_is_met_with_gradients_on_ordinary_values():
    ordinary = [
        r
        for r in recipes_of(OUR_CAPABILITIES)
        if r.grad_values == "normal"
        and r.values not in KEYS["values"].extremes
        and max(r.k_lens) > 1
    ]
    keys = "dtype", "layout", "counts", "causal", "pad", "order", "holes", "dead_memory", "strided"
    for one, other in itertools.combinations((*keys, "reused", "duplicates", "empty_rows"), 2):
        pairs = set(
            itertools.product(OUR_CAPABILITIES.forward[one], OUR_CAPABILITIES.forward[other])
        )
        assert pairs == {(r.value_of(one), r.value_of(other)) for r in ordinary}, (one, other)


def test_each_count_passes_every_power_of_two_and_reaches_its_bounds():
    recipes = [r for r in recipes_of(Capabilities(Domain(), Domain())) if r.grad_values]
    full = [r for r in recipes if r.picks == r.encoding.width <= r.choices and not r.varied_picks]
    for sizes, largest in (
        ({r.group for r in recipes}, 32),
        ({r.kv_heads for r in recipes}, 9),
        ({len(r.k_lens) for r in recipes}, 33),
        ({r.picks for r in full}, 33),
    ):
        assert (min(sizes), max(sizes)) == (1, largest)
        assert {(size - 1).bit_length() for size in sizes} == set(
            range((largest - 1).bit_length() + 1)
        )
    assert {1, 129, 257, 513, 1025, 2049, 4224} <= {max(r.k_lens) for r in recipes}
    assert {16, 256} < {r.head_dim for r in recipes}
    assert any(r.head_dim & (r.head_dim - 1) for r in recipes)
    assert {r.block_size for r in recipes} == {16, 32, 64, 128}
    assert {16, 24, 256} <= {r.value_dim for r in recipes if r.value_dim != r.head_dim}
    assert max(r.choices for r in recipes) == 4224 // 16
    assert max(r.picks * r.block_size for r in full) == 4224


@pytest.mark.parametrize("op", ["nsa", "mask2d", "decode", "sparse-mla"])
def test_the_longest_case_selects_its_last_key_on_one_head(op):
    longest = [r for r in recipes_of(CAPABILITIES_BY_OP[op]) if max(r.k_lens) == 4224]
    assert len(longest) >= 2  # in each layout or cache
    for recipe in longest:
        assert (recipe.group, recipe.kv_heads) == (1, 1)
        case = build_case(replace(recipe, grad_values=None))
        last = list(case.problem.sequences())[-1]
        assert last.blocks(recipe.grain)[-1] in case.selection.indices[-1, 0]


@pytest.mark.parametrize("scale", ["default", "default,positive"])
def test_sharp_logits_meet_a_scale_that_is_no_power_of_two_in_each_dtype(scale):
    domain = Domain(head_dim="64,128", scale=scale)
    sharp = [
        r for r in recipes_of(Capabilities(domain, domain)) if r.values == "sharp" and r.grad_values
    ]
    assert {r.dtype for r in sharp if r.effective_scale != 1 / 8} == {"float16", "bfloat16"}


def test_a_narrower_backward_leaves_the_rest_to_the_forward():
    capabilities = Capabilities(Domain(**TINY, queries="same,one"), Domain(**TINY))
    decoding = [r for r in recipes_of(capabilities) if r.q_lens[0] == 1 < r.k_lens[0]]
    assert decoding
    assert {recipe.grad_values for recipe in decoding} == {None}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_low_logits_meet_a_window_alone_and_the_least_cap(device):
    features = {"window": "none,1,2,7,17,200", "softcap": "none,30,50", "sinks": "all"}
    recipes = recipes_of(Capabilities(Domain(op="dense", **features), None), device)
    met = {(r.values, *map(r.option, features)) for r in recipes if max(r.q_lens) > 256}
    assert ("very-negative", 7, None, None) in met
    assert any((r.values, r.option("softcap")) == ("bottomless", 30) for r in recipes)


def test_a_window_begins_at_the_last_key_of_a_tile():
    domain = Domain(op="dense", window="none,7,100", queries="same,fewer,one", length="1..300")
    recipes = recipes_of(Capabilities(domain, None))
    assert ((1,), (227,), 100) in {(r.q_lens, r.k_lens, r.option("window")) for r in recipes}


def test_only_a_gpu_owes_a_race():
    launches = {
        d: max(p.launches for p in whole_plan(OUR_CAPABILITIES, d)) for d in ("cpu", "cuda")
    }
    assert launches == {"cpu": 1, "cuda": 100}


def test_a_race_has_heads_of_the_usual_size_even_if_they_need_no_compile():
    recipe = race_case(Capabilities(Domain(head_dim="8..256:8", static="dtype"), None)).recipe
    assert (recipe.head_dim, recipe.value_dim) == (64, 64)


def test_the_shards_add_up_to_the_plan():
    plan = whole_plan(OUR_CAPABILITIES, "cpu")
    shares = [share_of(plan, OUR_CAPABILITIES, Shard(number, 3)) for number in (1, 2, 3)]
    assert all(shares)
    assert sorted(map(repr, itertools.chain(*shares))) == sorted(map(repr, plan))


class Exact:
    """The oracle as a kernel, except where `behave` gives something else."""

    device = "cpu"

    def __init__(self, behave=lambda case: None, flags=None, **choices):
        domain = Domain(**TINY | choices)
        self.capabilities = Capabilities(domain, domain, declared=False).override(flags or {}, {})
        self._behave = behave

    def launch(self, case, specialisation=None, repeats=None):
        outcome = self._behave(case) or Result(evaluate(case).values)
        return Launch(outcome, Backend("cpu"), "ValueError: not this (at mine.py:7)")


def examined(runner, **settings):
    examination = Examination(runner, **settings)
    return list(examination.planned()), examination.coverage()


def test_a_kernel_that_takes_everything_covers_its_plan():
    trials, coverage = examined(Exact())
    assert {trial.verdict.status for trial in trials} == {Status.PASS}
    assert (coverage.is_whole, coverage.qualified_pass) == (True, "pass")
    assert "length=1..70" in coverage.forward


@pytest.mark.parametrize(
    ("takes", "choices", "flags"),
    [
        (
            lambda c: c.problem.head_dim in (64, 96, 128),
            {"head_dim": "16..256:8"},
            {"head_dim": "64,96,128"},
        ),
        (lambda c: c.problem.head_dim <= 72, {"head_dim": "16..256:8"}, {"head_dim": "16..72:8"}),
        (lambda c: c.problem.group % 8 == 0, {"group": "1..32"}, {"group": "8..32:8"}),
        (
            lambda c: c.selection.width & (c.selection.width - 1) == 0,
            {"width": "1..20"},
            {"width": "1,2,4,8,16"},
        ),
        (lambda c: c.problem.k_lens[0] % 16 == 0, {}, {"ragged": "false"}),
        (lambda c: c.problem.k_lens[0] <= 100, {"length": "1..300"}, {"length": "1..100"}),
        (lambda c: c.problem.dtype == "bfloat16", {}, {"dtype": "bfloat16"}),
        (lambda c: c.problem.grad_out is None, {}, {"backward": "false"}),
        (lambda c: c.problem.grad_out is None or c.problem.group == 1, {}, {"backward.group": "1"}),
        (
            lambda c: c.problem.head_dim == 128 and not c.layout.strided,
            {"head_dim": "16..256:8"},
            {"head_dim": "128", "strided": "false"},
        ),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_refusals_give_the_narrower_domain_and_declaring_it_passes(takes, choices, flags):
    kernel = functools.partial(Exact, lambda case: not takes(case) and Status.REFUSED, **choices)
    coverage = examined(kernel())[1]
    words = coverage.narrower.split()
    assert (set(words[::2]), dict(word.split("=") for word in words[1::2])) == ({"--domain"}, flags)
    assert all("not this (at mine.py:7)" in gap for gap in coverage.gaps)
    assert coverage.unreached
    assert examined(kernel(flags=flags))[1].is_whole


def test_the_rest_of_the_plan_is_run_inside_the_narrower_domain():
    def behave(case):
        return (
            Status.REFUSED
            if case.problem.head_dim != 64
            else case.layout.strided == "grad" and Status.CRASH
        )

    trials = examined(Exact(behave, head_dim="16..256:8"))[0]
    assert Status.CRASH in {trial.verdict.status for trial in trials}


def test_a_tensor_that_could_not_be_judged_needs_another_case():
    runner = Exact(values="bottomless", dtype="bf16")
    trials, coverage = examined(runner)
    assert {trial.verdict.status for trial in trials} == {Status.PASS}
    assert "dk, dq, dv not judged" in coverage.gaps[0]
    assert len(trials) > len(whole_plan(runner.capabilities, "cpu"))


def test_a_long_case_that_times_out_without_a_gpu_is_no_hang():
    trials, coverage = examined(
        Exact(lambda case: case.problem.keys > 900 and Status.HANG, length="1..4224")
    )
    assert [t.verdict.status for t in trials if t.verdict.status is not Status.PASS] == ["not run"]
    assert "too slow without a GPU" in coverage.gaps[0]
    assert "length=4224" in coverage.unreached


def test_every_shard_finds_the_path_without_gradients():
    def behave(case):
        return case.layout.tokens == "packed" and Result({"out": evaluate(case).values["out"]})

    def symptoms(number):
        trials = examined(Exact(behave, layout="batched,packed"), shard=Shard(number, 64))[0]
        return {
            t.symptom
            for t in trials
            if t.recipe.encoding.layout == "packed" and t.recipe.grad_values
        }

    seen = [found for found in map(symptoms, range(1, 8)) if found]
    assert seen
    assert all("no gradients" in found for found in seen)


def test_a_smoke_run_has_no_plan_and_says_so():
    trials, coverage = examined(Exact(), profile=PROFILES["smoke"])
    assert (trials, coverage.qualified_pass) == ([], "pass (smoke)")


def test_a_reused_case_is_launched_after_other_values():
    earlier = []

    class Recording(Exact):
        def launch(self, case, specialisation=None, repeats=None):
            earlier.extend(
                [(repeats.after.attention.q, case.attention.q)] if repeats and repeats.after else []
            )
            return super().launch(case)

    examined(Recording())
    assert earlier
    assert all(a.shape == b.shape and not np.array_equal(a, b) for a, b in earlier)


def plan_of(op="attention", gradients=False, **keys):
    domain = Domain(op=op, **keys)
    return recipes_of(Capabilities(domain, domain if gradients else None))


def pairs_of(recipe):
    return list(zip(recipe.q_lens, recipe.k_lens, strict=True))


@pytest.mark.parametrize("key", ["key_stride=16,32", "window=2,100"])
def test_a_domain_whose_plainest_value_is_an_extreme_keeps_its_plan(key):
    name, values = key.split("=")
    recipes = plan_of(**TINY | {name: values, "head_dim": "16,32", "values": "normal,peaked"})
    assert {r.head_dim for r in recipes} == {16, 32}
    assert {r.values for r in recipes} == {"normal", "peaked"}


def test_queries_and_keys_differ_by_whole_tiles():
    recipes = plan_of(gradients=True, queries="same,fewer,more", causal="true,false")
    gaps = {(r.q_lens[-1] - r.k_lens[-1], r.values) for r in recipes if r.causal and r.grad_values}
    assert min(gaps)[0] <= -128
    assert max(gap for gap, values in gaps if values == "negative") > 256


def test_a_token_that_straddles_two_tiles_of_packed_heads_has_the_first_key_of_a_tile():
    assert any(
        rows % r.group and (k_len - q_len + rows // r.group) % 64 == 0
        for r in plan_of(layout="packed", queries="same,fewer")
        for q_len, k_len in pairs_of(r)
        for rows in range(128, q_len * r.group, 128)
    )


def test_one_query_is_alone_in_its_tile_with_one_kv_head_for_several():
    recipes = plan_of(bias="none,normal")
    assert any(
        r.q_lens[0] == 257 and r.kv_heads == 1 < r.group and r.option("bias") for r in recipes
    )


def test_a_split_batch_decodes_with_and_without_an_empty_cache_before_other_requests():
    recipes = plan_of(layout="packed", cache="paged", queries="same,one", splits="1,4")
    decoding = [r for r in recipes if set(r.q_lens) == {1} and r.splits > 1 and r.k_lens[1:]]
    assert any(0 in r.k_lens[:-1] for r in decoding)
    assert any(0 not in r.k_lens and r.group > 1 for r in decoding)


def test_the_largest_head_is_strided_and_a_cap_meets_logits_far_below_it():
    recipes = plan_of(softcap="none,30")
    assert any(r.head_dim == 256 and r.encoding.strided is True for r in recipes)
    assert any(r.option("softcap") and r.values == "negative" for r in recipes)


def test_a_sliding_bias_hides_the_first_512_keys_of_a_row_that_has_later_ones():
    recipes = [r for r in plan_of(bias="all", causal=False) if r.option("bias") == "sliding"]
    longest = max(recipes, key=lambda recipe: max(recipe.k_lens))
    is_shown = np.isfinite(build_case(longest).problem.inputs()["bias"])
    assert is_shown.any(-1).all()
    assert not is_shown[-1, :, :512].any()


def test_more_near_equal_scores_lie_in_a_row_than_a_buffer_of_candidates_holds():
    recipes = [r for r in plan_of("topk") if r.option("scores") == "near-equal"]
    assert any(max(r.k_lens) > 2**14 and not r.option("window") for r in recipes)


def test_a_cap_hides_no_family_of_values():
    recipes = plan_of(softcap="none,30")
    uncapped = {(r.values, r.dtype) for r in recipes if not r.option("softcap")}
    assert uncapped == {(r.values, r.dtype) for r in recipes}
