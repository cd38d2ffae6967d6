"""Tell a slow case from one that hangs. A worker marks a file as it compiles, or launches anew."""

import ctypes
import os
import sys
import threading
import time
import traceback
from pathlib import Path

from sparsecheck.recipes.kernel import RELAUNCHED
from sparsecheck.spec.places import is_compiling

_MARK = "heartbeat"  # in the worker's folder
_INTERVAL = 0.5  # seconds


def mark_while_at_work(folder: Path) -> None:
    def watch() -> None:
        while True:
            time.sleep(_INTERVAL)
            if RELAUNCHED.is_set() or _is_any_thread_compiling():
                RELAUNCHED.clear()
                (folder / _MARK).touch()

    threading.Thread(target=watch, daemon=True).start()


def _is_any_thread_compiling() -> bool:
    """On a GPU, the backward has a thread of its own."""
    for innermost in sys._current_frames().values():
        files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(innermost)]
        if is_compiling(files) or (files[0].endswith("/torch/_ops.py") and _driver_compiles()):
            return True
    return False


def _driver_compiles() -> bool:
    """It does so inside the launch of a kernel that was built for an older GPU."""
    try:
        ctypes.CDLL("libnvidia-ptxjitcompiler.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def seconds_idle(folder: Path) -> float:
    """Past the interval between two marks, so 0 while it is at work."""
    mark = folder / _MARK
    last = mark.stat().st_mtime if mark.exists() else 0
    return max(0, time.time() - last - 2 * _INTERVAL)
