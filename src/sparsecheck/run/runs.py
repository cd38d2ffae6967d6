"""`runs.jsonl`: that a run began, what each of its checks covered, and how it ended.

It imports little, so that a run can void the earlier reports before it does anything else.
"""

import json
import platform
import zlib
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from sparsecheck.run.folders import (
    JUNIT,
    PAGE,
    RESULTS,
    RUNS,
    SUMMARY,
    append_line,
    end_cut_line,
    make_folder,
    unwritable,
    write_whole,
)

VERSION = 1
FINISHED, INTERRUPTED = "finished", "was interrupted"
UNFINISHED = "is still going, or was killed"
_NO_VERDICT = f"No verdict: the run {UNFINISHED}"
_UNTIL_IT_ENDS = {
    PAGE: f"<!doctype html>\n<title>sparsecheck: {_NO_VERDICT}</title>\n<h1>{_NO_VERDICT}</h1>\n",
    SUMMARY: f"## sparsecheck: {_NO_VERDICT}\n",
    JUNIT: '<?xml version="1.0" encoding="utf-8"?>\n'
    '<testsuites name="sparsecheck" tests="1" errors="1">'
    '<testsuite name="sparsecheck" tests="1" errors="1">'
    f'<testcase classname="sparsecheck" name="the run"><error message="{_NO_VERDICT}" /></testcase>'
    "</testsuite></testsuites>\n",
}


def now() -> str:
    """A run is known by when it started."""
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def run_line(started: str, event: str, **details: Any) -> str:
    return json.dumps({"version": VERSION, "started": started, "event": event, **details})


def begin_run(out: Path, started: str) -> None:
    make_folder(out)
    # Merged folders must still tell which runs followed each other.
    folder = f"{zlib.crc32(ascii((platform.node(), out.resolve())).encode()):08x}"
    try:
        for name, text in _UNTIL_IT_ENDS.items():
            write_whole(out / name, text)
        for name in (RESULTS, RUNS):
            end_cut_line(out / name)
        append_line(out / RUNS, run_line(started, "began", folder=folder))
    except OSError as error:
        raise unwritable(out, error) from None


def end_run(out: Path, started: str, how: str) -> None:
    """`how` continues "the run ..."."""
    for name in (RESULTS, RUNS):
        end_cut_line(out / name)
    append_line(out / RUNS, run_line(started, "ended", how=how))
