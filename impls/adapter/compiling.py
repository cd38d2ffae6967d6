"""Keep `torch.compile` from running a kernel in eager mode unseen."""

import os
import sys

from sparsecheck.impls.emulation.provenance import note_emulator

_UNLIMITED = 10**6


def insist_on_compiling() -> None:
    """Before each launch, since a kernel's own file may set these when it is imported."""
    if dynamo := sys.modules.get("torch._dynamo"):
        # Our many shapes would use up the limit, and then the compiled code would not be checked.
        dynamo.config.recompile_limit = dynamo.config.accumulated_recompile_limit = _UNLIMITED
        dynamo.config.suppress_errors = False
        if dynamo.config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1":
            note_emulator("torch.compile turned off")
