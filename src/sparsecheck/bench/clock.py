"""Time work on a GPU."""

import statistics
from collections.abc import Callable

import torch

Call = Callable[[], object]
_BATCHES = 5
_BATCH_MILLISECONDS = 20.0


def milliseconds(call: Call) -> float:
    """For one call among many in a row, as in a model: a wrapper costs only what the GPU waits."""
    call()  # compiles
    calls = max(2, round(_BATCH_MILLISECONDS / _batch(call, 2)))
    return statistics.median(_batch(call, calls) for _ in range(_BATCHES))


def _batch(call: Call, calls: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()  # keeps the GPU busy while the first timed call is prepared
    start.record()
    for _ in range(calls):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / calls
