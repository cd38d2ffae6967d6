"""Call a kernel in this process, and name what came of it."""

import re
import traceback
from collections.abc import Hashable
from pathlib import Path

import torch

from sparsecheck.impls.emulation import provenance
from sparsecheck.impls.guards import BadKernelError
from sparsecheck.spec.case import Case
from sparsecheck.spec.errors import InputError, UnavailableError
from sparsecheck.spec.kernel import ONCE, Claims, Kernel, Launch, Repeats
from sparsecheck.spec.verdict import Backend, Result, Status

_REFUSALS = ValueError, NotImplementedError, AssertionError
_COMPILE_ERRORS = {"CompilationError", "OutOfResources", "PTXASError"}
_COMPILER_FILES = re.compile(r"tilelang/(engine|cache|contrib)/|triton/compiler/")
_NEEDS_GPU = re.compile(r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|active drivers")
_DEVICE_FAULT = re.compile(r"illegal (memory access|instruction)|misaligned address|launch failure")
_DETAIL_LIMIT = 2000


class DirectRunner:
    """A `Runner` without isolation: a segfault or a hang takes the caller with it."""

    def __init__(self, kernel: Kernel, claims: Claims, device: str) -> None:
        self._kernel, self.claims, self.device = kernel, claims, device
        self._device_name = torch.cuda.get_device_name() if device == "cuda" else "cpu"

    def launch(self, case: Case, signature: Hashable = None, repeats: Repeats = ONCE) -> Launch:
        outcome: Result | Status
        with provenance.recording() as used:
            try:
                outcome, detail = self._kernel.run(case, self.device, repeats), ""
            except InputError:
                raise
            except (Exception, SystemExit) as error:
                outcome, detail = classify(error, self.device)
        return Launch(outcome, Backend(self._device_name, used.emulator, used.stand_in), detail)


def classify(error: BaseException, device: str) -> tuple[Status, str]:
    while type(error).__name__ == "InterpreterError" and error.__cause__:
        error = error.__cause__  # Triton's interpreter wraps whatever the kernel raised
    if isinstance(error, BadKernelError):
        return Status.WRONG, str(error)
    if isinstance(error, UnavailableError):
        return Status.NOT_RUN, _shortened(str(error))
    if isinstance(error, torch.OutOfMemoryError):
        return Status.NOT_RUN, str(error).partition(". ")[0]
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
        return Status.NOT_RUN, f"out of memory: {describe(error)}"
    if isinstance(error, ModuleNotFoundError):
        return Status.NOT_RUN, f"{error.name or error} is not installed"
    if device == "cpu" and _NEEDS_GPU.search(str(error)):
        return Status.NOT_RUN, f"it needs a GPU: {describe(error)}"
    is_refusal = isinstance(error, _REFUSALS) or _is_compile_error(error)
    return Status.REFUSED if is_refusal else Status.CRASH, describe(error)


def describe(error: BaseException) -> str:
    """The exception's type and text, and the innermost line that raised it."""
    frames = traceback.extract_tb(error.__traceback__)
    place = f" (at {Path(frames[-1].filename).name}:{frames[-1].lineno})" if frames else ""
    return _shortened(f"{type(error).__name__}: {str(error).strip()}") + place


def _is_compile_error(error: BaseException) -> bool:
    if _DEVICE_FAULT.search(str(error)):  # an earlier launch's, which the compiler only ran into
        return False
    if _COMPILE_ERRORS.intersection(kind.__name__ for kind in type(error).__mro__):
        return True
    frames = traceback.extract_tb(error.__traceback__)
    return any(_COMPILER_FILES.search(frame.filename) for frame in frames)


def _shortened(text: str) -> str:
    half = _DETAIL_LIMIT // 2
    return text if len(text) <= _DETAIL_LIMIT else f"{text[:half]} [...] {text[-half:]}"
