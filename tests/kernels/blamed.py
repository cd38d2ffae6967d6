"""Kernels whose errors are easily laid at the wrong door."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from plain import right

import sparsecheck


def selects_its_device(q, k, v, block_indices, block_size, scale):
    with torch.cuda.device(q.device.index), torch.cuda.device(q.device):
        assert torch.cuda.get_device_capability(q.device) >= (8, 0)
        return right(q, k, v, block_indices, block_size, scale)


def requires_cuda(q, k, v, block_indices, block_size, scale):
    raise RuntimeError("requires CUDA tensors")


def checks_in_an_operator(q, k, v, block_indices, block_size, scale):
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v[..., :8])


def checks_in_an_extension(q, k, v, block_indices, block_size, scale):
    extension = torch._C._nn  # its functions are bound as a pybind module's are
    return extension.upsample_nearest1d(q, [2])


def views_wrongly(q, k, v, block_indices, block_size, scale):
    return q.contiguous().view(
        q.numel() + 1,
    )


def multiplies_wrongly(q, k, v, block_indices, block_size, scale):
    return q @ k[..., :1, :1].expand(-1, -1, 7, 7)


@torch.library.custom_op("blamed::fault", mutates_args=())
def _fault(q: torch.Tensor) -> torch.Tensor:
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


def faults_on_the_device(q, k, v, block_indices, block_size, scale):
    return torch.ops.blamed.fault(q.detach())


def is_killed(q, k, v, block_indices, block_size, scale):
    os.kill(os.getpid(), signal.SIGKILL)


def waits_for_its_compiler(q, k, v, block_indices, block_size, scale):
    subprocess.run([sys.executable, "-c", "import time; time.sleep(60)"], check=True)


def _compile():
    subprocess.run([sys.executable, "-c", "import time; time.sleep(4)"], check=True)


def compiles_in_another_thread(q, k, v, block_indices, block_size, scale):
    with ThreadPoolExecutor() as pool:
        pool.submit(_compile)
    return right(q, k, v, block_indices, block_size, scale)


def is_slow(q, k, v, block_indices, block_size, scale):
    time.sleep(0.4)
    return right(q, k, v, block_indices, block_size, scale)


def hangs_after_compiling(q, k, v, block_indices, block_size, scale):
    _compile()
    time.sleep(60)


@torch.compile(backend="eager", fullgraph=True, dynamic=False)
def _copy(q):
    return 1 * q


def compiles_each_shape(q, k, v, block_indices, block_size, scale):
    return right(_copy(q), k, v, block_indices, block_size, scale)


@sparsecheck.adapter
def fails_in_its_own_backward(case):
    t = case.tensors()
    out, _ = right(t.q, t.k, t.v, t.block_indices, case.block_size, case.scale)
    grad = t.grad_out
    return {"out": out, "dq": grad.workspace}


@sparsecheck.adapter
def always_runs_its_backward(case):
    t = case.tensors()
    out, _ = right(t.q, t.k, t.v, t.block_indices, case.block_size, case.scale)
    return {"out": out, "dq": torch.autograd.grad(out, t.q, t.grad_out)[0]}


def needs_full_lists(q, k, v, block_indices, block_size, scale):
    """It reads a pad as block 0."""
    return right(q, k, v, block_indices.clamp(min=0), block_size, scale)


def needs_whole_tiles(q, k, v, block_indices, block_size, scale):
    assert q.shape[1] % 64 == 0
    return right(q, k, v, block_indices, block_size, scale)
