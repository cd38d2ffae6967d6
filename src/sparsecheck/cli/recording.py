"""A command's run, from voiding the earlier reports to writing its own, however it ends."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sparsecheck.run.runs import FINISHED, INTERRUPTED, begin_run, end_run, now
from sparsecheck.run.stopping import TimeLimit
from sparsecheck.spec.errors import InputError, UnavailableError

_PLOTTING_SECONDS = 15.0


@contextmanager
def recorded_run(out: Path, deadline: float | None = None) -> Iterator[str]:
    """Yields the run's name. With little time left, or after a signal, the page has no plots."""
    started, how = now(), FINISHED
    begin_run(out, started)
    try:
        yield started
    except KeyboardInterrupt:
        how = INTERRUPTED
        raise
    except TimeLimit:
        how = "was ended by --max-time"
        raise UnavailableError("--max-time ended the run") from None
    except Exception as error:
        is_ours = isinstance(error, InputError | UnavailableError)
        how = f"was ended by an error: {error if is_ours else repr(error)}"
        raise
    finally:
        from rich.console import Console

        from sparsecheck.reports.terminal import print_whereabouts
        from sparsecheck.reports.writing import report_on_run

        end_run(out, started, how)
        has_time = deadline is None or deadline - time.monotonic() > _PLOTTING_SECONDS
        report = report_on_run(out, started, has_plots=has_time and how != INTERRUPTED)
        print_whereabouts(Console(), report, out)
