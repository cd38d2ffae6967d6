"""Several lanes, each a process, that work ahead on the batches which a check will ask for."""

import contextlib
import itertools
import tempfile
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path

from sparsecheck.properties.search.lanes import BATCHES_AHEAD, Batch, Lanes, Outcome
from sparsecheck.run.timeline import note
from sparsecheck.run.workers import wire
from sparsecheck.run.workers.gpus import visible_gpus
from sparsecheck.run.workers.isolation import IsolatedRunner
from sparsecheck.run.workers.lane import Post
from sparsecheck.run.workers.process import WorkerProcess
from sparsecheck.run.workers.room import BYTES_FOR_A_LANE, gpus_for
from sparsecheck.run.workers.sharing import GpuTurns, SharingRunner, may_be_contention
from sparsecheck.spec.memory import memory_limit
from sparsecheck.spec.threads import spare_threads
from sparsecheck.spec.verdict import in_brief

_MOST_FAILURES = 64  # waiting to be taken, since each holds its tensors
# Seconds for the lanes to stop their workers. Only a rerun must wait until their memory is free.
_GRACE, _GRACE_BEFORE_A_RERUN = 1.0, 15.0


@dataclass(eq=False)
class _Work:
    batch: Batch
    outcomes: list[Outcome] = field(default_factory=list)
    taken: int = 0
    failures: int = 0
    is_over: bool = False
    trouble: str = ""  # the rest of it must run alone


@dataclass(eq=False)
class _Lane:
    process: WorkerProcess
    is_idle: bool = False  # nor is one that is starting
    work: _Work | None = None


