"""Time work on a GPU."""

import statistics
from collections.abc import Callable
from typing import Generic, TypeVar

import torch

Answer = TypeVar("Answer")
Call = Callable[[], object]
_BATCHES = 5
_BATCH_MILLISECONDS = 100.0  # a GPU at its power limit takes a few tenths of a second to settle


def milliseconds(call: Call) -> float:
    """For one call among many in a row, as in a model: a wrapper costs only what the GPU waits."""
    call()  # compiles
    calls = max(2, round(_BATCH_MILLISECONDS / _batch(call, 2)))
    return statistics.median(_batch(call, calls) for _ in range(_BATCHES))


class Replayed(Generic[Answer]):
    """A call as a CUDA graph, which is how a server runs a step of decoding."""

    def __init__(self, call: Callable[[], Answer]) -> None:
        call()  # compiles
        self.unreplayed, self._graph = call, torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self._answer = call()

    def __call__(self) -> Answer:
        self._graph.replay()
        return self._answer


def _batch(call: Call, calls: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()  # keeps the GPU busy while the first timed call is prepared
    start.record()
    for _ in range(calls):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / calls
