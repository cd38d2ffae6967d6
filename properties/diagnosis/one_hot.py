"""Make a kernel reveal which (query, key) pairs enter one of its results.

With q or k at zero, every logit is 0. A one-hot operand then gives each pair a channel of its own.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from sparsecheck.properties.diagnosis.evidence import Evidence
from sparsecheck.properties.diagnosis.experiments import Experiments
from sparsecheck.properties.diagnosis.pairs import Pairs
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.recipes.value_families import LOGIT_STEP
from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.attention import Attention
from sparsecheck.spec.case import Case

MAX_LAUNCHES = 24
_ONE_HOT_OPERAND = {"out": "v", "dq": "k", "dk": "q", "dv": "grad_out"}


def can_be_revealed(recipe: Recipe) -> bool:
    rows = sum(recipe.q_lens) * recipe.group if recipe.grad_values else 0
    channels = min(recipe.head_dim, recipe.value_dim)
    return max(rows, sum(recipe.k_lens)) <= MAX_LAUNCHES * channels


def blank(case: Case, **tensors: Any) -> Case:
    problem = case.attention
    zeros: dict[str, Any] = {"q": np.zeros_like(problem.q), "k": np.zeros_like(problem.k)}
    if problem.v_in_k:
        zeros["k"][..., : problem.value_dim] = tensors.get("v", problem.v)
    if problem.sinks is not None:  # they would outweigh the keys
        zeros["sinks"] = np.full_like(problem.sinks, -LOGIT_STEP)
    return case.having(**zeros | tensors).laid_out(fill=0.0)


def one_hot_cases(case: Case, operand: str) -> list[Case]:
    """Together, their channels number the operand's vectors within one KV head."""
    tokens, heads, channels = getattr(case.attention, operand).shape
    group = heads // case.problem.kv_heads
    number = np.arange(tokens)[:, None] * group + np.arange(heads) % group
    if tokens * group > MAX_LAUNCHES * channels:
        return []
    one_hots = (
        number[..., None] == start + np.arange(channels)
        for start in range(0, tokens * group, channels)
    )
    return [blank(case, **{operand: one_hot.astype(np.float32)}) for one_hot in one_hots]


def times_used(
    experiments: Experiments, evidence: Evidence, pairs: Pairs, name: str
) -> tuple[Floats, Floats] | None:
    """How often each pair enters a tensor [Tq, Hq, Tk], and the zero keys in each row [Tq, Hq].

    None if the results are no whole numbers of pairs, so that the fault lies elsewhere.
    """
    problem, unit = _with_known_terms(pairs, name)
    case = replace(evidence.case, problem=problem)
    results = []
    for probe in one_hot_cases(case, _ONE_HOT_OPERAND[name]):
        tensors = experiments.launch(evidence.recipe, probe)
        if tensors is None or name not in tensors:
            return None
        results.append(tensors)
    if not results:
        return None
    channels = np.concatenate([tensors[name] for tensors in results], axis=2)
    revealed = _by_pair(problem, channels, name)
    with np.errstate(all="ignore"):
        if name == "out":
            totals = _denominators(case, revealed, results[0].get("lse"))
            readings = [(revealed * n[..., None], n * (1 - revealed.sum(axis=2))) for n in totals]
        else:
            # A pair whose term is 0 shows nothing, and is taken to be right.
            times = np.where(np.isfinite(unit) & (unit != 0), revealed / unit, pairs.due)
            readings = [(times, np.zeros(times.shape[:2]))]
    for times, zeros in readings:
        hides_a_weight = name == "out" and ((revealed > 0) & (times < 0.5)).any()
        if _are_whole(times, 0.1) and _are_whole(zeros, 0.5) and not hides_a_weight:
            return times.round(), zeros.round()
    return None


def _with_known_terms(pairs: Pairs, name: str) -> tuple[Attention, Floats]:
    """A problem in which one use of each pair adds the returned amount to the gradient."""
    problem = pairs.problem
    if problem.grad_out is None:
        return problem, np.ones(1)
    signs = np.where(np.arange(len(problem.k)) % 2, -1.0, 1.0)
    exponent = np.clip(np.round(np.log2(4 / abs(problem.scale))), 0, 10)  # clear of underflow
    v, grad_out = np.zeros_like(problem.v), np.zeros_like(problem.grad_out)
    v[..., 0], grad_out[..., 0] = signs[:, None], 2.0**exponent
    with np.errstate(all="ignore"):
        p = 1 / pairs.due.sum(axis=2, keepdims=True)
        ds = p * 2.0**exponent * (signs - p * (pairs.due * signs).sum(axis=2, keepdims=True))
    return replace(problem, v=v, grad_out=grad_out), p if name == "dv" else problem.scale * ds


def _by_pair(problem: Attention, revealed: Floats, name: str) -> Floats:
    queries, keys, group = problem.queries, problem.keys, problem.group
    if name in ("out", "dq"):
        return revealed[..., :keys].astype(np.float64)
    by_key = revealed[..., : queries * group].reshape(keys, problem.kv_heads, queries, group)
    return by_key.transpose(2, 1, 3, 0).reshape(queries, problem.heads, keys).astype(np.float64)


def _denominators(case: Case, weights: Floats, lse: Floats | None) -> Iterator[Floats]:
    """Guesses at how many keys each row counted. Only the LSE shows that all count twice."""
    by_weight = 1 / np.where(weights > 0, weights, np.inf).min(axis=2, initial=np.inf)
    if lse is not None:
        counted = np.exp2(lse) if case.conventions.lse_base == "2" else np.exp(lse)
        yield np.where(by_weight > 0, counted, 0)
    yield by_weight


def _are_whole(values: Floats, tolerance: float) -> bool:
    nearest = values.round()
    return bool(((np.abs(values - nearest) <= tolerance + 0.02 * nearest) & (nearest >= 0)).all())
