"""States of torch in which a call cannot be judged, and those to leave while one is."""

import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

Answer = TypeVar("Answer")
COMPILED = "a compiled region, counted when it is traced"
CAPTURED = "graph capture; its replays are not seen"


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def obstacle_among(values: Iterable[Any]) -> str:
    if is_capturing():
        return CAPTURED
    if torch._C._get_tracing_state():
        return "torch.jit.trace"
    if torch._C._are_functorch_transforms_active():
        return "a torch.func transform, such as vmap"
    for tensor in (value for value in values if isinstance(value, Tensor)):
        if type(tensor) not in (Tensor, torch.nn.Parameter):
            return f"an argument is a {type(tensor).__name__}"
        if tensor.is_nested or tensor.is_meta:
            return f"an argument is a {'nested' if tensor.is_nested else 'meta'} tensor"
    return ""


def unnoticed(work: Callable[[], Answer]) -> Answer:
    """Out of sight of autograd, autocast, Dynamo, and modes such as selective checkpointing's."""
    if "torch._dynamo" in sys.modules:
        work = torch.compiler.disable(work)
    with (
        torch.no_grad(),
        torch._C._DisableAutocast(),
        torch._C.DisableTorchFunction(),
        _disable_current_modes(),
    ):
        return work()
