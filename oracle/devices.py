"""Where the oracle's arithmetic runs: in numpy, or in float64 on a GPU."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sparsecheck.spec import sample
from sparsecheck.spec.arrays import BYTES_AT_ONCE
from sparsecheck.spec.attention import Attention
from sparsecheck.spec.features import ScoreFn
from sparsecheck.spec.portable import Array
from sparsecheck.spec.problem import Problem

MEMORY_CAP = 16 * 2**30  # bytes of a GPU, and no more than half of those that are free
_LEAST_PAIRS = 2**19  # of a KV head of a sequence. For fewer, launching costs more than numpy
_LEAST_FOR_TILES = 2**29  # bytes


@dataclass(frozen=True)
class Device:
    name: str | None = None  # as torch spells it. None is numpy
    memory: int = 0  # bytes for the tiles that are worked out together
    is_rough: bool = False  # tolerances are worked out in float32, where that holds them

    @property
    def max_pairs(self) -> int:
        """The visible ones that it judges whole."""
        return sample.MAX_PAIRS if self.name is None else sample.MAX_PAIRS_ON_A_GPU

    @property
    def elements_at_once(self) -> int:
        """Of one result. Fewer would not pay for the calls that compare them."""
        return 2**16 if self.name is None else min(2**24, self.memory // 2**9)

    def put(self, array: Array) -> Array:
        if self.name is None:
            return np.ascontiguousarray(array)
        import torch

        source = torch.from_numpy(np.require(array, requirements="W"))
        there = torch.empty(source.shape, dtype=source.dtype, device=self.name)
        step = max(1, BYTES_AT_ONCE * len(array) // max(1, array.nbytes))
        for part, its_source in zip(there.split(step), source.split(step), strict=True):
            # From pinned memory a copy is several times faster, and nobody waits for it.
            pinned = its_source.new_empty(part.shape, pin_memory=there.is_cuda)
            part.copy_(pinned.copy_(its_source), non_blocking=True)
        return there  # type: ignore[return-value]

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """torch would keep the memory, which kernels in other processes need."""
        if not str(self.name).startswith("cuda"):
            yield
            return
        import torch

        before = torch.cuda.memory_reserved(self.name)
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise MemoryError(f"the oracle ran out of memory on {self.name}") from error
        finally:
            if torch.cuda.memory_reserved(self.name) > before + _LEAST_FOR_TILES:
                torch.cuda.empty_cache()


HOST = Device(is_rough=True)


def device_for(problem: Problem, name: str) -> Device:
    """That GPU, if the problem gains by it and fits. A user's `score_mod` runs on the host."""
    if not name.startswith("cuda") or type(problem) is not Attention or problem.score(ScoreFn):
        return HOST
    pairs = problem.group * np.multiply(problem.q_lens, problem.k_lens)
    if pairs.sum() < _LEAST_PAIRS * max(1, len(pairs)):
        return HOST
    for_tiles = min(MEMORY_CAP, _free_bytes(name) // 2) - _bytes_held(problem)
    return Device(name, for_tiles) if for_tiles >= _LEAST_FOR_TILES else HOST


def _free_bytes(name: str) -> int:
    import torch

    if not torch.cuda.is_available():
        return 0
    unused = torch.cuda.memory_reserved(name) - torch.cuda.memory_allocated(name)
    return torch.cuda.mem_get_info(torch.device(name).index)[0] + unused


def _bytes_held(problem: Attention) -> int:
    """One head's q and dO, its k and v with their gradients' sums, and a few sums for every row."""
    rows, keys = problem.group * max(problem.q_lens), problem.longest
    of_a_head = (problem.head_dim + problem.value_dim) * (4 * rows + 6 * 8 * keys) + 64 * rows
    return of_a_head + 96 * (problem.queries * problem.heads + problem.keys * problem.kv_heads)
