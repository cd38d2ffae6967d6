"""Features in any combination, against a plain float64 reference that autograd differentiates."""

import functools
import itertools
import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_limits

from sparsecheck import Case, Conventions
from sparsecheck.oracle import evaluate
from sparsecheck.properties.describe import describe_recipe
from sparsecheck.properties.generate.sizes import Effort
from sparsecheck.properties.generate.strategies import draw_recipes
from sparsecheck.recipes.build import build_case
from sparsecheck.recipes.catalogue import OUR_DOMAINS, OUR_MODS, our_conventions
from sparsecheck.recipes.domain import override
from sparsecheck.recipes.kernel import Capabilities
from sparsecheck.spec.axes import PARAMETERS
from sparsecheck.spec.features import MASKS, SCORES
from sparsecheck.spec.lay_out import keys_of, lay_out

SMALL = {"block_size": 16, "head_dim": "3,8", "value_dim": "same,5", "group": "1..3"}
SMALL_MASKS = {"window": "none,7,20", "chunk": "none,12,40"}
SMALL_LATENT = {"block_size": 16, "value_dim": 6, "rope_dim": "none,3", "group": "1..3"}
ANY_SCORES = {"softcap": "none,2", "alibi": "all", "sinks": "all", "grad_lse": "all"}
ANY_FP8 = {"fp8": "none,unscaled,tensor,head,token,2"}
NO_STORAGE = {"cache": "none", "fp8": "none", "append": False}
FEATURES = (*SCORES, *MASKS, "blocks", "variable_blocks", "grad_lse", "fp8", "append", "cache")
CAUSAL_ALIBI = {"causal": True, "alibi": "heads,sequences"}
# For each: how many cases, their conventions, and the keys under which those matter.
SAMPLES = {
    "causal": (30, {}, {"causal": True}),
    "not causal": (15, {}, {"causal": False}),
    "lookahead": (15, {}, {"causal": False, "lookahead": "1,3,17"}),
    "top-left": (15, {"alignment": "top-left"}, {"queries": "fewer,more,mixed"}),
    "first-key": (10, {"alibi_zero": "first-key"}, CAUSAL_ALIBI),
    "first-query": (10, {"alibi_zero": "first-query"}, CAUSAL_ALIBI),
}


@pytest.fixture(autouse=True)
def one_thread():
    """On tensors this small, torch's threads only wait for each other."""
    with threadpool_limits(1):
        yield


def arguments_of(case):
    """As float64 tensors, with the batch's tokens end to end. Absent ones are None."""
    given = dict.fromkeys(PARAMETERS["attention"].names) | lay_out(case)
    is_batched = given["cu_seqlens"] is None
    for name, value in given.items():
        if isinstance(value, np.ndarray):
            axes = PARAMETERS[case.op].tensors.get(name, "")
            is_whole = "Tk" in axes and (given["cache_seqlens"] is not None or value.ndim == 1)
            tensor = torch.tensor(value)
            if tensor.is_floating_point():  # a weight of 0 would not stop a dead key's NaN
                tensor = tensor.double().masked_fill(tensor.isnan(), 0.0)
            has_batch = is_batched and axes.startswith("B ") and not is_whole
            given[name] = tensor.flatten(0, 1) if has_batch else tensor
    return SimpleNamespace(**given)


