"""The process of one lane. It builds and judges cases, and launches them in a worker of its own."""

import os
import signal
from contextlib import nullcontext
from multiprocessing.connection import Connection
from typing import NamedTuple

from sparsecheck.properties.search.lanes import Batch, outcomes_of
from sparsecheck.recipes.kernel import KernelRef, Runner
from sparsecheck.run.workers import wire
from sparsecheck.run.workers.isolation import Sandbox
from sparsecheck.run.workers.sharing import GpuTurns, SharingRunner, may_be_contention


class Post(NamedTuple):
    ref: KernelRef
    device: str
    timeout: float | None
    compile_timeout: float | None
    turns: GpuTurns
    threads: int  # for a heavy case


def serve(connection: Connection) -> None:
    """Answers a batch with its outcomes. None says that it is idle, or tells it to become so."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    post: Post = wire.receive(connection)
    with Sandbox(post.device, post.timeout, post.compile_timeout) as sandbox:
        runner = SharingRunner(sandbox.runner(post.ref), post.turns)
        while True:
            wire.send(connection, None)
            while (batch := wire.receive(connection)) is None:
                pass
            _run(batch, runner, post, connection)


def _run(batch: Batch, runner: Runner, post: Post, connection: Connection) -> None:
    os.environ["OMP_NUM_THREADS"] = str(post.threads if batch.is_heavy else 1)
    outcomes = outcomes_of(batch, runner)
    while not connection.poll():
        # No lock may be held while sending, for the receiver may be waiting for it.
        with post.turns.for_long() if batch.is_heavy else nullcontext():
            outcome = next(outcomes, None)
        if outcome is None:
            return
        wire.send(connection, outcome)
        if may_be_contention(outcome.trial.verdict.status, outcome.trial.verdict.detail):
            return
