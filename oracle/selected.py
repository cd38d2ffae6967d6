"""Attention over the selected keys of a whole case, one KV head of one sequence at a time."""

import itertools

import numpy as np

from sparsecheck.oracle.head import HeadTruth, Part
from sparsecheck.oracle.logits import FLOAT32_ERROR
from sparsecheck.oracle.truth import Truth
from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.case import Case
from sparsecheck.spec.operators import TENSORS
from sparsecheck.spec.precision import Precision
from sparsecheck.spec.span import Span
from sparsecheck.spec.threads import in_order

_BY_KEY = "dk", "dv"


def evaluate_attention(
    case: Case, threads: int, precision: Precision | None = None, k_doubt: Floats | None = None
) -> Truth:
    """out and lse. With a grad_out, also dq, dk and dv, and each row's term of dsinks.

    k_doubt: [key tokens, Hkv, D], how far the kernel's own keys may lie from the case's.
    """
    names = TENSORS if case.grad_out is not None else TENSORS[:2]
    shapes = {name: case.judged_shape_of(name) for name in names}
    shapes |= {"dsinks": shapes["lse"]} if "dsinks" in case.results else {}
    values: dict[str, Floats] = {name: np.zeros(shape) for name, shape in shapes.items()}
    sigmas: dict[str, Floats] = {name: np.zeros(shape) for name, shape in shapes.items()}
    values["lse"][:] = case.extras.get("sinks", -np.inf)  # that of a row without keys
    if "sinks" in case.extras:
        sigmas["lse"][:] = FLOAT32_ERROR * (1 + abs(values["lse"]))
    slope = np.zeros(case.judged_shape_of("out"))
    heads = list(itertools.product(case.sequences(), range(case.kv_heads)))
    # Whole heads leave the threads less to wait for than one head's tiles do.
    for_heads, for_tiles = (threads, 1) if case.kv_heads >= threads else (1, threads)

    @np.errstate(under="ignore")
    def fill(which: tuple[Span, int]) -> tuple[float, int, float]:
        places = {name: place_of(case, name, *which) for name in shapes}
        parts = {name: Part(values[name][at], sigmas[name][at]) for name, at in places.items()}
        head = HeadTruth(case, *which, precision or case.precision, k_doubt)
        head.fill(parts, slope[places["out"]], for_tiles)
        return head.multiplicity, head.most_keys, head.logit_range

    extremes = zip((1.0, 0, 0.0), *in_order(fill, heads, for_heads), strict=True)
    multiplicity, most_keys, logit_range = map(max, extremes)
    return Truth(values, sigmas, slope, multiplicity, most_keys, logit_range)


def place_of(case: Case, name: str, span: Span, kv_head: int) -> tuple[slice, slice | int]:
    """Where one KV head of one sequence lies in a tensor of the truth."""
    tokens = span.keys if name in _BY_KEY else span.queries
    if case.sample:
        flags = case.sample.flags(name)
        start = np.count_nonzero(flags[:, :kv_head]) + flags[: tokens.start, kv_head].sum()
        tokens, kv_head = slice(start, start + flags[tokens, kv_head].sum()), 0
    group = slice(kv_head * case.group, (kv_head + 1) * case.group)
    return tokens, kv_head if name in _BY_KEY else group
