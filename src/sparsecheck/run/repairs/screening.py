"""Try edits on the witnesses, the likeliest first, in several workers at once."""

import threading
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress

from sparsecheck.recipes.kernel import KernelRef
from sparsecheck.run.repairs.bench import Bench, Witness
from sparsecheck.run.repairs.ranking import Candidate
from sparsecheck.spec.errors import InputError, UnavailableError


class Screening:
    """`deadline` is on the monotonic clock. It and `least_chance` may be tightened meanwhile."""

    def __init__(
        self, candidates: Sequence[Candidate], witnesses: Sequence[Witness], deadline: float
    ) -> None:
        self.deadline, self.least_chance, self.tried = deadline, 0.0, 0
        self._waiting, self._witnesses = iter(candidates), witnesses
        self._useless: set[int] = set()  # effects that leave the first witness wrong
        self._found: list[Candidate] = []

    def survivors(
        self, bench: Bench, ref: KernelRef, helpers: int
    ) -> Generator[Candidate, None, None]:
        """`bench` is idle while the caller holds one."""
        threads = [threading.Thread(target=self._help, args=[ref]) for _ in range(helpers)]
        try:
            for thread in threads:
                thread.start()
            while self._try_next(bench):
                yield from self._taken()
        finally:
            self.deadline = 0.0
            for thread in filter(threading.Thread.is_alive, threads):
                thread.join()
        yield from self._taken()

    def _taken(self) -> Iterator[Candidate]:
        while self._found:
            self._found.remove(best := max(self._found, key=lambda candidate: candidate.chance))
            yield best

    def _help(self, ref: KernelRef) -> None:
        with suppress(InputError, UnavailableError), closing(Bench(ref)) as bench:
            while self._try_next(bench):
                pass

    def _try_next(self, bench: Bench) -> bool:
        candidate = next(self._waiting, None)
        if (
            not candidate
            or candidate.chance < self.least_chance
            or time.monotonic() > self.deadline
        ):
            return False
        first, *others = self._witnesses
        if candidate.effect not in self._useless:
            self.tried += 1
            if not bench.passes(candidate.edit, first):
                self._useless.add(candidate.effect)
            elif all(bench.passes(candidate.edit, witness) for witness in others):
                self._found.append(candidate)
        return True
