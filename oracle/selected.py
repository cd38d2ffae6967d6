"""Attention over a whole problem, one KV head of one sequence at a time."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from sparsecheck.oracle.devices import HOST, Device
from sparsecheck.oracle.head import HeadTruth, Question
from sparsecheck.oracle.head_plan import plan_head
from sparsecheck.oracle.key_sums import Shares
from sparsecheck.oracle.rounding import DRIFT_WEIGHT, accumulation_growth
from sparsecheck.oracle.tiling import Batch, Room
from sparsecheck.oracle.truth import Piece, Truth
from sparsecheck.oracle.widening import key_doubt, least_value_scale
from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.attention import Attention
from sparsecheck.spec.features import Bias
from sparsecheck.spec.portable import on_host
from sparsecheck.spec.precision import Precision
from sparsecheck.spec.sample import Sample
from sparsecheck.spec.styles import Rounding
from sparsecheck.spec.tensors import APPENDED, OUTPUTS
from sparsecheck.spec.threads import in_order

Job = tuple[HeadTruth, tuple[slice, Batch] | None]  # None ends the head


def evaluate_attention(
    problem: Attention,
    rounding: Rounding,
    threads: int,
    *,
    sample: Sample | None = None,
    precision: Precision | None = None,
    k_doubt: Floats | None = None,
    device: Device = HOST,
) -> Truth:
    """out and lse, and with a grad_out the gradient of every input. All of it on the host."""
    shapes = {name: problem.shape_of(name, sample) for name in _results_of(problem)}
    values: dict[str, Floats] = {name: np.empty(shape) for name, shape in shapes.items()}
    sigmas: dict[str, Floats] = {name: np.empty(shape) for name, shape in shapes.items()}
    slope, traits = np.empty(shapes["out"]), [(1.0, 0, 0.0)]
    pieces = attention_in_pieces(
        problem,
        rounding,
        threads,
        sample=sample,
        precision=precision,
        k_doubt=k_doubt,
        device=device,
    )
    for rows, piece in pieces:
        assert rows is not None
        for name, its_values in piece.values.items():
            parts = [(values[name], its_values), (sigmas[name], piece.sigmas[name])]
            for whole, part in parts + [(slope, piece.scale_slope)] * (name == "out"):
                whole.reshape(math.prod(whole.shape[:2]), *whole.shape[2:])[rows] = on_host(part)
        traits.append(piece.traits)
    return Truth(values, sigmas, slope, *map(max, zip(*traits, strict=True)))


def attention_in_pieces(
    problem: Attention,
    rounding: Rounding,
    threads: int,
    *,
    sample: Sample | None = None,
    precision: Precision | None = None,
    k_doubt: Floats | None = None,
    device: Device = HOST,
) -> Iterator[Piece]:
    """Every row of every result once, so that nothing need hold them all."""
    names = _results_of(problem)
    by_query = (n for n in names if OUTPUTS[n].rows != "keys" and n not in APPENDED)
    question = Question(
        *(problem, rounding, sample, precision or problem.precision),
        k_doubt=key_doubt(problem) if k_doubt is None else k_doubt,
        v_scale=least_value_scale(problem),
        device=device,
        columns={name: problem.shape_of(name)[2:] for name in by_query},
    )
    of_sinks = np.zeros((2, problem.queries * problem.heads * ("dsinks" in names)))
    with device.borrowed():
        for rows, truth in _of_heads(question, threads):
            if "dsinks" in truth.values:  # each row's term
                of_sinks[:, rows] = [on_host(x.pop("dsinks")) for x in (truth.values, truth.sigmas)]
            yield Piece(rows, truth)
    if "dsinks" in names:
        terms, sigmas = of_sinks.reshape(2, -1, problem.heads)
        yield _whole("dsinks", *_summed_over_rows(terms, sigmas, question.precision))
    for name in APPENDED if problem.appends else ():
        new = problem.inputs()[name.replace("appended", "new")].astype(np.float64)
        by_row = new.reshape(-1, new.shape[2])
        yield _whole(name, by_row, np.zeros(by_row.shape))


def _results_of(problem: Attention) -> list[str]:
    names = ["out", "lse"]
    if problem.grad_out is not None:
        names += ["dq", "dkv"] if problem.v_in_k else ["dq", "dk", "dv"]
        names += ["dsinks"] if problem.sinks is not None else []
        names += ["dbias"] if problem.score(Bias) else []
    return [*names, *APPENDED] if problem.appends else names


def _of_heads(question: Question, threads: int) -> Iterator[Piece]:
    """Shares are added in one order, so that threads change no bit."""

    problem, device = question.problem, question.device
    channels = problem.head_dim + problem.value_dim
    room = Room(device, channels, channels + sum(question.columns.get("dbias", ())))
    # A GPU takes one batch at a time, and meanwhile the host plans the next heads.
    for_plans, for_tiles = (threads, 1) if device.name else (1, threads)

    def jobs() -> Iterator[Job]:
        heads = itertools.product(problem.sequences(), range(problem.kv_heads))
        for plan in in_order(
            lambda at: plan_head(problem, question.sample, room, *at), heads, for_plans
        ):
            head = HeadTruth(question, plan)
            yield from ((head, batch) for batch in (*plan.batches, None))
            del head  # before the next takes its memory

    def work(job: Job) -> tuple[HeadTruth, Piece | None, Shares | None]:
        head, batch = job
        return (head, *head.rows_of(*batch)) if batch else (head, None, None)

    for head, piece, shares in in_order(work, jobs(), for_tiles):
        head.add(shares)
        del shares
        yield from [piece] if piece else head.rest()
        del head, piece


def _whole(name: str, values: Floats, sigmas: Floats) -> Piece:
    return Piece(np.arange(len(values)), Truth({name: values}, {name: sigmas}, multiplicity=1.0))


def _summed_over_rows(terms: Floats, sigmas: Floats, precision: Precision) -> tuple[Floats, Floats]:
    """[rows, heads] as [heads], with its deviation."""
    total = terms.sum(axis=0)
    variance = (sigmas**2).sum(axis=0) + (precision.roundoff * total) ** 2
    variance += (DRIFT_WEIGHT * np.copysign(sigmas, terms).sum(axis=0)) ** 2
    return total, np.sqrt(variance * accumulation_growth(np.array(len(terms)), precision))