class Crew(Lanes):
    """Lanes start when they are needed. What contention may have caused is run again without them.

    The runner's own launches, such as those of shrinking, take turns with theirs.
    """

    def __init__(
        self, home: IsolatedRunner, jobs: int, timeout: float | None, compile_timeout: float | None
    ) -> None:
        self._locks = tempfile.TemporaryDirectory(prefix="sparsecheck-")
        own_gpu = next((gpu.selector for gpu in visible_gpus()), "")
        super().__init__(SharingRunner(home, self._turns_on(own_gpu), self.dismiss))
        self.jobs, self._terms = jobs, (home.ref, home.device, timeout, compile_timeout)
        self._gpus = gpus_for(jobs, home.device) or [own_gpu]
        self._spare_memory = memory_limit() - jobs * BYTES_FOR_A_LANE[home.device]
        self._lanes: dict[int, _Lane] = {}
        self._work: dict[Batch, _Work] = {}  # begun, and not yet taken in full
        self._compiled: set[Hashable] = set()

    def start(self) -> None:
        for number in (n for n in range(self.jobs) if n not in self._lanes):
            gpu = self._gpus[number % len(self._gpus)]
            own = {"OMP_NUM_THREADS": "1"} | ({"CUDA_VISIBLE_DEVICES": gpu} if gpu else {})
            self._lanes[number] = _Lane(WorkerProcess("sparsecheck.run.workers.lane:serve", **own))
            self._tell(
                self._lanes[number], Post(*self._terms, self._turns_on(gpu), spare_threads())
            )

    def close(self) -> None:
        self._stop_lanes(_GRACE)
        self._locks.cleanup()

    def dismiss(self) -> bool:
        had_lanes = bool(self._lanes)
        self._stop_lanes(_GRACE_BEFORE_A_RERUN)
        self._work = {batch: work for batch, work in self._work.items() if work.is_over}
        return had_lanes

    def _stop_lanes(self, grace: float) -> None:
        for lane in self._lanes.values():
            lane.process.ask_to_stop()
        deadline = time.monotonic() + grace
        for number, lane in list(self._lanes.items()):
            lane.process.stop(max(0, deadline - time.monotonic()))
            del self._lanes[number]

    def done_ahead(self, batch: Batch) -> list[Outcome]:
        work = self._work.get(batch)
        return work.outcomes[work.taken :] if work else []

    def _outcomes(self, batch: Batch, is_enough: Callable[[], bool]) -> Iterator[Outcome]:
        """A batch that had to start again repeats its first outcomes, which are passed over."""
        taken, trouble = 0, ""
        while self.jobs > 1 and not trouble:
            self._deal(batch)
            work = self._work.get(batch) or _Work(batch)
            work.taken = taken  # also of a batch that has started again
            if taken < len(work.outcomes):
                taken = work.taken = taken + 1
                yield work.outcomes[taken - 1]
                self._collect(0)
            elif not work.is_over:
                if is_enough():
                    return
                self._collect(None)
            elif not (trouble := work.trouble):
                return
        self.dismiss()
        for outcome in itertools.islice(super()._outcomes(batch, is_enough), taken, None):
            if trouble and not _is_suspect(outcome):
                self.jobs = max(1, self.jobs // 2)
                note(f"down to {self.jobs} lanes, since this went well alone: {trouble}")
            trouble = ""
            yield outcome

    def _deal(self, awaited: Batch) -> None:
        ahead = itertools.islice(self.upcoming(), BATCHES_AHEAD * self.jobs)
        wanted = dict.fromkeys((awaited, *ahead))
        for batch in self._work.keys() - wanted.keys():
            dropped = self._work.pop(batch)
            for lane in (lane for lane in self._lanes.values() if lane.work is dropped):
                self._tell(lane, None)
        self.start()
        for lane in (lane for lane in self._lanes.values() if lane.is_idle):
            if (
                chosen := self._choose([b for b in wanted if b not in self._work], awaited)
            ) is None:
                return
            lane.is_idle, lane.work = False, self._work.setdefault(chosen, _Work(chosen))
            self._tell(lane, chosen)

    def _choose(self, waiting: list[Batch], awaited: Batch) -> Batch | None:
        """The heaviest start first, in half of the lanes, so that nobody waits for them last."""
        running = [lane.work.batch for lane in self._lanes.values() if lane.work]
        heavy = [batch for batch in running if batch.is_heavy]
        # Once one lane has compiled a specialisation, the others load it from disk.
        compiling = {batch.key for batch in running if not batch.is_heavy} - self._compiled
        to_compile = {batch.key for batch in waiting if not batch.is_heavy} - self._compiled

        def may_start(batch: Batch) -> bool:
            if batch.key in compiling:
                return False
            if not batch.is_heavy:  # a race would only hold its lane until the heavy ones end
                return batch is awaited or not (batch.has_race and heavy)
            fits = not heavy or sum(b.memory for b in (batch, *heavy)) <= self._spare_memory
            return fits and (batch is awaited or batch.key not in to_compile)

        order = [awaited] if awaited in waiting else []
        if sum(work.failures for work in self._work.values()) < _MOST_FAILURES:
            if len(heavy) < self.jobs // 2:
                order += [batch for batch in reversed(waiting) if batch.is_heavy]
            order += waiting
        return next(filter(may_start, order), None)

    def _collect(self, patience: float | None) -> None:
        ready = wait([lane.process.connection for lane in self._lanes.values()], patience)
        for number, lane in list(self._lanes.items()):
            try:
                while lane.process.connection in ready and lane.process.connection.poll():
                    self._hear(number, wire.receive(lane.process.connection))
            except (EOFError, OSError):
                self._lose(number)

    def _hear(self, number: int, outcome: Outcome | None) -> None:
        lane = self._lanes[number]
        if outcome is None:
            note(f"lane {number}: {_account(lane.work) if lane.work else 'ready'}")
            if lane.work:
                lane.work.is_over = True
            lane.is_idle, lane.work = True, None
        elif lane.work and _is_suspect(outcome):
            lane.work.trouble = in_brief(outcome.trial.verdict.detail)
        elif lane.work:
            lane.work.outcomes.append(outcome)
            lane.work.failures += outcome.trial.result is not None
            self._compiled.add(lane.work.batch.key)

    def _lose(self, number: int) -> None:
        """If the cause is ours, running its batch alone raises it."""
        lane = self._lanes.pop(number)
        reason = lane.process.died().detail
        lane.process.stop()
        note(f"lane {number} was lost: {reason}")
        if lane.work:
            lane.work.is_over, lane.work.trouble = True, in_brief(reason)
        else:  # it could not start
            self.jobs = max(1, self.jobs - 1)

    def _tell(self, lane: _Lane, message: object) -> None:
        with contextlib.suppress(OSError):  # its loss is noticed on listening
            wire.send(lane.process.connection, message)

    def _turns_on(self, gpu: str) -> GpuTurns:
        return GpuTurns(Path(self._locks.name), gpu)


def _is_suspect(outcome: Outcome) -> bool:
    return may_be_contention(outcome.trial.verdict.status, outcome.trial.verdict.detail)


def _account(work: _Work) -> str:
    trials = [outcome.trial for outcome in work.outcomes]
    seconds, compiling = sum(t.seconds for t in trials), sum(t.compile_seconds for t in trials)
    launching = sum(outcome.launching for outcome in work.outcomes)
    text = f"{len(trials)} in {seconds:.1f} s, {launching:.1f} s of it launching"
    text += f" and {compiling:.1f} s of that compiling; {work.batch}"
    return f"{text}; to run alone: {work.trouble}" if work.trouble else text
