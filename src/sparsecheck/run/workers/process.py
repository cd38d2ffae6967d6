"""Start, question and stop one worker process."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import tempfile
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from sparsecheck.run.workers import wire
from sparsecheck.spec.verdict import Status

_LOG_TAIL = 1200  # characters
_PR_SET_PDEATHSIG = 1


def die_with_parent(parent: int, by: signal.Signals) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, by)
    if os.getppid() != parent:
        sys.exit()


class WorkerLostError(Exception):
    def __init__(self, status: Status, detail: str) -> None:
        self.status, self.detail = status, detail


class WorkerProcess:
    def __init__(self) -> None:
        # Compilers leave temporary files behind, so each worker gets a folder to be deleted.
        self._folder = tempfile.TemporaryDirectory(
            prefix="sparsecheck-", ignore_cleanup_errors=True
        )
        self._log = Path(self._folder.name, "output")
        self._connection, theirs = Pipe()
        arguments = str(theirs.fileno()), str(os.getpid())
        with theirs, self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "sparsecheck.run.workers.worker", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "TMPDIR": self._folder.name},
                start_new_session=True,  # one kill then reaches its compilers too
            )

    def ask(self, message: object, timeout: float) -> Any:
        os.truncate(self._log, 0)
        try:
            wire.send(self._connection, message)
            if not self._connection.poll(timeout):
                raise WorkerLostError(Status.HANG, f"no result after {timeout:g} s")
            answer = wire.receive(self._connection)
        except (EOFError, OSError):
            raise WorkerLostError(Status.CRASH, self._obituary()) from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _obituary(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=10)
        code = self._process.returncode or 0
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        output = self._log.read_text(errors="replace").partition("\nExtension modules:")[0].strip()
        # Python's own report of a fatal signal starts at the innermost frame.
        _, marker, report = output.partition("Fatal Python error")
        excerpt = (marker + report)[:_LOG_TAIL] if marker else output[-_LOG_TAIL:]
        return f"{cause}: the kernel's process died\n{excerpt}".strip()

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._connection.close()
        self._folder.cleanup()
