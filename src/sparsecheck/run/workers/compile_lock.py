"""Let one process on a machine compile a signature, and the others load it from the disk cache."""

import os
import tempfile
import zlib
from collections.abc import Hashable
from pathlib import Path

from filelock import BaseFileLock, FileLock

from sparsecheck.recipes.kernel import KernelRef

_FILES = 4096  # names share these few, so that nothing needs cleaning up


def compile_lock(ref: KernelRef, signature: Hashable) -> BaseFileLock:
    # With gradients or without, a signature begins with the same forward.
    forward = signature[0] if isinstance(signature, tuple) else signature
    return machine_lock(str(zlib.crc32(ascii((ref.name, forward)).encode()) % _FILES))


def machine_lock(name: str) -> BaseFileLock:
    return FileLock(Path(tempfile.gettempdir(), f"sparsecheck-locks-{os.getuid()}", name))
