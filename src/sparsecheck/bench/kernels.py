"""Our kernels beside their peers, their goals and the hardware's limits."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING

from sparsecheck.bench.figures import Figure, times_faster
from sparsecheck.bench.shapes import GROUP, LANGUAGES, LENGTHS, SMALL_GROUP
from sparsecheck.bench.surroundings import alone, require_gpu, require_packages

if TYPE_CHECKING:
    from sparsecheck.bench.contest import Contest
    from sparsecheck.bench.racing import Timing

Timings = Mapping[str, "Timing"]
_COPY_GOAL = 0.8
_MLA_GOALS = {"triton": 0.5, "tilelang": 0.8}


def on_a_gpu(part: Callable[[], list[Figure]]) -> list[Figure]:
    require_gpu()
    require_packages(*LANGUAGES)
    return alone(part)


def selected_attention() -> list[Figure]:
    from sparsecheck.bench.prefills import nsa

    return _prefills(
        ("NSA forward", "fla", 1.6, partial(nsa, group=GROUP)),
        ("NSA with backward", "fla", 2.5, partial(nsa, group=GROUP, backward=True)),
        ("NSA forward, group 4", "FSA", None, partial(nsa, group=SMALL_GROUP)),
    )


def masked_attention() -> list[Figure]:
    from sparsecheck.bench.prefills import mask2d

    return _prefills(
        ("mask2d forward", "flex", 1.2, mask2d),
        ("mask2d with backward", "flex", 1.0, partial(mask2d, backward=True)),
    )


def _prefills(*rows: tuple[str, str, float | None, Callable[..., "Contest"]]) -> list[Figure]:
    """A row has a title, a peer, the faster language's goal, and the contest."""
    from sparsecheck.bench.racing import limits, race

    limit, _ = limits()
    figures = [Figure("A matrix product", f"{limit:.0f} TFLOP/s")]
    for tokens, (name, peer, goal, contest) in itertools.product(LENGTHS, rows):
        title = f"{name}, T={tokens:,}"
        timings, left_out = race(title, contest(tokens, device="cuda"))
        goals = dict.fromkeys(faster_language(timings), goal)
        figures += [*compared(title, timings, limit, peer, goals), *left_out]
    return figures


def sparse_decoding() -> list[Figure]:
    from sparsecheck.bench.decodings import dense, sparse
    from sparsecheck.bench.racing import limits, race

    _, limit = limits()
    ours, left_out = race("decode", sparse("cuda"))
    theirs, more_left_out = race("decode", dense("cuda"))
    figures = [
        Figure("A copy", f"{limit:.2f} TB/s"),
        *compared("decode", ours | theirs, limit, "FA3", {}),
    ]
    for name in faster_language(ours):
        share = ours[name].rate / limit
        measure = f"decode, {name}, as a share of the copy"
        figures.append(
            Figure(measure, f"{share:.0%}", "", f"{_COPY_GOAL:.0%}", share >= _COPY_GOAL)
        )
    return [*figures, *left_out, *more_left_out]


def latent_attention() -> list[Figure]:
    from sparsecheck.bench.latents import decoding, prefill
    from sparsecheck.bench.racing import limits, race

    limit, _ = limits()
    figures = [Figure("A matrix product", f"{limit:.0f} TFLOP/s")]
    for title, contest in (("Sparse prefill", prefill), ("Decoding", decoding)):
        timings, left_out = race(title, contest("cuda"))
        figures += [*compared(title, timings, limit, "FlashMLA", _MLA_GOALS), *left_out]
    return figures


def faster_language(timings: Timings) -> list[str]:
    """Or none, if both were wrong."""
    return sorted(timings.keys() & LANGUAGES, key=timings.__getitem__)[:1]


def compared(
    title: str, timings: Timings, limit: float, peer: str, goals: Mapping[str, float | None]
) -> Iterator[Figure]:
    """Against the fastest entrant whose name starts with `peer`."""
    best = min((t for name, t in timings.items() if name.partition(",")[0] == peer), default=None)
    for name, timing in timings.items():
        host = f"; {timing.unreplayed:.3g} ms without a graph" if timing.unreplayed else ""
        measure = f"{title}, {name} ({timing.rate / limit:.0%} of the limit{host})"
        if best:
            yield times_faster(
                measure, timing.milliseconds, peer, best.milliseconds, goals.get(name)
            )
        else:
            yield Figure(measure, f"{timing.milliseconds:.3g} ms")
