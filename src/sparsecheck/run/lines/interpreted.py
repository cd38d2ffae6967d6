"""Find a Triton kernel's guilty lines, by undoing what they do and launching it again."""

import functools
import time
from collections.abc import Iterator

from sparsecheck.recipes.kernel import KernelRef, Launch, Runner
from sparsecheck.run.lines.failure import BadAccess, Failure, WrongValues
from sparsecheck.run.workers.isolation import Sandbox
from sparsecheck.run.workers.process import WorkerLostError
from sparsecheck.spec.case import Case
from sparsecheck.spec.sites import Event, Site, Undoing
from sparsecheck.spec.verdict import Backend

SECONDS = 20.0
_LEAST_LEFT = 0.5  # seconds; a launch that is cut short costs the worker
_READS = frozenset({Event.STRAY_READ, Event.WILD_READ, Event.NAN_READ})


class Tracing:
    """Launches of one case, in a worker on the CPU. Raises TimeoutError once its time is spent."""

    def __init__(self, sandbox: Sandbox, ref: KernelRef) -> None:
        self._sandbox, self._ref = sandbox, ref
        self._deadline = time.monotonic() + SECONDS

    def lines(self, failure: Failure) -> Iterator[str]:
        return self._of_access(failure) if isinstance(failure, BadAccess) else self._of(failure)

    def _of_access(self, failure: BadAccess) -> Iterator[str]:
        events = {Event.STRAY_WRITE} if failure.symptom else {Event.STRAY_WRITE, Event.WILD_READ}
        # A launch that crashes reports no sites, so they come from the one in which all is undone.
        launch, sites = self._trace(failure, undoing := Undoing(frozenset(events)))
        return self._guilty(failure, undoing, launch, sites)

    def _of(self, found: WrongValues) -> Iterator[str]:
        launch, sites = self._trace(found, Undoing())
        if not sites or not (failure := found.again_in(launch)):
            return
        rounds = [{Event.STRAY_READ, Event.WILD_READ}]
        if not failure.is_finite:  # apart, since undoing a NaN would clear the overflow behind it
            rounds = [{Event.NAN, *_READS}, {Event.INFINITY, Event.WILD_READ}]
        for undoing in (Undoing(frozenset(events)) for events in rounds):
            if any(map(undoing.covers, sites)):
                yield from self._guilty(failure, undoing, self._trace(failure, undoing)[0], sites)

    def _guilty(
        self, failure: Failure, undoing: Undoing, undone: Launch, sites: dict[Site, str]
    ) -> Iterator[str]:
        """Undoing all must cure most of it. Then a site is guilty if sparing it brings any back."""
        least = failure.left_in(undone)
        if least is None or 2 * least > failure.size:
            return
        suspects = [site for site in sites if undoing.covers(site)]
        # A read may only fetch what an earlier line made, so reads are cleared first, backwards.
        # The rest go forwards: a 1 in place of a harmless NaN can hide a later, guilty one.
        reads = [site for site in reversed(suspects) if site.event in _READS]
        for site in [*reads, *(site for site in suspects if site not in reads)]:
            sparing = undoing._replace(spared=undoing.spared | {site})
            left = failure.left_in(self._trace(failure, sparing)[0])
            if left is not None and left > least:
                yield sites[site]
                if site.event in (Event.NAN, Event.INFINITY):
                    return  # later ones may follow from the first
            elif site.event is not Event.WILD_READ:  # by chance it could spoil a later launch
                undoing = sparing

    def _trace(self, failure: Failure, undoing: Undoing) -> tuple[Launch, dict[Site, str]]:
        if (seconds := self._deadline - time.monotonic()) < _LEAST_LEFT:
            raise TimeoutError
        errand = functools.partial(trace, failure.case, undoing)
        try:
            return self._sandbox.run(self._ref, errand, seconds)
        except WorkerLostError as lost:
            return Launch(lost.status, Backend("cpu"), lost.detail), {}


def trace(case: Case, undoing: Undoing, runner: Runner) -> tuple[Launch, dict[Site, str]]:
    """In the worker: one launch, and what each of the kernel's suspect lines did."""
    from sparsecheck.impls.adapter.guards import is_input
    from sparsecheck.impls.emulation.triton_tracing import tracing

    with tracing(undoing, is_input) as sites:
        return runner.launch(case), sites
