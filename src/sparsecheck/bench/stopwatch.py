"""How long a call takes on the host."""

import statistics
import time
from collections.abc import Callable


def median_milliseconds(call: Callable[[], object], times: int) -> float:
    """The median, which a slow first call does not move."""
    taken = []
    for _ in range(times):
        started = time.perf_counter()
        call()
        taken.append(time.perf_counter() - started)
    return 1000 * statistics.median(taken)
