"""The pytest plugin in a user's suite."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from sparsecheck.run.workers.gpus import Gpu, visible_gpus, worker_slots
from support import KERNELS, ROOT
from support.cli import plain, results, run
from support.suites import outcomes, run_pytest

SMOKE = "--sparsecheck-profile=smoke"
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
SUITE = f"""
import sys
sys.path.insert(0, {str(KERNELS)!r})
import plain

def test_right(check_kernel):
    check_kernel(plain.right, like="nsa", domain={{"group": (1, 2), "head_dim": 16}})

def test_wrong(check_kernel):
    check_kernel({plain("sees_one_key_ahead")!r}, like="nsa", domain={{"group": 1}})

def test_refuses(check_kernel):
    check_kernel(plain.refuses, like="nsa")
"""
ASSERTIONS = """
import numpy as np, pytest, sparsecheck
q = np.ones((1, 4, 1, 16), np.float16)
case = sparsecheck.Case.from_nsa(q, q, q, np.zeros((1, 4, 1, 1), np.int32), block_size=16)

@pytest.mark.parametrize("twice", "ab")
def test_right(twice):
    sparsecheck.assert_correct(case, out=q)

def test_wrong():
    sparsecheck.assert_correct(case, out=2 * q)

def test_meant():
    with pytest.raises(AssertionError):
        sparsecheck.assert_correct(case, out=2 * q)
