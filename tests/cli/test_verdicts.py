"""The terminal, the exit status, pytest and the three reports give one verdict."""

import re
import shlex
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support import KERNELS
from support.cli import QUICK, TINY, plain, results, run
from support.suites import run_pytest

PLANNED = *QUICK, "--budget", "0"
pytestmark = pytest.mark.usefixtures("shared_worker")


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def nearly(name):
    return f"{KERNELS / 'nearly_right.py'}:{name}"


def reports(folder="sparsecheck-out"):
    return [Path(folder, name).read_text() for name in ("report.html", "report.md", "junit.xml")]


def errors(folder="sparsecheck-out"):
    return int(ElementTree.parse(Path(folder, "junit.xml")).getroot().get("errors"))


def test_partial_says_why_everywhere_and_the_pasted_domain_passes():
    kernel = nearly("hides_nan_behind_an_assertion")
    outcome = run("check", kernel, *PLANNED)
    assert (outcome.exit_code, errors()) == (3, 1)
    for text in (outcome.output, *reports()):
        for words in ("partial", "assert not out.isnan().any()", "--domain ragged=false"):
            assert words in text
    assert run("report", "sparsecheck-out").exit_code == 3

    pasted = shlex.split(re.search(r"declare +(.*)", outcome.output)[1])
    again = run("check", kernel, *PLANNED, *pasted)
    assert (again.exit_code, errors()) == (0, 0)
    for text in (again.output, *reports()):
        assert all(words in text for words in ("holds for", "length=1..70 ragged=false"))


def test_the_domain_that_a_pass_prints_can_be_given_again():
    printed = re.search(r"holds for +(.*)", run("check", plain("right"), *PLANNED).output)[1]
    flags = [f"--domain={pair}" for pair in printed.split()]
    assert printed in run("check", plain("right"), "--like", "nsa", "--budget", "0", *flags).output


def test_pytest_fails_a_partial_kernel_and_passes_the_declared_domain():
    domain = TINY | {"group": "1", "head_dim": "16"}
    Path("test_mine.py").write_text(
        f"def test_all(check_kernel):\n"
        f"    check_kernel({nearly('backward_needs_cuda')!r}, like='nsa', domain={domain})\n"
        f"def test_declared(check_kernel):\n"
        f"    domain = {domain} | {{'backward': False}}\n"
        f"    check_kernel({nearly('backward_needs_cuda')!r}, like='nsa', domain=domain)"
    )
    no_gpu = {"CUDA_VISIBLE_DEVICES": ""}
    partial = run_pytest("--sparsecheck-profile=ci", "-k", "all", **no_gpu)
    assert (partial.returncode, errors()) == (1, 1)
    assert "domain={'backward': 'false'}" in partial.stdout
    declared = run_pytest("--sparsecheck-profile=ci", "-k", "declared", **no_gpu)
    assert (declared.returncode, errors()) == (0, 0)
    assert all("pass (forward only)" in text for text in (declared.stdout, *reports()))


def test_a_shard_owes_its_share_and_the_report_owes_the_whole():
    for shard in ("1", "2"):
        outcome = run("check", plain("right"), *PLANNED, f"--shard={shard}/2", "--out", shard)
        assert (outcome.exit_code, "pass (this shard)" in outcome.output) == (0, True)
    alone = run("report", "1", "--out", "alone")
    assert (alone.exit_code, "1 of 2 shards are missing: 2" in alone.output) == (3, True)
    assert (run("report", "1", "2", "--out", "both").exit_code, errors("both")) == (0, 0)

    Path("both/runs.jsonl").unlink()
    bare = run("report", "both")
    assert (bare.exit_code, "no record of its plan" in bare.output) == (3, True)


def test_a_smoke_pass_says_that_it_is_one():
    outcome = run("check", plain("right"), *QUICK[:2], *QUICK[4:], "--profile", "smoke")
    assert outcome.exit_code == 0
    assert all("pass (smoke)" in text for text in (outcome.output, *reports()))


def test_a_bad_return_is_one_case_s_finding_and_the_run_goes_on(tmp_path):
    outcome = run("check", nearly("squeezes_a_batch_of_one"), *QUICK)
    assert outcome.exit_code == 1
    assert {line["verdict"] for line in results(tmp_path / "sparsecheck-out")} == {"pass", "wrong"}
    assert all("wrong shape" in text for text in reports())


def test_a_declared_dtype_passes():
    flags = "--convention", "out_dtype=float32"
    assert run("check", nearly("returns_float32"), *PLANNED, *flags).exit_code == 0


def test_missing_gradients_replay():
    outcome = run("check", nearly("detaches_when_packed"), *PLANNED)
    case_file = re.search(r"sparsecheck replay (\S+)", outcome.output)[1]
    replayed = run("replay", case_file)
    assert (replayed.exit_code, "no gradients" in replayed.output) == (1, True)
    assert run("replay", case_file, plain("right")).exit_code == 0


def test_the_style_is_shown_and_kept_and_a_coarser_one_is_a_regression(tmp_path):
    run("check", plain("right"), *PLANNED, "--domain=scale=positive", "--out", "fine")
    outcome = run(
        "check", plain("rounds_q"), *PLANNED, "--domain=scale=positive", "--out", "coarse"
    )
    assert outcome.exit_code == 0
    assert all("round(q*scale)" in text for text in (outcome.output, reports("coarse")[0]))
    assert "round(q*scale)" in {line["recipe"]["rounding"] for line in results(tmp_path / "coarse")}
    worse = run("report", "coarse", "--baseline", "fine")
    assert worse.exit_code == 1
    assert "logits are formed as round(q*scale), and were as float32" in worse.output
    assert "coarser" not in run("report", "fine", "--baseline", "coarse").output


def test_a_baseline_is_no_comfort_where_nothing_was_judged():
    for out in ("before", "after"):
        run("check", plain("refuses"), *PLANNED, "--out", out)
    outcome = run("report", "after", "--baseline", "before")
    assert (outcome.exit_code, "No regression" in outcome.output) == (3, False)


def test_torch_compile_never_falls_back_to_eager_mode():
    flags = "--domain", "static=", "--domain", "values=normal", "--budget", "0"
    outcome = run("check", f"{KERNELS / 'compiled.py'}:wrong_when_eager", *QUICK, *flags)
    assert outcome.exit_code == 0, outcome.output


def test_a_failed_compile_is_not_suppressed():
    outcome = run("check", f"{KERNELS / 'compiled.py'}:does_not_compile", *PLANNED)
    assert (outcome.exit_code, "no code for this" in outcome.output) == (3, True)
