import json
import re

import pytest

from sparsecheck.files.case_file import SavedCase, format_case
from sparsecheck.recipes.kernel import KernelRef
from sparsecheck.recipes.keys import KEYS
from sparsecheck.recipes.recipe import Recipe
from support import ROOT, python
from support.cli import QUICK, TINY_FLAGS, plain, results, run


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_right_kernel_passes_and_the_table_matches_the_results(tmp_path):
    outcome = run("check", plain("right"), *QUICK, "--out", "out")
    lines = results(tmp_path / "out")
    assert outcome.exit_code == 0
    assert {(line["kernel"], line["op"], line["verdict"]) for line in lines} == {
        (plain("right"), "nsa", "pass")
    }
    every = [line["tensors"] for line in lines]
    worst = [max(found[n]["share"] for found in every if n in found) for n in every[0]]
    row = " +".join(["pass", str(len(lines)), *(f"{share:.2f}" for share in worst)])
    assert len(worst) == 5
    assert re.search(row, outcome.output)

    for text in (ROOT / "tests" / "samples" / "results-v1.jsonl").read_text().splitlines():
        sample = json.loads(text)
        assert sample.keys() <= lines[0].keys()
        assert sample["tensors"].get("out", {}).keys() <= lines[0]["tensors"]["out"].keys()


def test_a_finding_is_shrunk_saved_and_replayed(tmp_path):
    outcome = run("check", plain("sees_one_key_ahead"), *QUICK)
    assert outcome.exit_code == 1
    assert "batched T=2, 1/1 heads" in outcome.output
    case_file = re.search(r"sparsecheck replay (\S+)", outcome.output)[1]
    assert run("replay", case_file).exit_code == 1
    assert run("replay", case_file, plain("right")).exit_code == 0


def test_a_convention_is_declared_with_a_flag():
    assert (
        run("check", plain("lse_in_base_two"), *QUICK, "--convention", "lse_base=2").exit_code == 0
    )


def test_a_run_that_checked_nothing_is_no_pass_and_error_text_stays_text(tmp_path):
    (tmp_path / "results.jsonl").write_text('{"cut off')
    outcome = run("check", plain("refuses"), *QUICK, "--out", tmp_path)
    assert outcome.exit_code == 3
    assert r"(100%), first: NotImplementedError: [bold]not today[/bold] \x1b[31m" in outcome.output
    earlier, ours, *_ = (tmp_path / "results.jsonl").read_text().splitlines()
    assert (earlier, json.loads(ours)["verdict"]) == ('{"cut off', "refused")


def test_a_refusal_inside_a_declared_domain_is_a_finding(tmp_path):
    source = "import sparsecheck\n@sparsecheck.adapter\ndef f(case):\n    assert case.group == 99\n"
    (tmp_path / "mine.py").write_bytes(source.replace("\n", "\r\n").encode("utf-8-sig"))
    outcome = run("check", "mine:f", "--budget", "0", "--domain", "static=dtype")
    assert outcome.exit_code == 1
    assert "refused (AssertionError)" in outcome.output


def test_without_triton_and_tilelang_torch_still_runs_and_the_gap_is_reported(
    tmp_path, monkeypatch
):
    hide = "import sys\nsys.modules['triton'] = sys.modules['tilelang'] = None\n"
    (tmp_path / "sitecustomize.py").write_text(hide)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    outcome = run("check", "--budget", "0", *TINY_FLAGS)
    assert outcome.exit_code == 0
    assert "triton: not run: triton is not installed" in outcome.output
    assert "tilelang: not run: tilelang is not installed" in outcome.output
    verdicts = [line["verdict"] for line in results(tmp_path / "sparsecheck-out")]
    assert (set(verdicts[:-2]), verdicts[-2:]) == ({"pass"}, ["not run", "not run"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "--domain", "grop=2"], "did you mean group"),
        (["check", "--domain", "group"], "--domain is 'group'; expected KEY=VALUE"),
        (["check", "--convention", "lse_base=10"], "lse_base is '10'"),
        (["check", "--op", "linear"], "--op is 'linear'; expected one of nsa"),
        (["check", "--device", "tpu"], "--device is 'tpu'; expected one of cpu, cuda"),
        (["check", "--budget", "-1"], "--budget is -1.0"),
        (["check", "--timeout", "0"], "--timeout is 0.0"),
        (["check", "--out", "/dev/null/x"], "expected a writable folder"),
        (["check", "nothing.py:f"], "path is 'nothing.py'"),
        (["replay", "nothing.json"], "nothing.json: No such file"),
    ],
)
def test_bad_usage_exits_2_with_the_cause(arguments, message):
    outcome = run(*arguments)
    assert outcome.exit_code == 2
    assert message in outcome.output


def test_list_shows_every_domain_key():
    output = run("list").output
    assert all(key in output for key in (*KEYS, "tilelang", "lse_base"))


def test_a_finding_prints_on_a_terminal_that_is_not_utf_8(tmp_path):
    case_file = tmp_path / "case.json"
    case_file.write_text(format_case(SavedCase(KernelRef(""), Recipe())))
    arguments = "replay", case_file, plain("sees_one_key_ahead"), "--like", "nsa"
    outcome = python("-m", "sparsecheck", *arguments, PYTHONIOENCODING="ascii")
    assert (outcome.returncode, outcome.stderr) == (1, "")
    assert "\\xb1" in outcome.stdout