"""


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("test_mine.py").write_text(SUITE)


@pytest.fixture
def two_gpus(monkeypatch):
    """With room for three workers and for one."""
    folder = Path(__file__).with_name("two_gpus")
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    nvml = SimpleNamespace(**runpy.run_path(str(folder / "pynvml.py")))
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return nvml


def test_a_finding_and_a_refusal_fail_and_a_known_failure_is_expected():
    first = run_pytest(SMOKE, "-k", "part1")
    assert "2 failed, 1 passed" in first.stdout
    assert run("replay", re.search(r"sparsecheck replay (\S+)", first.stdout)[1]).exit_code == 1
    assert "a query sees one key too far ahead" in Path("sparsecheck-out/report.html").read_text()
    kernel = plain("sees_one_key_ahead")
    Path("known.toml").write_text(f"[[failure]]\nkernel = '{kernel}'\nsymptom = 'wrong out'")
    known = run_pytest(SMOKE, "-k", "wrong and part1", "--sparsecheck-known-failures=known.toml")
    assert (known.returncode, "1 xfailed" in known.stdout) == (0, True)


def test_shards_add_up_to_the_whole_from_pytest_and_from_the_command_line():
    for shard in ("1/2", "2/2"):
        suite = run_pytest(SMOKE, "-k", "right", "--shard", shard, f"--sparsecheck-out={shard[0]}")
        assert "1 passed" in suite.stdout
    kernel = f"{os.path.relpath(KERNELS / 'plain.py')}:right"
    domain = "--like", "nsa", "--domain", "group=1,2", "--domain", "head_dim=16"
    assert run("check", kernel, *domain, "--profile", "smoke", "--out", "whole").exit_code == 0
    assert run("check", kernel, *domain, "--profile=smoke", "--shard=2/2", "--out=c").exit_code == 0
    assert run("report", "1", "2", "--out", "merged").exit_code == 0
    assert outcomes("merged") == outcomes("whole")
    assert outcomes("2") == outcomes("c") != outcomes("1")


def test_a_run_with_workers_writes_one_report_of_its_assertions():
    Path("test_mine.py").write_text(ASSERTIONS)
    suite = run_pytest("-n2", "--sparsecheck-out=out")
    assert "1 failed, 3 passed" in suite.stdout
    verdicts = sorted((line["kernel"], line["verdict"]) for line in results(Path("out")))
    right, wrong = ("test_mine.py::test_right", "pass"), ("test_mine.py::test_wrong", "wrong")
    assert verdicts == [right, right, wrong]
    assert "1 finding in 1 of 2 tests" in Path("out/report.html").read_text()


def test_require_gpu_fails_without_one():
    suite = run_pytest(SMOKE, "-k", "right", "--require-gpu", **NO_GPU)
    assert (suite.returncode, "--require-gpu: torch sees no GPU" in suite.stdout) == (1, True)
    outcome = run("check", "torch", "--require-gpu", "--device", "cpu", "--budget", "0")
    assert outcome.exit_code == 3
    assert "--require-gpu: torch: it ran on cpu" in outcome.output


def test_require_gpu_fails_every_kind_of_skip():
    Path("conftest.py").write_text(
        "import types, sparsecheck.plugin.run as r\n"
        "r.Run.sandbox = types.SimpleNamespace(device='cuda')"
    )
    Path("test_mine.py").write_text(
        "import pytest\n@pytest.mark.skip(reason='one')\ndef test_a(): pass\n"
        "def test_b(): pytest.skip('two')\n@pytest.mark.xfail\ndef test_c(): assert False"
    )
    Path("test_other.py").write_text("import pytest\npytest.importorskip('three')")
    output = run_pytest("--require-gpu", "--continue-on-collection-errors").stdout
    assert "1 failed, 1 xfailed, 2 errors" in output
    assert all(re.search(f"allows no skip: .*{word}", output) for word in ("one", "two", "three"))


def test_the_gpu_job_fails_without_a_gpu(tmp_path):
    environment = os.environ | NO_GPU | {"PYTHON": sys.executable, "OUT": str(tmp_path)}
    command = ROOT / "ci" / "gpu-job", "smoke", "-n0", "-x", "-p", "no:cacheprovider"
    job = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert (job.returncode, "torch sees no GPU" in job.stdout) == (1, True)


def test_a_worker_keeps_to_one_thread_whatever_the_machine_and_other_plugins_do():
    Path("early.py").write_text("import numpy")
    Path("test_mine.py").write_text(
        "import threadpoolctl, torch\ndef test_threads():\n"
        "    pools = {pool['num_threads'] for pool in threadpoolctl.threadpool_info()}\n"
        "    assert pools | {torch.get_num_threads()} == {1}"
    )
    many = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "2")
    suite = run_pytest("-n1", "-p", "early", SMOKE, **many)
    assert "1 passed" in suite.stdout


@pytest.mark.usefixtures("two_gpus")
def test_workers_are_spread_over_gpus_and_bounded_by_their_memory():
    Path("conftest.py").write_text("def pytest_xdist_auto_num_workers(): return 5")
    Path("test_mine.py").write_text(
        "import os\ndef test_place():\n"
        "    print(os.environ.get('CUDA_VISIBLE_DEVICES'), file=open('places', 'a'))"
    )
    run_pytest("-n", "auto", "--dist", "each", "-o", "sparsecheck_profile=ci")
    assert sorted(Path("places").read_text().split()) == ["GPU-aaa"] * 3 + ["GPU-bbb"]

    Path("places").unlink()
    run_pytest("-n", "auto", "--dist", "each")  # a suite that has not asked is left alone
    assert Path("places").read_text().split() == ["None"] * 5
    assert not Path("sparsecheck-out").exists()


@pytest.mark.usefixtures("two_gpus")
@pytest.mark.parametrize(
    ("visible", "selectors"),
    [
        ("1", ["1"]),
        ("GPU-bb, 0", ["GPU-bb", "0"]),
        ("", []),
        ("0,-1,1", ["0"]),
        ("MIG-x", ["MIG-x"]),
    ],
)
def test_cuda_visible_devices_is_honoured(monkeypatch, visible, selectors):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [gpu.selector for gpu in visible_gpus()] == selectors


def test_a_gpu_that_keeps_its_memory_to_itself_is_still_listed(two_gpus):
    assert visible_gpus()[1] == Gpu("GPU-bbb", "NVIDIA H100", "580.1", 5.0)
    two_gpus.nvmlDeviceGetMemoryInfo = Mock(side_effect=two_gpus.NVMLError)
    assert visible_gpus()[1] == Gpu("GPU-bbb", "NVIDIA H100", "580.1", None)


@pytest.mark.parametrize("call", ["nvmlInit", "nvmlDeviceGetHandleByIndex"])
def test_without_a_working_driver_there_are_no_gpus(two_gpus, call):
    setattr(two_gpus, call, Mock(side_effect=two_gpus.NVMLError))
    assert visible_gpus() == []


def test_a_full_gpu_gets_a_worker_only_if_all_are_full():
    assert worker_slots([Gpu("a", free_gib=1), Gpu("b", free_gib=9)], most=8) == ["b", "b"]
    assert worker_slots([Gpu("a", free_gib=2), Gpu("b", free_gib=1)], most=8) == ["a"]


def test_workers_compile_each_specialisation_once_between_them():
    Path("cached.py").write_text(
        f"import os, sys, time\nsys.path.insert(0, {str(KERNELS)!r})\nimport plain\n"
        "def kernel(q, k, v, block_indices, block_size, scale):\n"
        "    if not os.path.exists('compiled'):\n"
        "        time.sleep(5)\n"
        "        print('once', file=open('compiled', 'a'))\n"
        "    return plain.right(q, k, v, block_indices, block_size, scale)"
    )
    Path("test_mine.py").write_text(
        "def test_it(check_kernel):\n"
        "    check_kernel('cached.py:kernel', like='nsa', domain={'static': '', 'group': 1})"
    )
    assert "2 passed" in run_pytest(SMOKE, "-n2", "--dist", "each", "-k", "part1").stdout
    assert Path("compiled").read_text() == "once\n"


def test_a_suite_keeps_its_own_flag_of_the_same_name():
    Path("conftest.py").write_text("def pytest_addoption(parser): parser.addoption('--shard')")
    Path("test_mine.py").write_text("def test_it(pytestconfig): assert pytestconfig.option.shard")
    assert run_pytest("--shard", "blue").returncode == 0


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--shard=0/2", "I from 1 to N"), ("--sparsecheck-profile=smok", "did you mean smoke")],
)
def test_a_bad_flag_is_a_usage_error(flag, message):
    suite = run_pytest(flag)
    assert (suite.returncode, message in suite.stderr) == (4, True)
