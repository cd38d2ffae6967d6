"""Judge the kernels of a contest on the very call that is timed, and time those that are right."""

import statistics
from collections.abc import Mapping
from typing import NamedTuple

import torch

from sparsecheck.bench.clock import Call, Replayed, milliseconds
from sparsecheck.bench.contest import Attend, Contest, normal
from sparsecheck.bench.figures import Figure, wrong
from sparsecheck.bench.shapes import LANGUAGES
from sparsecheck.run.assertion import verdict_on

LAUNCHES = 100  # of our kernels, which must agree bit for bit
_ROUNDS = 3


class Timing(NamedTuple):
    milliseconds: float
    rate: float  # TFLOP/s or TB/s
    unreplayed: float | None = None  # milliseconds, with the wrapper's time on the host


def qualified(title: str, contest: Contest) -> tuple[dict[str, Attend], list[Figure]]:
    """The calls that are right, and why each other is left out."""
    case, calls, left_out = contest.case(), {}, []
    for name, entrant in contest.entrants.items():
        try:
            call = Replayed(entrant()) if contest.is_replayed else entrant()
            results = {n: x.clone() for n, x in call().items()}
        except Exception as error:
            if name in LANGUAGES:
                raise
            reason = str(error).strip().partition("\n")[0]
            left_out.append(
                Figure(f"{title}, {name}", f"not run: {type(error).__name__}: {reason}")
            )
            continue
        verdict = verdict_on(case, {n: x[contest.judged] for n, x in results.items()})
        again = (x.equal(results[n]) for _ in range(LAUNCHES) for n, x in call().items())
        if verdict.detail:
            left_out.append(wrong(f"{title}, {name}", verdict.detail))
        elif name in LANGUAGES and not all(again):
            left_out.append(wrong(f"{title}, {name}", "its results do not repeat"))
        else:
            calls[name] = call
    return calls, left_out


def race(title: str, contest: Contest) -> tuple[dict[str, Timing], list[Figure]]:
    calls, left_out = qualified(title, contest)
    plain = _in_turns({n: c.unreplayed for n, c in calls.items() if isinstance(c, Replayed)})
    times = _in_turns(calls).items()
    return {n: Timing(ms, contest.amount / ms / 1e9, plain.get(n)) for n, ms in times}, left_out


def limits() -> tuple[float, float]:
    """TFLOP/s of a large matrix product, and TB/s of a copy, whose reads and writes both count."""
    left, right, source, target = normal(
        (8192, 8192), (8192, 8192), (2**29,), (2**29,), device="cuda", dtype=torch.bfloat16
    )
    times = _in_turns({"product": lambda: left @ right, "copy": lambda: target.copy_(source)})
    return 2 * len(left) ** 3 / times["product"] / 1e9, 2 * source.nbytes / times["copy"] / 1e9


def _in_turns(calls: Mapping[str, Call]) -> dict[str, float]:
    """Since a GPU slows down as it warms."""
    rounds = [[milliseconds(call) for call in calls.values()] for _ in range(_ROUNDS)]
    return dict(zip(calls, map(statistics.median, zip(*rounds, strict=True)), strict=True))
