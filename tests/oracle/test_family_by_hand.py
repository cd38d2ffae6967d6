"""Windows, sinks, latents, lines, the indexer, top-k and full NSA, on numbers simple to check."""

import math
from dataclasses import replace

import numpy as np
import pytest

from sparsecheck import Conventions
from sparsecheck.oracle import evaluate
from sparsecheck.properties.diagnosis.pairs import Pairs
from sparsecheck.properties.judge.pass_rule import compare
from sparsecheck.recipes.build import build_case
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.masks import CAUSAL, Lines
from sparsecheck.spec.precision import PRECISIONS
from sparsecheck.spec.tensors import GRADIENTS, OUTPUTS
from sparsecheck.spec.verdict import Result
from support.frozen import VARIANTS


def case_of(op, tokens, queries=None, *, options=None, extras=None, **fields):
    """With q = 0, so that all weights are equal, and v = 1, 2, 3 ... in its one channel."""
    sizes = {"head_dim": 1, "value_dim": 1, "q_lens": (queries or tokens,), "k_lens": (tokens,)}
    recipe = Recipe(op=op, options=tuple((options or {}).items()), **sizes | fields)
    case = build_case(recipe.stored(layout="packed" if recipe.operator.has_ranges else "batched"))
    given = {name: np.array(values) for name, values in (extras or {}).items()}
    if op == "vertical-slash":
        given = {"masks": (CAUSAL, Lines(**given, size=recipe.block_size))}
    if op == "nsa-full":
        given = {"gates": given}
    if not recipe.operator.has_ranges:
        given |= {"q": 0 * case.attention.q, "v": np.arange(1.0, tokens + 1)[:, None, None]}
    return case.having(**given)


def seen(case, token):
    return np.flatnonzero(Pairs(case.attention).due[token, 0]).tolist()


def test_a_window_counts_the_query_s_own_key_and_follows_its_position():
    case = case_of("dense", 40, 5, options={"window": 3})
    assert [seen(case, 0), seen(case, 4)] == [[33, 34, 35], [37, 38, 39]]
    both_ways = case_of("dense", 40, options={"window": 2, "lookahead": 2}, causal=False)
    assert [seen(both_ways, n) for n in (0, 16, 39)] == [[0, 1, 2], [15, 16, 17, 18], [38, 39]]


def test_a_sink_takes_weight_and_has_no_value():
    sinks = {"options": {"sinks": "zero"}, "extras": {"sinks": [math.log(2)]}}
    case = case_of("dense", 2, 3, **sinks).having(grad_out=np.ones((3, 1, 1)))
    values = evaluate(case).values
    assert values["out"].ravel() == pytest.approx([0, 1 / 3, 3 / 4])
    assert np.exp(values["lse"]).ravel() == pytest.approx([2, 3, 4])
    assert values["dsinks"].item() == pytest.approx(-(2 / 3 * 1 / 3 + 2 / 4 * 3 / 4))


def test_diagonals_show_whole_tiles_that_follow_each_other():
    lines = {"columns": [[[1, 9, 30]]], "diagonals": [[[0, 15, 17]]]}
    case = case_of("vertical-slash", 32, block_size=4, extras=lines)
    # For rows 24 to 27, 17 gives keys 7 to 10. 15 needs key 12, so a whole tile follows.
    assert seen(case, 25) == [1, *range(7, 15), 24, 25]
    # For rows 12 to 15, 17 is out of reach, and 15 is moved up to start at key 0.
    assert seen(case, 12) == [0, 1, 2, 3, 9, 12]
    literal = replace(case, conventions=Conventions(slashes="literal"))
    assert seen(literal, 25) == [1, 8, 9, 10, 25]


def test_the_indexer_weighs_after_the_relu():
    extras = {"weights": [[2.0, -1.0]], "k_scale": [1, 0.5, 1], "starts": [0], "ends": [2]}
    case = case_of("indexer", 3, 1, dtype="fp8", group=2, extras=extras)
    case = case.having(q=np.array([[[1.0], [-3.0]]]), k=np.array([[[2.0]], [[-4.0]], [[1.0]]]))
    assert evaluate(case).values["logits"].ravel().tolist() == [4, -6, -np.inf]


def test_fp8_rounds_as_torch_does_and_saturates():
    torch = pytest.importorskip("torch")
    values = np.concatenate([np.linspace(-448, 448, 7169), np.linspace(-0.05, 0.05, 2001)])
    expected = torch.tensor(values).float().to(torch.float8_e4m3fn).float().numpy()
    assert (PRECISIONS["float8_e4m3fn"].round(values) == expected).all()
    assert PRECISIONS["float8_e4m3fn"].round(np.array([1e4])) == 448


def cut_dots(q, k):
    """Like Hopper's fp8 tensor cores: 32 products at a time, cut to 14 bits of the largest."""
    total = np.zeros((*q.shape[:2], len(k)))
    for start in range(0, k.shape[1], 32):
        terms = q[:, :, None, start : start + 32] * k[:, start : start + 32]
        terms = np.concatenate([terms, total[..., None]], axis=3)
        step = np.ldexp(1.0, np.frexp(abs(terms).max(axis=3, keepdims=True))[1] - 14)
        total = (np.trunc(terms / step) * step).sum(axis=3)
    return total


