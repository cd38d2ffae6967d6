"""Attention over a whole problem, one KV head of one sequence at a time."""

import itertools

import numpy as np

from sparsecheck.oracle.head import HeadTruth, Part, Question
from sparsecheck.oracle.logits import FLOAT32_ERROR
from sparsecheck.oracle.rounding import DRIFT_WEIGHT, accumulation_growth
from sparsecheck.oracle.truth import Truth
from sparsecheck.oracle.widening import key_doubt, least_value_scale
from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.attention import Attention
from sparsecheck.spec.features import Bias
from sparsecheck.spec.precision import Precision
from sparsecheck.spec.sample import Sample
from sparsecheck.spec.span import Span
from sparsecheck.spec.styles import Rounding
from sparsecheck.spec.tensors import TENSORS
from sparsecheck.spec.threads import in_order

_BY_KEY = "dk", "dv"


def evaluate_attention(
    problem: Attention,
    rounding: Rounding,
    threads: int,
    *,
    sample: Sample | None = None,
    precision: Precision | None = None,
    k_doubt: Floats | None = None,
) -> Truth:
    """out and lse, and with a grad_out the gradient of every input."""
    widening = key_doubt(problem) if k_doubt is None else k_doubt, least_value_scale(problem)
    question = Question(problem, rounding, sample, precision or problem.precision, *widening)
    names = TENSORS if problem.grad_out is not None else TENSORS[:2]
    shapes = {name: problem.shape_of(name, sample) for name in names}
    if problem.sinks is not None and problem.grad_out is not None:
        shapes["dsinks"] = shapes["lse"]  # each row's term
    if problem.score(Bias) and problem.grad_out is not None:
        shapes["dbias"] = problem.shape_of("dbias")
    values: dict[str, Floats] = {name: np.zeros(shape) for name, shape in shapes.items()}
    sigmas: dict[str, Floats] = {name: np.zeros(shape) for name, shape in shapes.items()}
    values["lse"][:] = -np.inf if problem.sinks is None else problem.sinks  # of a row without keys
    if problem.sinks is not None:
        sigmas["lse"][:] = FLOAT32_ERROR * (1 + abs(values["lse"]))
    if problem.sinks is not None and problem.grad_lse is not None:  # that LSE is the sink itself
        values["dsinks"][:] = problem.grad_lse
        sigmas["dsinks"][:] = sigmas["lse"] * abs(problem.grad_lse)
    slope = np.zeros(shapes["out"])
    heads = list(itertools.product(problem.sequences(), range(problem.kv_heads)))
    # Whole heads leave the threads less to wait for than one head's tiles do.
    for_heads, for_tiles = (threads, 1) if problem.kv_heads >= threads else (1, threads)

    @np.errstate(under="ignore")
    def fill(which: tuple[Span, int]) -> tuple[float, int, float]:
        places = {name: place_of(problem, sample, name, *which) for name in shapes}
        parts = {name: Part(values[name][at], sigmas[name][at]) for name, at in places.items()}
        head = HeadTruth(question, *which)
        head.fill(parts, slope[places["out"]], for_tiles)
        return head.multiplicity, head.most_keys, head.logit_range

    extremes = zip((1.0, 0, 0.0), *in_order(fill, heads, for_heads), strict=True)
    multiplicity, most_keys, logit_range = map(max, extremes)
    if "dsinks" in values:
        terms = values["dsinks"], sigmas["dsinks"]
        values["dsinks"], sigmas["dsinks"] = _summed_over_rows(*terms, question.precision)
    if problem.v_in_k and problem.grad_out is not None:
        for tensors, join in ((values, np.add), (sigmas, np.hypot)):
            tensors["dkv"] = tensors.pop("dk")
            of_values = tensors["dkv"][..., : problem.value_dim]
            join(of_values, tensors.pop("dv"), out=of_values)
    for name in "kv" if problem.appends else ():
        new = problem.inputs()[f"{name}_new"].astype(np.float64)
        values[f"{name}_appended"], sigmas[f"{name}_appended"] = new, np.zeros(new.shape)
    return Truth(values, sigmas, slope, multiplicity, most_keys, logit_range)


def place_of(
    problem: Attention, sample: Sample | None, name: str, span: Span, kv_head: int
) -> tuple[slice, slice | int]:
    """Where one KV head of one sequence lies in a tensor of the truth."""
    tokens = span.keys if name in _BY_KEY else span.queries
    if sample:
        flags = sample.flags(name)
        start = np.count_nonzero(flags[:, :kv_head]) + flags[: tokens.start, kv_head].sum()
        tokens, kv_head = slice(start, start + flags[tokens, kv_head].sum()), 0
    group = slice(kv_head * problem.group, (kv_head + 1) * problem.group)
    return tokens, kv_head if name in _BY_KEY else group


def _summed_over_rows(terms: Floats, sigmas: Floats, precision: Precision) -> tuple[Floats, Floats]:
    """[rows, heads] as [1, heads], with its deviation."""
    total = terms.sum(axis=0, keepdims=True)
    variance = (sigmas**2).sum(axis=0) + (precision.roundoff * total) ** 2
    variance += (DRIFT_WEIGHT * np.copysign(sigmas, terms).sum(axis=0)) ** 2
    return total, np.sqrt(variance * accumulation_growth(len(terms), precision))
