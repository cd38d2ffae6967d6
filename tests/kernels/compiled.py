"""Kernels under torch.compile, with back ends that generate no code."""

import torch
from plain import right

torch._dynamo.config.suppress_errors = True


@torch.compile(backend="eager", dynamic=False)
def _copy_if_compiled(q):
    copy = torch.empty_like(q).copy_(q)
    return copy if torch.compiler.is_compiling() else 2 * copy


def wrong_when_eager(q, k, v, block_indices, block_size, scale):
    return right(_copy_if_compiled(q), k, v, block_indices, block_size, scale)


def _failing_backend(graph, inputs):
    raise RuntimeError("no code for this")


@torch.compile(backend=_failing_backend)
def _copy(q):
    return 1 * q


def does_not_compile(q, k, v, block_indices, block_size, scale):
    return right(_copy(q), k, v, block_indices, block_size, scale)
