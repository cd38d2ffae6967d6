"""How many cases all cores get through: drawn, built, launched, judged and recorded."""

import itertools
import os
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from threading import Barrier, BrokenBarrierError

from sparsecheck.bench.figures import Figure, wrong
from sparsecheck.bench.surroundings import SPAWN, require_gpu
from sparsecheck.properties.generate.sizes import EFFORT
from sparsecheck.properties.generate.specialisations import plan_specialisations
from sparsecheck.properties.generate.strategies import draw_recipes
from sparsecheck.properties.search.trial import Trial, run_trial
from sparsecheck.recipes.kernel import KernelRef, Runner
from sparsecheck.run.results import OutputFolder
from sparsecheck.run.workers.gpus import visible_gpus, worker_slots
from sparsecheck.run.workers.isolation import Sandbox
from sparsecheck.spec.verdict import Status

_GOAL = 6000  # a minute, with 16 cores
_SECONDS = 15.0
_BATCH = 50  # cases drawn at a time. The first batch compiles, and is not timed


def throughput() -> list[Figure]:
    require_gpu()
    gpu, cores = visible_gpus()[:1], len(os.sched_getaffinity(0))
    ref = KernelRef("triton", domain={"length": "1..512"})
    return [cases_a_minute(ref, len(worker_slots(gpu, cores)), _SECONDS)]


def cases_a_minute(ref: KernelRef, workers: int, seconds: float) -> Figure:
    """Each worker takes a specialisation of its own, as under pytest."""
    with (
        tempfile.TemporaryDirectory(prefix="sparsecheck-bench-") as out,
        SPAWN.Manager() as manager,
        ProcessPoolExecutor(workers, SPAWN) as pool,
    ):
        start = manager.Barrier(workers)
        jobs = [pool.submit(_work, ref, n, start, seconds, Path(out)) for n in range(workers)]
        statuses = sum((job.result() for job in jobs), Counter[Status]())
    measure = f"cases with gradients, {workers} workers"
    if others := {str(status): n for status, n in statuses.items() if status is not Status.PASS}:
        return wrong(measure, f"not all passed: {others}")
    rate = 60 * statuses.total() / seconds
    return Figure(measure, f"{rate:,.0f} a minute", "", f"{_GOAL:,}", rate >= _GOAL)


def _work(
    ref: KernelRef, number: int, start: Barrier, seconds: float, out: Path
) -> Counter[Status]:
    os.environ["OMP_NUM_THREADS"] = "1"
    statuses: Counter[Status] = Counter()
    try:
        with Sandbox() as sandbox:
            trials = _trials(sandbox.runner(ref), number)
            folder = OutputFolder(out, seed=0)
            for trial in itertools.islice(trials, _BATCH):
                folder.record(ref, trial)
                statuses[trial.verdict.status] += 1
            del statuses[Status.PASS]  # an untimed case counts only if it fails
            start.wait()
            end = time.monotonic() + seconds
            for trial in itertools.takewhile(lambda _: time.monotonic() < end, trials):
                folder.record(ref, trial)
                statuses[trial.verdict.status] += 1
    except BrokenBarrierError:
        pass  # another worker has failed, and raises the cause
    except BaseException:
        start.abort()
        raise
    return statuses


def _trials(runner: Runner, number: int) -> Iterator[Trial]:
    effort = EFFORT[runner.device]
    plan = plan_specialisations(runner.capabilities.forward, effort, seed=0)
    for seed in itertools.count(1000 * number):
        # The first is the plainest, and the same in every batch.
        _, *recipes = draw_recipes(
            runner.capabilities, plan[number % len(plan)], effort, _BATCH + 1, seed
        )
        yield from (run_trial(runner, recipe) for recipe in recipes)
