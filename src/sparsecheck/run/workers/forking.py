"""Start processes in milliseconds, as forks of a server that has imported torch.

The server never touches CUDA or Triton, so each fork chooses its own GPU and mode. Between it and
each fork stands a keeper, which reports the fork's end, and kills it once its owner has gone.
multiprocessing's own server would import the user's main module, and keep its first environment.
"""

import atexit
import contextlib
import importlib
import os
import pkgutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Mapping
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple, NoReturn

from threadpoolctl import threadpool_limits

OUR_EXIT_STATUS = os.EX_SOFTWARE
# A backward imports the second.
_PRELOADED = "torch", "torch.fx.experimental.symbolic_shapes", "sparsecheck.run.workers.worker"
# An import may have read any other variable, so a change in one takes a new server.
_READ_LATER = "TMPDIR", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "COLUMNS", "PYTEST_CURRENT_TEST"
_BARE = "--bare"


class _Request(NamedTuple):
    function: str  # "module:name"; it is called with the connection
    environment: dict[str, str]
    folder: str
    log: Path


class _Server(NamedTuple):
    requests: socket.socket  # it ends once every copy of this is closed
    made_for: object


_servers: list[_Server] = []  # the latest, if any


class Fork:
    """It leads a process group, so that one kill reaches its compilers too."""

    def __init__(self, function: str, environment: Mapping[str, str], log: Path) -> None:
        self.returncode: int | None = None
        self._has_started = False
        (self.connection, theirs), (self._keeper, keepers) = Pipe(), Pipe()
        with theirs, keepers:
            _ask_server(theirs.fileno(), keepers.fileno())
        self._keeper.send(_Request(function, {**os.environ, **environment}, str(Path.cwd()), log))

    def send_signal(self, number: signal.Signals) -> None:
        with contextlib.suppress(OSError):
            self._keeper.send(number)

    def wait(self, seconds: float | None) -> None:
        """Not at all for one that the server has yet to start."""
        try:
            while self.returncode is None and self._keeper.poll(
                seconds if self._has_started else 0
            ):
                self._has_started, self.returncode = True, self._keeper.recv()
        except (EOFError, OSError):
            self.returncode = -signal.SIGKILL

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)
        self.wait(None)
        self._keeper.close()
        self.connection.close()


def _ask_server(*descriptors: int) -> None:
    """A fork gets the server's socket too, for forks of its own."""
    if _servers and _servers[0].made_for == _what_imports_read():
        with contextlib.suppress(OSError):  # it was killed
            requests = _servers[0].requests
            socket.send_fds(requests, [b"."], [*descriptors, requests.fileno()])
            return
    _release_server()
    requests, theirs = socket.socketpair()
    with theirs:
        socket.send_fds(requests, [b"."], [*descriptors, requests.fileno()])
        server = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    threading.Thread(target=server.wait, daemon=True).start()
    _servers.append(_Server(requests, _what_imports_read()))


@atexit.register
def _release_server() -> None:
    if _servers:
        _servers.pop().requests.close()


def _what_imports_read() -> object:
    variables = {name: value for name, value in os.environ.items() if name not in _READ_LATER}
    path = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
    return variables, [Path(entry).absolute() for entry in path]


def serve() -> NoReturn:
    if sys.platform == "linux" and _BARE not in sys.argv:  # elsewhere, libraries may not fork
        _preload()
    del sys.argv[1:]  # a kernel's file may parse its arguments on import
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    while descriptors := socket.recv_fds(requests, 1, 3)[1]:
        if not os.fork():
            requests.close()
            _exit_after(_keep, *descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


def _preload() -> None:
    with contextlib.suppress(Exception):  # a fork meets the same error, and reports it
        for name in _PRELOADED:
            importlib.import_module(name)
    files = [os.path.realpath(entry) for entry in Path("/proc/self/fd").glob("*")]
    if "triton" in sys.modules or any(file.startswith("/dev/nvidia") for file in files):
        os.execv(sys.executable, [*sys.orig_argv, _BARE])  # this torch would spoil its forks


def _keep(connection: int, to_owner: int, requests: int) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    owner = Connection(to_owner)
    request = owner.recv()
    if not (pid := os.fork()):
        owner.close()
        os.setsid()
        _exit_after(_become, request, connection, requests)
    os.close(connection)
    os.close(requests)

    def pass_signals_on() -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                os.kill(pid, owner.recv())
        os.kill(pid, signal.SIGKILL)

    threading.Thread(target=pass_signals_on, daemon=True).start()
    with contextlib.suppress(OSError):
        owner.send(None)
    status = os.waitpid(pid, 0)[1]
    with contextlib.suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
    owner.send(os.waitstatus_to_exitcode(status))


def _become(request: _Request, connection: int, requests: int) -> None:
    with request.log.open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    for descriptor in (connection, requests):
        os.set_inheritable(descriptor, False)
    os.chdir(request.folder)
    for name in _READ_LATER:
        os.environ.pop(name, None)
    os.environ.update(request.environment)
    _heed_the_thread_limit()
    tempfile.tempdir = None
    importlib.invalidate_caches()
    _servers[:] = [_Server(socket.socket(fileno=requests), _what_imports_read())]
    pkgutil.resolve_name(request.function)(Connection(connection))


def _heed_the_thread_limit() -> None:
    """The server's libraries have read another. Their idle threads would spin on every core."""
    threads = os.environ.get("OMP_NUM_THREADS", "")
    if threads.isdecimal() and int(threads) and (torch := sys.modules.get("torch")):
        threadpool_limits(int(threads))
        torch.set_num_threads(int(threads))


def _exit_after(function: Callable[..., None], *arguments: object) -> NoReturn:
    """A fork must never return into the server's loop."""
    status = OUR_EXIT_STATUS
    try:
        function(*arguments)
        status = 0
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
    finally:
        os._exit(status)
