"""Run the command line in this process. Its kernels still get a worker."""

import itertools
import json
from types import SimpleNamespace
from unittest.mock import patch

from typer.testing import CliRunner

from sparsecheck.cli.app import app
from sparsecheck.properties.search import timed
from support import KERNELS

QUICK = "--like", "nsa", "--budget", "600", "--domain", "group=1..2", "--domain", "head_dim=16"
# A plan of a few cases.
TINY = {"length": "1..70", "kv_heads": "1,2", "sequences": "1,2", "width": "1..4"}
TINY |= {"value_dim": "same", "block_size": "16", "values": "normal,rising"}
TINY_FLAGS = [word for key, values in TINY.items() for word in ("--domain", f"{key}={values}")]
QUICK = *QUICK, *TINY_FLAGS


def run(*arguments):
    """Each case takes 100 s on the search's clock, so a busy machine changes nothing."""
    clock = SimpleNamespace(monotonic=itertools.count(step=100).__next__)
    with patch.object(timed, "time", clock):
        return CliRunner().invoke(app, list(map(str, arguments)), env={"COLUMNS": "200"})


def plain(name):
    return f"{KERNELS / 'plain.py'}:{name}"


def results(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]
