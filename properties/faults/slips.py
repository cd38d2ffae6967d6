"""The ways in which an index, a bound or a value commonly goes wrong, wherever it stands."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sparsecheck.spec.arrays import Flags, Integers
from sparsecheck.spec.precision import PRECISIONS
from sparsecheck.spec.problem import Problem
from sparsecheck.spec.quantized import FP8

KEY_TILES = 16, 32, 64, 128
TILES = 2, 4, 8, *KEY_TILES
LIMITS = *TILES, 256, 512, 1024, 2048, 4096
_SIZES: dict[str, Callable[[Problem], float]] = {
    "the group's size": lambda problem: problem.group,
    "the block size": lambda problem: problem.block_size,
    "D": lambda problem: problem.head_dim,
    "Dv": lambda problem: problem.value_dim,
    "sqrt(D)": lambda problem: problem.head_dim**0.5,
    "the count of parts": lambda problem: problem.settings().get("parts", 1),
}
# Each may size a grid in place of the longest.
_GRID_LENGTHS: dict[str, Callable[[Any], Any]] = {
    "the first sequence's": lambda lengths: lengths[0],
    "the sequences' mean": np.mean,
}


class Axis(NamedTuple):
    """The places along one axis of a tensor. Each field has an entry for each, or one for all."""

    number: Integers  # counted from the start of its sequence, or its group of heads
    extent: Integers | int  # of that sequence or group
    problem: Problem

    @property
    def start(self) -> Integers:
        return np.arange(len(self.number)) - self.number


def index_slips() -> Iterator[tuple[str, Callable[[Any, int], Any]]]:
    """Words, and a function of the right number and the block size."""
    yield "is one too high", lambda x, size: x + 1
    yield "is one too low", lambda x, size: x - 1
    yield "is always 0", lambda x, size: 0 * x
    yield "is halved", lambda x, size: x // 2
    yield "is doubled", lambda x, size: 2 * x
    yield "is a block too high", lambda x, size: x + size
    yield "is a block too low", lambda x, size: x - size
    yield "is rounded down to whole blocks", lambda x, size: x // size * size
    yield "is rounded up to whole blocks", lambda x, size: -(-x // size) * size
    yield "counts from its block's start", lambda x, size: x % size
    yield "is divided by the block size", lambda x, size: x // size
    yield "is multiplied by the block size", lambda x, size: x * size
    yield "is rounded down to a power of two", lambda x, size: np.minimum(x, power_below(x))
    yield "is rounded up to a power of two", lambda x, size: np.where(x > 0, power_above(x), x)
    for dtype in ("float16", "bfloat16"):
        yield f"is rounded to {dtype}", partial(_through, dtype)
    for n in KEY_TILES:
        yield f"is a tile of {n} too high", _with(n, np.add)
        yield f"is a tile of {n} too low", _with(n, np.subtract)
    for n in TILES:
        yield f"is rounded down to a multiple of {n}", _with(n, lambda x, n: x // n * n)
        yield f"is rounded up to a multiple of {n}", _with(n, lambda x, n: -(-x // n) * n)
        yield f"starts tile t at t, not at {n} × t", _with(n, lambda x, n: x // n + x % n)
    for n in LIMITS:
        yield f"wraps at {n}", _with(n, lambda x, n: np.where(x > 0, x % n, x))
        yield f"is capped at {n}", _with(n, np.minimum)


def _with(n: int, slip: Callable[[Any, int], Any]) -> Callable[[Any, int], Any]:
    return lambda x, size: slip(x, n)


def _through(dtype: str, number: Any, size: int) -> Any:
    return (
        PRECISIONS[dtype]
        .round(np.array(number, np.float32, ndmin=1))
        .astype(int)
        .reshape(np.shape(number))
    )


def regions(noun: str) -> Iterator[tuple[str, Callable[[Axis], Flags]]]:
    """The parts of an axis that a wrong bound loses."""
    yield f"every {noun}", lambda a: a.number >= 0
    yield f"the first {noun}", lambda a: a.number == 0
    yield f"the last {noun}", lambda a: a.number == a.extent - 1
    yield f"the last of several {noun}s", lambda a: a.number == np.maximum(a.extent - 1, 1)
    yield f"all but the first {noun}", lambda a: a.number > 0
    yield f"all but the last {noun}", lambda a: a.number < a.extent - 1
    yield f"every second {noun}", lambda a: a.number % 2 == 1
    yield f"the second half of the {noun}s", lambda a: a.number >= a.extent // 2
    yield f"{noun}s past the largest power of two", lambda a: a.number >= power_below(a.extent)
    for n in LIMITS:
        yield f"{noun}s from {n} on", _from(n)
    for n in TILES:
        yield from _ends_of_tiles(noun, n)
    for n in LIMITS[3:] if noun == "key" else ():
        yield f"keys from {n} on that fill no whole tile", partial(_past_tiles, n)
    for rows in KEY_TILES if noun == "token" else ():
        words = f"tokens past the longest sequence's last whole tile of {rows}"
        yield words, partial(_past_the_grid, rows, 0)
        yield f"{words}, but for the first tile", partial(_past_the_grid, rows, 1)
        yield (
            f"tokens past the last whole tile of {rows} (token, head) rows",
            partial(_past_packed_tiles, rows),
        )
    for words, length in _GRID_LENGTHS.items() if noun == "token" else ():
        for rows in (1, *KEY_TILES):
            tiles = f", in tiles of {rows}" * (rows > 1)
            yield f"tokens past {words} length{tiles}", partial(_past_a_length, length, rows)
    if noun == "channel":
        yield "channels from D on", lambda a: a.number >= a.problem.head_dim
        yield "channels from Dv on", lambda a: a.number >= a.problem.value_dim
        yield (
            "channels past D rounded up to a power of two",
            lambda a: a.number >= power_above(a.problem.head_dim),
        )


def tokens_in(rows: int, problem: Problem) -> int:
    """Where a tile holds every head of a group for each of its tokens."""
    return max(1, rows // problem.group)


def _past_packed_tiles(rows: int, tokens: Axis) -> Flags:
    tile = tokens_in(rows, tokens.problem)
    return tokens.number >= tokens.extent // tile * tile


def _past_the_grid(n: int, least: int, tokens: Axis) -> Flags:
    return tokens.number >= max(max(tokens.problem.q_lens) // n, least) * n


def _past_tiles(n: int, keys: Axis) -> Flags:
    return np.asarray(keys.number >= np.maximum(keys.extent // n, 1) * n)


def _alone_in_a_tile(n: int, axis: Axis) -> Flags:
    return np.asarray((axis.number == axis.extent - 1) & (axis.number % n == 0))


def _past_a_length(length: Callable[[Any], Any], n: int, tokens: Axis) -> Flags:
    return np.asarray(tokens.number >= -(-length(tokens.problem.q_lens) // n) * n)


def _from(n: int) -> Callable[[Axis], Flags]:
    return lambda a: a.number >= n


def _ends_of_tiles(noun: str, n: int) -> Iterator[tuple[str, Callable[[Axis], Flags]]]:
    yield f"{noun}s past the last whole tile of {n}", lambda a: a.number >= a.extent // n * n
    if n >= 16:
        yield f"the last {noun} of each {n}", lambda a: a.number % n == n - 1
        yield f"all but the last {noun} of each {n}", lambda a: a.number % n < n - 1
        yield f"the first {noun} of each {n}", lambda a: a.number % n == 0
        yield f"the first tile of {n} {noun}s", lambda a: a.number < n
        yield f"a last tile of {n} that holds a single {noun}", partial(_alone_in_a_tile, n)
        yield f"the last tile of {n} {noun}s", lambda a: a.number >= (a.extent - 1) // n * n
        yield f"all but the last tile of {n} {noun}s", lambda a: a.number < (a.extent - 1) // n * n


def power_below(number: Any) -> Any:
    return 2 ** np.log2(np.clip(number, 1, 2**40)).astype(int)


def power_above(number: Any) -> Any:
    return power_below(2 * number - 1)


def factors() -> Iterator[tuple[str, Callable[[Any], float]]]:
    """Words, and the factor in a problem."""
    yield "has the wrong sign", lambda problem: -1.0
    yield "is 2 times the truth", lambda problem: 2.0
    yield "is 0.5 times the truth", lambda problem: 0.5
    yield "is multiplied by log2(e)", lambda problem: math.log2(math.e)
    yield "is divided by log2(e)", lambda problem: math.log(2)
    yield "is multiplied by the scale once too often", _scale
    yield "lacks the scale", lambda problem: 1 / _scale(problem)
    yield "has D ** -0.5 for the scale", lambda problem: problem.head_dim**-0.5 / _scale(problem)
    yield "has Dv for D in the scale", lambda p: (p.head_dim / max(p.value_dim, 1)) ** 0.5
    for noun, size in _SIZES.items():
        yield f"is multiplied by {noun}", partial(_power, size, 1)
        yield f"is divided by {noun}", partial(_power, size, -1)


def _power(size: Callable[[Problem], float], exponent: int, problem: Problem) -> float:
    return float(max(size(problem), 1)) ** exponent


def distortions(is_power: bool) -> Iterator[tuple[str, Callable[[Any, Problem], Any]]]:
    """Words, and a function of the right value. A power is one of e."""
    yield "is taken for 1", lambda x, problem: np.ones_like(x)
    yield "is taken for 0", lambda x, problem: np.zeros_like(x)
    yield "is one too high", lambda x, problem: x + 1
    yield "is one too low", lambda x, problem: x - 1
    yield "is taken from 1", lambda x, problem: 1 - x
    yield "is inverted", lambda x, problem: 1 / np.asarray(x)
    yield "is squared", lambda x, problem: x * x
    yield "stands under a square root", lambda x, problem: np.sqrt(x)
    yield "loses its sign", lambda x, problem: abs(x)
    yield "is raised to 0 where it is negative", lambda x, problem: np.maximum(x, 0)
    yield "is lowered to 0 where it is positive", lambda x, problem: np.minimum(x, 0)
    yield "is raised to 1 where it is less", lambda x, problem: np.maximum(x, 1)
    yield "is cut to a whole number", lambda x, problem: np.trunc(x)
    yield "is rounded to the inputs' dtype", lambda x, problem: problem.precision.round(x)
    for dtype in ("float16", "bfloat16"):
        yield f"is rounded to {dtype}", partial(_rounded, dtype)
    yield "is rounded to fp8", partial(_rounded, FP8)
    if is_power:
        yield "is a power of 2, not of e", lambda x, problem: x ** math.log(2)
        yield (
            "has log2(e) in its exponent once too often",
            lambda x, problem: x ** (1 / math.log(2)),
        )
        yield "is a sigmoid, not an exponential", lambda x, problem: x / (1 + x)
    else:
        yield "is rounded to the inputs' dtype, in base 2", _rounded_in_base_two
        yield "is replaced by its exponential", lambda x, problem: np.exp(x)
        yield "is replaced by its logarithm", lambda x, problem: np.log(x)


def _rounded(dtype: str, values: Any, problem: Problem) -> Any:
    return PRECISIONS[dtype].round(values)


def _rounded_in_base_two(values: Any, problem: Problem) -> Any:
    return problem.precision.round(values / np.float32(math.log(2))) * np.float32(math.log(2))


def problem_of(at: Any) -> Any:
    """A stage is handed its model, its problem, or something that knows no sizes."""
    return at if isinstance(at, Problem) else getattr(at, "problem", None)


def _scale(problem: Problem) -> float:
    return float(problem.settings().get("scale", problem.head_dim**-0.5))
