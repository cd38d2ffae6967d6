"""Share a machine between lanes, so that none of them changes another's verdict."""

import fcntl
import re
import zlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from sparsecheck.recipes.kernel import ONCE, Launch, Repeats
from sparsecheck.run.workers.isolation import IsolatedRunner
from sparsecheck.spec.case import Case
from sparsecheck.spec.verdict import Status

_SHORT_OF_SOMETHING = re.compile(r"of.memory|alloc_failed|bad_alloc|still compiling", re.IGNORECASE)


def may_be_contention(outcome: object, detail: str) -> bool:
    """Such an outcome counts only if the kernel had the machine to itself."""
    return outcome is Status.HANG or bool(_SHORT_OF_SOMETHING.search(detail))


class GpuTurns:
    """Launches share a GPU, but those that look for a race have it alone. Locks die with a process.

    A race first waits until nothing long is going on, and only then holds up the others.
    """

    def __init__(self, folder: Path, gpu: str) -> None:
        self._stem = folder / f"{zlib.crc32(gpu.encode()):08x}"

    def for_long(self) -> AbstractContextManager[None]:
        """A launch that may compile, or a case whose oracle may use the GPU."""
        return self._held("long", fcntl.LOCK_SH)

    @contextmanager
    def shared(self) -> Iterator[None]:
        with ExitStack() as turn:
            with self._held("gate", fcntl.LOCK_SH):
                turn.enter_context(self._held("launch", fcntl.LOCK_SH))
            yield

    @contextmanager
    def alone(self) -> Iterator[None]:
        with ExitStack() as turn:
            for name in ("long", "gate", "launch"):
                turn.enter_context(self._held(name, fcntl.LOCK_EX))
            yield

    @contextmanager
    def _held(self, name: str, how: int) -> Iterator[None]:
        with self._stem.with_suffix(f".{name}").open("ab") as file:
            fcntl.flock(file, how)
            yield


class SharingRunner:
    """Waiting for a turn is no part of a launch's timeout. `make_room` says if it made any."""

    def __init__(
        self,
        runner: IsolatedRunner,
        turns: GpuTurns,
        make_room: Callable[[], bool] = lambda: False,
    ) -> None:
        self._runner, self.capabilities, self.device = runner, runner.capabilities, runner.device
        self._turns, self._make_room = turns, make_room

    def launch(
        self, case: Case, specialisation: Hashable = None, repeats: Repeats = ONCE
    ) -> Launch:
        with ExitStack() as turn:
            if self.device == "cuda" and repeats.launches > 1:
                turn.enter_context(self._turns.alone())
            elif self.device == "cuda":
                if not self._runner.has_compiled(specialisation):
                    turn.enter_context(self._turns.for_long())
                turn.enter_context(self._turns.shared())
            launch = self._runner.launch(case, specialisation, repeats)
        if may_be_contention(launch.outcome, launch.detail) and self._make_room():
            return self._runner.launch(case, specialisation, repeats)
        return launch
