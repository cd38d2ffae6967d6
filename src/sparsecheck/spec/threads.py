"""Spread work over the cores, unless other workers are using them."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import TypeVar

Item = TypeVar("Item")
Answer = TypeVar("Answer")
_MOST_THREADS = 4  # more would mostly wait for the interpreter's lock


def spare_threads() -> int:
    """One in an xdist worker, and no more than OMP_NUM_THREADS anywhere."""
    if "PYTEST_XDIST_WORKER" in os.environ:
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    allowed = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(_MOST_THREADS, cores, int(allowed) if allowed.isdecimal() else cores))


def in_order(
    function: Callable[[Item], Answer], items: Iterable[Item], threads: int
) -> Iterator[Answer]:
    """Like `map`. Only a few answers wait at a time, so memory stays bounded."""
    rest = iter(items)
    first = list(islice(rest, 0 if threads == 1 else 2))
    if len(first) < 2:
        yield from map(function, chain(first, rest))
        return
    with ThreadPoolExecutor(threads) as pool:
        waiting: deque[Future[Answer]] = deque()
        for item in chain(first, rest):
            waiting.append(pool.submit(function, item))
            if len(waiting) > 2 * threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