@pytest.mark.parametrize(
    "values", ["normal", "sharp", "k-offset", "outliers", "rising", "one sign"]
)
def test_an_indexer_may_cut_its_products_but_not_drop_one(values):
    family = "normal" if values == "one sign" else values
    case = build_case(replace(VARIANTS["op=indexer"], head_dim=128, values=family))
    case = (
        case.having(q=abs(case.problem.q), k=abs(case.problem.k)) if values == "one sign" else case
    )
    truth = evaluate(case)

    def is_wrong(q):
        sums = case.problem.weights[:, None] @ cut_dots(q, case.problem.k[:, 0]).clip(0)
        logits = np.where(np.isinf(truth.values["logits"]), -np.inf, sums * case.problem.k_scale)
        return compare(case, Result({"logits": logits}), truth)["logits"].is_wrong

    assert not is_wrong(case.problem.q)
    assert is_wrong(case.problem.q * (np.arange(128) != 77))


@pytest.mark.parametrize(
    ("top_k", "indices", "complaint"),
    [
        (2, [1, 2], ""),
        (2, [4, 1], ""),
        (2, [1, 3], "is 3, which scores -1; 2 is left out, and scores 5"),
        (2, [1, 1], "is 1, which the list names twice"),
        (2, [1, 0], "is 0, which is out of range"),
        (2, [1, 99], "is 99, which is out of range"),
        (2, [1, -1], "is -1, which is padding; 2 is left out, and scores 5"),
        (6, [3, -1, 4, 1, -7, 2], ""),
        (6, [3, -1, 4, 1, 5, 2], "is 5, which is out of range"),
    ],
)
def test_any_valid_choice_passes_and_any_other_is_explained(top_k, indices, complaint):
    extras = {"scores": [[9.0, 7, 5, -1, 5, 9]], "starts": [1], "ends": [5]}
    case = case_of("topk", 6, 1, options={"top_k": top_k}, extras=extras)
    found = compare(case, Result({"indices": np.array([[indices]], float)}))["indices"]
    assert found.is_wrong == bool(complaint)
    assert found.describe("indices").endswith(complaint)


def full_nsa(levels):
    """One query after six blocks of two keys, whose logits are `levels`. It may choose four."""
    gates = {"cmp": [[1.0]], "slc": [[10.0]], "swa": [[100.0]]}
    case = case_of("nsa-full", 12, 1, block_size=2, options={"top_k": 4, "window": 3}, extras=gates)
    return case.having(q=case.problem.q + 1, k=np.repeat(levels, 2)[:, None, None])


def test_full_nsa_forces_three_blocks_and_gates_three_softmaxes():
    values = evaluate(full_nsa([0, 0, math.log(3), 0, 0, 0])).values
    assert values["v_cmp"].ravel().tolist() == [1.5, 3.5, 5.5, 7.5, 9.5, 11.5]
    assert sorted(values["indices"].ravel()) == [0, 2, 4, 5]
    branches = [values[name].item() for name in ("o_cmp", "o_slc", "o_swa")]
    assert branches == pytest.approx([50 / 8, 39 / 6, 11])
    assert values["out"].item() == pytest.approx(50 / 8 + 65 + 1100)


@pytest.mark.parametrize(("lead", "is_near_tie"), [(1e-4, True), (0.5, False)])
def test_a_near_tie_is_no_alarm_and_later_stages_follow_the_kernel_s_choice(lead, is_near_tie):
    case = full_nsa([0, 1, 1 + lead, 0, 0, 0])
    truth, other = evaluate(case), np.array([[[0.0, 1, 4, 5]]])
    out = truth.given({"indices": other}).values["out"]

    def wrong(**tensors):
        return [name for name, c in compare(case, Result(tensors), truth).items() if c.is_wrong]

    assert wrong(indices=other, out=out) == ([] if is_near_tie else ["indices"])
    assert wrong(out=out) == ([] if is_near_tie else ["out"])
    assert wrong(indices=truth.values["indices"], out=out) == ["out"]
    assert wrong(out=out * np.nan) == ["out"]
    assert wrong(indices=np.array([[[1.0, 2, 4, 5]]])) == ["indices"]


@pytest.mark.parametrize(("lead", "undecided"), [(1e-4, 1), (0.5, 0)])
def test_what_a_near_tie_leaves_unjudged_is_counted(lead, undecided):
    case = full_nsa([0, 1, 1 + lead, 0, 0, 0])
    tensors = dict(evaluate(case).values)

    def counts():
        return {n: c.undecided for n, c in compare(case, Result(tensors)).items() if c.undecided}

    assert counts() == {}
    del tensors["indices"]
    assert counts() == dict.fromkeys(("o_slc", "out") * undecided, 1)


@pytest.mark.parametrize("op", ["dense", "sparse-mla", "nsa-full"])
def test_every_gradient_is_the_slope_of_the_output(op):
    case = build_case(VARIANTS[f"op={op}"])
    truth, random = evaluate(case), np.random.default_rng(0)

    def loss(name, step):
        moved = {name: case.problem.inputs()[name] + step}
        if name == "k" and case.operator.is_latent:
            moved["v"] = moved["k"][..., : case.problem.value_dim]
        if name.startswith("g_"):
            moved = {"gates": case.problem.gates | {name.removeprefix("g_"): moved[name]}}
        other = evaluate(case.having(grad_out=None, **moved)).given(truth.values)
        return (other.values["out"] * case.attention.grad_out).sum()

    gradients = [name for name in case.operator.tensors if name in GRADIENTS]
    assert set(gradients) <= set(case.results)
    for name in gradients:
        of, gradient = OUTPUTS[name].gradient_of, truth.values[name]
        gradient = gradient[0] if OUTPUTS[name].rows == "one" else gradient
        step = 1e-6 * random.standard_normal(gradient.shape)
        slope = (loss(of, step) - loss(of, -step)) / 2
        assert slope == pytest.approx((gradient * step).sum(), rel=1e-5), name
