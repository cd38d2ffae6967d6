"""Run a pytest suite in a process of its own, as a user would."""

import json
import os
from pathlib import Path

from support import python
from support.cli import results

_OUTER = "PYTEST_XDIST_WORKER", "PYTEST_XDIST_WORKER_COUNT", "PYTEST_XDIST_TESTRUNUID"


def run_pytest(*arguments, cwd=None, **environment):
    inner = dict.fromkeys((name for name in _OUTER if name in os.environ), "")
    return python(
        "-m", "pytest", "-p", "no:cacheprovider", *arguments, cwd=cwd, **inner | environment
    )


def outcomes(*folders):
    """Every result in a fixed order, without when and where it was run."""
    lines = (line | {"run": None} for folder in folders for line in results(Path(folder)))
    return sorted(json.dumps(line, sort_keys=True) for line in lines)
