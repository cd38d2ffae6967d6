"""Judge small calls in other processes, while the model goes on.

On a GPU their time would go into launches, which the model would have to wait for.
"""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from queue import SimpleQueue

from torch import Tensor
from torch.utils._pytree import tree_map_only

from sparsecheck.run.workers import wire
from sparsecheck.run.workers.process import WorkerLostError, WorkerProcess
from sparsecheck.spec.errors import InputError
from sparsecheck.spec.threads import spare_threads
from sparsecheck.watching.call import Call, Judgement

_TIMEOUT = 300.0  # seconds
_NICENESS = 10


class Aside:
    def __init__(self) -> None:
        self._workers = [
            WorkerProcess(f"{__name__}:serve", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
            for _ in range(spare_threads())
        ]
        self._idle = SimpleQueue[WorkerProcess]()
        for worker in self._workers:
            self._idle.put(worker)
        self._pool = ThreadPoolExecutor(len(self._workers))  # its threads only wait

    def submit(self, call: Call) -> Future[Judgement]:
        tensors = {name: getattr(call, name) for name in ("given", "results", "flows", "ways")}
        return self._pool.submit(
            self._ask, call._replace(**tree_map_only(Tensor, Tensor.cpu, tensors))
        )

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.stop()

    def _ask(self, call: Call) -> Judgement:
        worker = self._idle.get()
        try:
            judgement: Judgement = worker.ask(call, _TIMEOUT)
        except (WorkerLostError, OSError):
            return call.judged()
        finally:
            self._idle.put(worker)
        return judgement


def serve(connection: Connection) -> None:
    os.nice(_NICENESS)
    while True:
        try:
            wire.send(connection, wire.receive(connection).judged())
        except InputError as error:
            wire.send(connection, error)
