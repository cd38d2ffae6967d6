"""Call a kernel in this process, and name what came of it."""

from collections.abc import Hashable

import torch

from sparsecheck.impls.adapter.blame import classify
from sparsecheck.impls.adapter.compiling import insist_on_compiling
from sparsecheck.impls.emulation import provenance
from sparsecheck.recipes.kernel import ONCE, Capabilities, Kernel, Launch, Repeats
from sparsecheck.spec.case import Case
from sparsecheck.spec.errors import InputError
from sparsecheck.spec.verdict import Backend, Result, Status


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
