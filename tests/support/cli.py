"""Run the command line in this process. Its kernels still get a worker."""

import json

from typer.testing import CliRunner

from sparsecheck.cli import app
from support import KERNELS

QUICK = "--like", "nsa", "--budget", "1", "--domain", "group=1..2", "--domain", "head_dim=16"


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), env={"COLUMNS": "200"})


def plain(name):
    return f"{KERNELS / 'plain.py'}:{name}"


def results(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]
