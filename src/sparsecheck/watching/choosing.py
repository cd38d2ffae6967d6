"""Choose the calls to judge, so that watching stays under a share of the run's time."""

import itertools
import math
import time
from collections.abc import Hashable

FREE_SHAPES = 8  # so many are judged whatever they cost
_FOR_REPEATS = 0.5  # of the cap; the rest is kept for new shapes


class Chooser:
    def __init__(self, every: int, cap: float, began: float) -> None:
        self.spent = 0.0  # seconds
        self._every, self._cap, self._began = every, cap, began
        self._shapes: set[int] = set()
        self._ticks = itertools.count()
        # For each layer: the tick at which a call of it was last due, and last chosen.
        self._due: dict[Hashable, int] = {}
        self._chosen: dict[Hashable, int] = {}
        self._waiting = 0  # calls that are chosen, and whose cost is still to come
        self._last_cost = 0.0

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._began

    def chooses(self, layer: Hashable, shape: Hashable, step: int, is_busy: bool = False) -> bool:
        """Each layer's first call, then new shapes, and then repeats. The layers take turns."""
        is_new, is_due = hash(shape) not in self._shapes, step % self._every == 0
        tick = next(self._ticks)
        if layer not in self._chosen:
            is_chosen = True
        elif math.isinf(self._cap) or (is_new and len(self._shapes) < FREE_SHAPES):
            is_chosen = is_new or is_due
        else:
            share = self._cap if is_new else _FOR_REPEATS * self._cap
            has_time = not is_busy and self._has_time(share)
            is_chosen = (is_new or is_due) and has_time and self._is_next(layer)
        if is_due or is_chosen:
            self._due[layer] = tick
        if is_chosen:
            self._shapes.add(hash(shape))
            self._chosen[layer] = tick
            self._waiting += 1
        return is_chosen

    def settle(self, seconds: float | None = None) -> None:
        """A chosen call is over. `seconds` are those of judging it, if it came to that."""
        self._waiting -= 1
        self._last_cost = seconds or self._last_cost

    def _has_time(self, share: float) -> bool:
        owed = self.spent + (self._waiting + 1) * self._last_cost
        return owed <= share * (self.elapsed - self.spent)

    def _is_next(self, layer: Hashable) -> bool:
        """No layer that still runs has waited longer."""
        running = (other for other, tick in self._due.items() if tick > self._due[layer])
        return all(self._chosen[other] > self._chosen[layer] for other in running)