def stored_keys(x, b, rows, keys):
    """One sequence's k and v as they are meant, and each key's place."""
    place = torch.arange(keys.stop - keys.start)
    if x.left_padded:
        place = place + x.k.shape[1] - len(place)
    at = keys if x.cache_seqlens is None else (b, place)
    if x.block_table is not None:
        at = x.block_table[b, place // x.k.shape[1]], place % x.k.shape[1]

    def read(stored, new, scale):
        values = stored[at]
        if new is not None:
            values = torch.cat([values[: x.cache_seqlens[b]], new[rows]])
        if scale is None or scale.ndim == 1:
            return values if scale is None else values * scale[:, None]
        channels = values.shape[2]
        return values * scale[at][..., torch.arange(channels) // (x.scale_group or channels)]

    k = read(x.k, x.k_new, x.k_scale)
    return k, k[..., : x.value_dim] if x.v is None else read(x.v, x.v_new, x.v_scale), place


def copies(x, b, rows, h, i, j, p, place):
    """[Tq, Hq, Tk]: how many times each key counts."""
    q_len, heads, k_len = h.shape
    size = x.block_size or 1  # without one, an id names a key
    token, block = rows.start + i, place[j] // size

    def own(tensor):
        return h * tensor.shape[1] // heads

    count = torch.ones_like(j)
    if x.causal or x.lookahead:
        count *= j <= p + (0 if x.causal else x.lookahead)
    if x.window:
        count *= j > p - x.window
    if x.chunk:
        count *= j // x.chunk == p // x.chunk
    if x.tree_mask is not None:
        node = j - (k_len - q_len)
        count *= (node < 0) | x.tree_mask[b, i, node.clamp(min=0)]
    if x.key_mask is not None:
        count *= x.key_mask[b, own(x.key_mask), j]
    if x.block_lengths is not None:
        count *= place[j] % size < x.block_lengths[b, block]
    if x.block_mask is not None:
        count *= x.block_mask[b, own(x.block_mask), i // x.query_block, block]
    if x.block_indices is not None:
        ids = x.block_indices
        limit = ids.shape[2] if x.block_counts is None else x.block_counts
        is_used = torch.arange(ids.shape[2]) < torch.as_tensor(limit)[..., None]
        named = (ids.where(is_used, -1)[token, own(ids)] == block[..., None]).sum(dim=3)
        count *= named if x.conventions.duplicates == "twice" else named > 0
    if x.mask_mod:
        count *= x.mask_mod.function(torch.tensor(b), h, i, j)
    return count


def scored(x, logits, b, rows, h, i, j, p, shift):
    if x.softcap:
        logits = x.softcap * torch.tanh(logits / x.softcap)
    if x.score_mod:
        logits = x.score_mod.function(logits, torch.tensor(b), h, i, j)
    if x.alibi_slopes is not None:
        slopes = x.alibi_slopes[b] if x.alibi_slopes.ndim == 2 else x.alibi_slopes
        distances = {"query": -(p - j).abs(), "first-key": j, "first-query": j - shift}
        logits = logits + slopes[h] * distances[x.conventions.alibi_zero if x.causal else "query"]
    return logits if x.bias is None else logits + x.bias[rows.start + i, h, j]


def attend(x, b, rows, keys):
    """The out and LSE of sequence b."""
    q, (k, v, place) = x.q[rows], stored_keys(x, b, rows, keys)
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for each in (k, v))
    i, h, j = torch.meshgrid(*map(torch.arange, (*q.shape[:2], len(k))), indexing="ij")
    stride, shift = x.key_stride or 1, x.query_offset
    if shift is None:
        shift = 0 if x.conventions.alignment == "top-left" else stride * len(k) - len(q)
    p = (shift + i + 1) // stride - 1

    logits = scored(x, x.scale * torch.einsum("ihd,jhd->ihj", q, k), b, rows, h, i, j, p, shift)
    logits = logits + copies(x, b, rows, h, i, j, p, place).double().log()
    sinks = torch.tensor(-math.inf) if x.sinks is None else x.sinks
    logits = torch.cat([logits, sinks.expand(q.shape[:2])[..., None]], dim=2)
    is_empty = (logits == -math.inf).all(dim=2, keepdim=True)
    logits = logits.masked_fill(is_empty, 0.0)  # or its gradients would be NaN
    weights = logits.softmax(dim=2).masked_fill(is_empty, 0.0)[..., :-1]
    # Autograd takes exp(logit - LSE), which loses digits unless both are small.
    top = logits.detach().amax(dim=2, keepdim=True)
    lse = (top + (logits - top).logsumexp(dim=2, keepdim=True)).masked_fill(is_empty, -math.inf)
    return torch.einsum("ihj,jhd->ihd", weights, v), lse[..., 0]


def slices(lengths):
    return [slice(*ends) for ends in itertools.pairwise(np.cumsum([0, *lengths]).tolist())]


def reference(case):
    x = arguments_of(case)
    x.conventions = case.conventions
    names = {"q": "dq", "k": "dkv" if x.v is None else "dk", "v": "dv"}
    names |= {"sinks": "dsinks", "bias": "dbias"}
    leaves = {d: t.requires_grad_() for n, d in names.items() if (t := getattr(x, n)) is not None}
    with torch.set_grad_enabled(x.grad_out is not None):
        spans = zip(slices(case.problem.q_lens), slices(case.problem.k_lens), strict=True)
        results = [attend(x, b, *span) for b, span in enumerate(spans)]
    out, lse = map(torch.cat, zip(*results, strict=True))
    if x.grad_out is None:
        return {"out": out, "lse": lse}
    flows = x.grad_out, torch.zeros_like(lse) if x.grad_lse is None else x.grad_lse
    gradients = torch.autograd.grad((out, lse), list(leaves.values()), flows)
    return {"out": out, "lse": lse, **dict(zip(leaves, gradients, strict=True))}


def assert_agrees(recipe, expected_of=reference):
    case = build_case(recipe)
    found, expected = evaluate(case).values, expected_of(case)
    assert expected.keys() == {name for name in case.results if "appended" not in name}
    for name, tensor in expected.items():
        values = tensor.detach().numpy().reshape(found[name].shape)
        largest = np.abs(values[np.isfinite(values)]).max(initial=1.0)
        message = f"{name} of {describe_recipe(recipe)}"
        np.testing.assert_allclose(
            found[name], values, rtol=0, atol=1e-10 * largest, equal_nan=False, err_msg=message
        )


def draw(op, count, conventions, *, gradients, seed=0, **keys):
    domain = override(OUR_DOMAINS[op], {"length": "1..50"} | keys)
    declared = our_conventions(op).override(conventions)
    capabilities = Capabilities(domain, domain if gradients else None, declared)
    return draw_recipes(capabilities, {}, Effort(rows=200, lists=100), count, seed)


@functools.cache
def sample(name, gradients):
    count, conventions, own = SAMPLES[name]
    keys = SMALL | SMALL_MASKS | OUR_MODS | (NO_STORAGE if gradients else ANY_FP8) | own
    seed = list(SAMPLES).index(name)
    return draw("attention", count, conventions, gradients=gradients, seed=seed, **keys)


@pytest.mark.parametrize("gradients", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("name", SAMPLES)
def test_any_features_agree_with_autograd(name, gradients):
    for recipe in sample(name, gradients):
        assert_agrees(recipe)


def features_in(recipe):
    case = build_case(recipe)
    values = keys_of(case) | {"cache": case.layout.cache}
    values["lookahead"] = case.attention.band.ahead  # a causal case has none
    values["query_offset"] = values["query_offset"] is not None
    return [key for key in FEATURES if values[key]]


def test_the_samples_hold_each_feature_often_and_nearly_every_pair():
    kinds = itertools.product(SAMPLES, (False, True))
    held = [features_in(recipe) for kind in kinds for recipe in sample(*kind)]
    assert [key for key in FEATURES if sum(key in own for own in held) < 10] == []
    pairs = {pair for own in held for pair in itertools.combinations(own, 2)}
    assert len(pairs) >= 0.9 * math.comb(len(FEATURES), 2)  # seven have no meaning


@pytest.mark.parametrize("name", ["top-left", "first-key", "first-query"])
def test_each_convention_changes_many_answers_in_its_sample(name):
    def is_changed(recipe):
        usual = replace(recipe, conventions=our_conventions("attention"))
        return not np.allclose(*(evaluate(build_case(r)).values["lse"] for r in (recipe, usual)))

    assert sum(map(is_changed, sample(name, False))) >= 3


def test_a_latent_has_one_gradient_for_its_keys_and_values():
    recipes = draw("sparse-mla", 24, {}, gradients=True, **SMALL_LATENT, **ANY_SCORES, **OUR_MODS)
    assert all(any(r.option(key) for r in recipes) for key in (*ANY_SCORES, *OUR_MODS, "rope_dim"))
    assert any(recipe.duplicates for recipe in recipes)
    for recipe in recipes:
        assert_agrees(recipe)


def merged(case):
    unit = math.log(2) if case.conventions.lse_base == "2" else 1.0
    given = lay_out(case)
    outs, lses = (torch.tensor(given[name]).double() for name in ("partial_out", "partial_lse"))
    is_empty = lses == float(case.conventions.empty_lse)
    lses = (unit * lses).masked_fill(is_empty, -math.inf)
    parts = (lses.softmax(dim=-1)[..., None] * outs).masked_fill(is_empty[..., None], 0.0)
    return {"out": parts.sum(dim=-2), "lse": lses.logsumexp(dim=-1)}  # the truth is in base e


@pytest.mark.parametrize("empty_lse", ["-inf", "inf"])
@pytest.mark.parametrize("lse_base", ["e", "2"])
def test_parts_merge_by_the_softmax_of_their_lses(lse_base, empty_lse):
    conventions = {"lse_base": lse_base, "empty_lse": empty_lse}
    recipes = draw("merge", 20, conventions, gradients=False, value_dim=5, group="1..3")
    assert any(np.isinf(build_case(r).problem.partial_lse).all(axis=2).any() for r in recipes)
    for recipe in recipes:
        assert_agrees(recipe, merged)


def by_hand(queries, logits, conventions=None, **features):
    """The weights [queries, keys] and the LSE, where every query gives the keys those logits."""
    keys = len(logits)
    q, k, v = torch.ones(queries, 1), torch.tensor(logits).float()[:, None], torch.eye(keys)
    tensors = {"q": q[None, :, None], "k": k[None, :, None], "v": v[None, :, None]}
    case = Case.of("attention", **tensors, scale=1.0, conventions=conventions, **features)
    values = evaluate(case).values
    return values["out"][:, 0], values["lse"][:, 0]


def seen(queries, keys, **features):
    weights, _ = by_hand(queries, [0] * keys, **features)
    return [np.flatnonzero(row).tolist() for row in weights]


def test_a_query_sees_only_its_own_chunk():
    assert seen(3, 5, chunk=3) == [[0, 1, 2], [3], [3, 4]]
    assert seen(3, 5, chunk=3, causal=False) == [[0, 1, 2], [3, 4], [3, 4]]


def test_a_query_sees_its_ancestors_and_all_keys_before_the_tree():
    siblings = torch.tensor([[[1, 0, 0], [1, 1, 0], [1, 0, 1]]])
    assert seen(3, 5, tree_mask=siblings) == [[0, 1, 2], [0, 1, 2, 3], [0, 1, 2, 4]]


def test_a_strided_key_is_seen_from_its_last_token_on():
    assert seen(4, 2, key_stride=2) == [[], [0], [0], [0, 1]]
    assert seen(2, 3, key_stride=2) == [[0, 1], [0, 1, 2]]
    assert seen(3, 3, key_stride=3, query_offset=4) == [[0], [0, 1], [0, 1]]
    assert seen(2, 4, query_offset=1) == [[0, 1], [0, 1, 2]]


def test_a_cap_bends_logits_towards_itself():
    weights, lse = by_hand(1, [-1000, 0, 2], softcap=2)  # they become -2, 0 and 2 tanh 1 = 1.523188
    assert weights[0] == pytest.approx([0.023651, 0.174759, 0.801590], abs=1e-6)
    assert lse == pytest.approx([1.744347], abs=1e-6)


@pytest.mark.parametrize(
    ("zero", "totals"),
    [("query", [1.5, 1.75]), ("first-key", [3, 7]), ("first-query", [1.5, 3.5])],
)
def test_alibi_with_a_slope_of_log_2_halves_the_weight_at_each_step_back(zero, totals):
    slopes = torch.tensor([math.log(2)])
    weights, lse = by_hand(2, [0, 0, 0], Conventions(alibi_zero=zero), alibi_slopes=slopes)
    assert weights == pytest.approx(np.array([[1 / 3, 2 / 3, 0], [1 / 7, 2 / 7, 4 / 7]]))
    assert np.exp(lse) == pytest.approx(totals)


def test_alibi_falls_on_both_sides_of_a_query_that_is_not_causal():
    weights, _ = by_hand(2, [0, 0, 0], causal=False, alibi_slopes=torch.tensor([math.log(2)]))
    assert weights[0] == pytest.approx([1 / 4, 1 / 2, 1 / 4])
