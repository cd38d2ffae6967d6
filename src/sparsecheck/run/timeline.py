"""Where a check's time goes, written to the file that SPARSECHECK_TIMELINE names, if any."""

import os
import time
from pathlib import Path

from sparsecheck.run.folders import append_line
from sparsecheck.spec.errors import invalid

_BEGAN = time.monotonic()


def note(event: str) -> None:
    if file := os.environ.get("SPARSECHECK_TIMELINE"):
        try:
            append_line(Path(file), f"{time.monotonic() - _BEGAN:7.2f}  {event}")
        except OSError as error:
            raise invalid(
                "SPARSECHECK_TIMELINE", file, f"a writable file ({error.strerror})"
            ) from None
