"""Call a kernel in this process, and name what came of it."""

import re
import traceback
from collections.abc import Hashable
from pathlib import Path

import torch

from sparsecheck.impls.adapter.compiling import insist_on_compiling
from sparsecheck.impls.adapter.guards import BadKernelError
from sparsecheck.impls.adapter.returns import BackwardError
from sparsecheck.impls.emulation import provenance
from sparsecheck.recipes.kernel import ONCE, Capabilities, Kernel, Launch, Repeats
from sparsecheck.spec.case import Case
from sparsecheck.spec.errors import InputError, UnavailableError
from sparsecheck.spec.verdict import Backend, Result, Status

_REFUSALS = ValueError, NotImplementedError, AssertionError
_COMPILE_ERRORS = {"CompilationError", "OutOfResources", "PTXASError", "BackendCompilerFailed"}
_COMPILER_FILES = re.compile(r"tilelang/(engine|cache|contrib)/|triton/compiler/")
_NEEDS_GPU = re.compile(
    r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|active drivers|\.is_cuda|cuda\.is_avail"
    r"|\b(requires?|needs?|expect(s|ed)|must be|only)\b.{0,40}\b(cuda|gpu)\b"
    r"|\b(cuda|gpu)\b.{0,30}\b(required|needed|only|not available)\b|device\.type [!=]= .cuda",
    re.IGNORECASE,
)
_DEVICE_FAULT = re.compile(r"illegal (memory access|instruction)|misaligned address|launch failure")
_NOT_THE_KERNEL_S = re.compile(r"/(torch|triton|tilelang|tvm\w*|numpy)/|/python3\.\d+/\w+\.py$")
_DETAIL_LIMIT = 2000


class DirectRunner:
    """A `Runner` without isolation: a segfault or a hang takes the caller with it."""

    def __init__(self, kernel: Kernel, capabilities: Capabilities, device: str) -> None:
        self._kernel, self.capabilities, self.device = kernel, capabilities, device
        self._device_name = torch.cuda.get_device_name() if device == "cuda" else "cpu"

    def launch(
        self, case: Case, specialisation: Hashable = None, repeats: Repeats = ONCE
    ) -> Launch:
        outcome: Result | Status
        with provenance.recording() as used:
            try:
                insist_on_compiling()
                outcome, detail = self._kernel.run(case, self.device, repeats), ""
            except InputError:
                raise
            except (Exception, SystemExit) as error:
                outcome, detail = classify(error, self.device)
        return Launch(outcome, Backend(self._device_name, used.emulator, used.fallback), detail)


def classify(error: BaseException, device: str) -> tuple[Status, str]:
    in_backward = isinstance(error, BackwardError)
    # Triton's interpreter wraps whatever the kernel raised.
    while type(error).__name__ in ("BackwardError", "InterpreterError") and error.__cause__:
        error = error.__cause__
    if isinstance(error, BadKernelError):
        return Status.WRONG, str(error)
    if isinstance(error, UnavailableError):
        return Status.NOT_RUN, _shortened(str(error))
    if isinstance(error, torch.OutOfMemoryError):
        return Status.NOT_RUN, str(error).partition(". ")[0]
    detail = _describe(error, in_backward)
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
        return Status.NOT_RUN, f"out of memory: {detail}"
    if isinstance(error, ModuleNotFoundError):
        return Status.NOT_RUN, f"{error.name or error} is not installed"
    if device == "cpu" and _NEEDS_GPU.search(detail):
        return Status.NOT_RUN, f"it needs a GPU: {detail}"
    # The forward has taken the input, so training would stop here.
    is_failed_check = in_backward and isinstance(error, AssertionError)
    is_refusal = isinstance(error, _REFUSALS) and not is_failed_check
    return Status.REFUSED if is_refusal or _is_compile_error(error) else Status.CRASH, detail


def _describe(error: BaseException, in_backward: bool) -> str:
    """The exception's type and text, and the kernel's own line that led to it."""
    frames = traceback.extract_tb(error.__traceback__)
    text = _shortened(f"{type(error).__name__}: {str(error).strip()}".strip())
    if not frames:
        return text
    own = (frame for frame in reversed(frames) if not _NOT_THE_KERNEL_S.search(frame.filename))
    frame = next(own, frames[-1])
    place = f"at {Path(frame.filename).name}:{frame.lineno}"
    line = f": {frame.line[:160]}" if frame.line and not frame.line.startswith("raise") else ""
    return f"{text} ({'in the backward, ' * in_backward}{place}{line})"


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
