"""Ways to stop a run that still let it clean up and report."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

INTERRUPTED_STATUS = 130
_AGAIN = 5.0  # seconds; Python drops an exception that is raised inside a finalizer


class TimeLimit(BaseException):
    """Like KeyboardInterrupt, no `except Exception` holds it up."""


def interrupt_on_termination(*, needs_sigint: bool = False) -> Callable[[], None]:
    """SIGTERM and SIGHUP act as Ctrl-C, unless they are handled already. Returns the undoing.

    xdist stops its workers by SIGINT, which a shell's background job would otherwise ignore.
    """
    is_main = threading.current_thread() is threading.main_thread()
    idle = dict.fromkeys((signal.SIGTERM, signal.SIGHUP), signal.SIG_DFL)
    if needs_sigint:
        idle[signal.SIGINT] = signal.SIG_IGN
    taken = [number for number in idle if is_main and signal.getsignal(number) is idle[number]]
    for number in taken:
        signal.signal(number, signal.default_int_handler)

    def undo() -> None:
        for number in taken:
            signal.signal(number, idle[number])

    return undo


@contextmanager
def stopping_at(deadline: float | None) -> Iterator[None]:
    """Raises TimeLimit wherever the program then is. `deadline` is on the monotonic clock."""
    if deadline is None:
        yield
        return
    earlier = signal.signal(signal.SIGALRM, raise_time_limit)
    try:
        signal.setitimer(signal.ITIMER_REAL, max(1e-3, deadline - time.monotonic()), _AGAIN)
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)


def raise_time_limit(*_: Any) -> NoReturn:
    raise TimeLimit
