"""Right kernels that fail while any other process has loaded them, as on a crowded machine."""

import os
import signal
import time
from pathlib import Path

import psutil
import torch
from plain import right

ROSTER = Path(os.environ["ROSTER"])
(ROSTER / str(os.getpid())).touch()


def _in_company(trouble):
    def kernel(q, k, v, block_indices, block_size, scale):
        if q.shape[1] > 40 and sum(psutil.pid_exists(int(f.name)) for f in ROSTER.iterdir()) > 1:
            trouble()
        return right(q, k, v, block_indices, block_size, scale)

    return kernel


def _raise(error):
    raise error


runs_out_of_memory = _in_company(lambda: _raise(torch.OutOfMemoryError("CUDA out of memory")))
fails_to_allocate = _in_company(lambda: _raise(RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")))
is_killed = _in_company(lambda: os.kill(os.getpid(), signal.SIGKILL))
is_slow = _in_company(lambda: time.sleep(600))
