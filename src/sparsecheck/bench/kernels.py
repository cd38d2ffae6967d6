"""Our kernels beside their peers. Nothing is timed unless all pass the harness at these shapes."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor

from sparsecheck.bench.figures import Figure, times_faster
from sparsecheck.bench.racing import LAUNCHES, Timing, failed_checks, race
from sparsecheck.bench.shapes import CACHE, GROUP, LANGUAGES, LENGTHS, SMALL_GROUP, recipe_of
from sparsecheck.bench.surroundings import SPAWN, alone, require_gpu, require_packages

_CHECKS_AT_ONCE = 4  # as many as a GPU of 80 GB holds
_DECODE_GOAL = 0.7


def kernels() -> list[Figure]:
    require_gpu()
    require_packages(*LANGUAGES, "fla")
    recipes = [recipe_of("decode", CACHE)] + [
        recipe_of(op, tokens, group)
        for tokens in reversed(LENGTHS)  # the slowest first
        for op, group in (("nsa", GROUP), ("mask2d", GROUP), ("nsa", SMALL_GROUP))
    ]
    with ProcessPoolExecutor(_CHECKS_AT_ONCE, SPAWN) as pool:
        failures = [figure for found in pool.map(failed_checks, recipes) for figure in found]
    passed = Figure(f"{len(recipes)} shapes in both languages", f"pass, {LAUNCHES} launches each")
    return failures or [passed, *alone(_timings)]


def _timings() -> list[Figure]:
    return [*(figure for tokens in LENGTHS for figure in _prefills(tokens)), *_decodes()]


def _prefills(tokens: int) -> Iterator[Figure]:
    from sparsecheck.bench.workloads import mask2d, nsa

    at = f"T={tokens:,}"
    *ours, fla = race(nsa(name, tokens) for name in (*LANGUAGES, "fla"))
    yield from compared(f"NSA forward, {at}", ours, "fla", fla, each=1, better=1.2)
    *ours, fla = race(nsa(name, tokens, backward=True) for name in (*LANGUAGES, "fla"))
    yield from compared(f"NSA forward and backward, {at}", ours, "fla", fla, each=1.3, better=2)
    # fla's time for the padding itself is not counted.
    *ours, fla = race([*(nsa(name, tokens, SMALL_GROUP) for name in LANGUAGES), nsa("fla", tokens)])
    yield from compared(f"NSA forward, group 4, {at}", ours, "fla at 16", fla, better=1.5)
    flexes = (mask2d("flex", tokens, stages) for stages in (2, 3))
    *ours, two, three = race([*(mask2d(name, tokens) for name in LANGUAGES), *flexes])
    yield from compared(f"mask2d forward, {at}", ours, "flex", min(two, three), better=1)


def _decodes() -> Iterator[Figure]:
    from sparsecheck.bench.workloads import copy, decode

    *ours, copying = race([*map(decode, LANGUAGES), copy()])
    peer = f"copy {copying.rate:.2f} TB/s"
    for name, timing in zip(LANGUAGES, ours, strict=True):
        share = timing.rate / copying.rate
        shown = f"{timing.milliseconds:.3g} ms, {timing.rate:.2f} TB/s, {share:.0%}"
        goal = (f"{_DECODE_GOAL:.0%}", share >= _DECODE_GOAL) if timing == min(ours) else ()
        yield Figure(f"decode, {name}", shown, peer, *goal)


def compared(
    title: str,
    ours: Sequence[Timing],
    peer: str,
    theirs: Timing,
    *,
    each: float | None = None,
    better: float,
) -> Iterator[Figure]:
    """The faster language has the higher goal."""
    for name, timing in zip(LANGUAGES, ours, strict=True):
        goal = better if timing == min(ours) else each
        measure = f"{title}, {name} ({timing.rate:.0f} TFLOP/s)"
        yield times_faster(measure, timing.milliseconds, peer, theirs.milliseconds, goal)
