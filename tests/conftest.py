import os
from collections import Counter, defaultdict
from itertools import zip_longest

import pytest

# xdist already fills the cores. This must come before numpy or torch is imported.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

from sparsecheck.isolation import Sandbox
from sparsecheck.spec.case import TENSORS

SLOW_FILES = (
    "test_at_scale",
    "test_hopper",
    "test_examples",
    "test_implementations",
    "test_fla",
    "test_float32",
    "test_triggers",
    "test_mutants",
    "test_findings",
    "test_pytorch",
)


def pytest_addoption(parser):
    parser.addoption(
        "--cases",
        type=int,
        help="generated cases for each kernel and dtype (default: 2000 on a GPU, 12 without)",
    )
    parser.addoption("--case-seed", type=int, default=0, help="another seed draws other cases")


def pytest_collection_modifyitems(items):
    """Start the slow tests early, with a quick one after each: xdist deals tests out in pairs."""
    slow = [item for item in items if item.path.stem in SLOW_FILES]
    slow.sort(key=lambda item: SLOW_FILES.index(item.path.stem))
    quick = [item for item in items if item.path.stem not in SLOW_FILES]
    items[:] = [item for pair in zip_longest(slow, quick) for item in pair if item is not None]


@pytest.fixture(scope="session")
def sandbox():
    """One kernel process for each xdist worker, on the GPU if there is one."""
    with Sandbox(compile_timeout=600) as sandbox:
        yield sandbox


@pytest.fixture
def gpu(sandbox):
    if sandbox.device != "cuda":
        pytest.skip("needs a GPU")


def pytest_terminal_summary(terminalreporter):
    """What the cross-checks really ran, gathered from every worker."""
    cases, spanning, worst = Counter(), Counter(), defaultdict(dict)
    for outcome in ("passed", "failed"):
        for report in terminalreporter.getreports(outcome):
            for name, tally in report.user_properties:
                if name == "sparsecheck":
                    row = tally["kernel"], tally["dtype"], tally["backend"]
                    cases[row] += tally["cases"]
                    spanning[row] += tally["spanning"]
                    for tensor, share in tally["worst"].items():
                        worst[row][tensor] = max(share, worst[row].get(tensor, 0.0))
    if not cases:
        return
    terminalreporter.section("worst error as a share of its budget")
    heads = "".join(f"{name:>6}" for name in TENSORS)
    terminalreporter.line(f"{'kernel':<12}{'dtype':<9}{'cases':>6}{'3+ blocks':>10}{heads}  ran on")
    for row in sorted(cases):
        kernel, dtype, backend = row
        shares = "".join(f"{worst[row][t]:6.2f}" if t in worst[row] else "     -" for t in TENSORS)
        terminalreporter.line(
            f"{kernel:<12}{dtype:<9}{cases[row]:>6}{spanning[row]:>10}{shares}  {backend}"
        )
