"""A fork starts as a new interpreter would, however long ago its server did."""

import json
import os
import signal
from pathlib import Path

import psutil

from sparsecheck.recipes.kernel import KernelRef
from sparsecheck.run.workers.isolation import Sandbox
from support.processes import is_running, wait_until

TELLS = """
import json, os, sys, tempfile
import psutil, torch

def kernel(q, k, v, block_indices, block_size, scale): ...

json.dump({
    "server": psutil.Process().parent().ppid(),
    "folder": os.getcwd(),
    "columns": os.environ.get("COLUMNS"),
    "threads": torch.get_num_threads(),
    "path": sys.path,
    "temporary": tempfile.gettempdir(),
    "has_triton": "triton" in sys.modules,
    "arguments": sys.argv[1:],
}, open("told", "w"))
"""


def told(folder, monkeypatch):
    folder.mkdir()
    monkeypatch.chdir(folder)
    Path("tells.py").write_text(TELLS)
    with Sandbox("cpu") as sandbox:
        sandbox.runner(KernelRef("tells.py:kernel", "nsa"))
    return json.loads(Path("told").read_text())


def test_each_fork_has_the_folder_and_the_environment_of_its_own_start(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("COLUMNS", "77")
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    first = told(tmp_path / "first", monkeypatch)
    monkeypatch.delenv("COLUMNS")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    second = told(tmp_path / "second", monkeypatch)
    assert first["server"] == second["server"]
    assert [(Path(t["folder"]).name, t["columns"], t["threads"]) for t in (first, second)] == [
        ("first", "77", 2),
        ("second", None, 1),
    ]
    assert (second["has_triton"], second["arguments"]) == (False, [])
    assert first["temporary"] != second["temporary"]
    assert not Path(second["temporary"]).exists()

    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "first"), prepend=os.pathsep)
    assert str(tmp_path / "first") in told(tmp_path / "third", monkeypatch)["path"]
    wait_until(lambda: not is_running(first["server"]), seconds=20)


def test_a_server_that_was_killed_is_replaced(tmp_path, monkeypatch):
    server = told(tmp_path / "first", monkeypatch)["server"]
    psutil.Process(server).send_signal(signal.SIGKILL)
    wait_until(lambda: not is_running(server), seconds=20)
    assert told(tmp_path / "second", monkeypatch)["server"] != server


def test_a_server_that_would_spoil_its_forks_imports_nothing(tmp_path, monkeypatch):
    """Here, importing torch imports a Triton, which would have chosen its mode too early."""
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "def hook(event, arguments, server=os.getpid()):\n"
        "    if event == 'import' and arguments[0] == 'torch._C' and os.getpid() == server:\n"
        "        sys.modules['triton'] = None\n"
        "sys.addaudithook(hook)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    fork = told(tmp_path / "first", monkeypatch)
    assert not fork["has_triton"]
    assert "--bare" in psutil.Process(fork["server"]).cmdline()
