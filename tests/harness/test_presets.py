"""Each operator's preset, from the command line to the script that shows a finding."""

import re

import pytest

from support import KERNELS, python
from support.cli import results, run

SMALL = "--domain", "group=1..3", "--domain", "head_dim=16", "--domain", "length=1..80"
PRESETS = "mask1d", "mask1d-simulate", "mask2d", "decode", "pooling"


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check(preset, *arguments, function=None):
    kernel = f"{KERNELS / 'seer.py'}:{(function or preset).replace('-', '_')}"
    return run("check", kernel, "--like", preset, *SMALL, "--budget", "2000", *arguments)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_right_kernel_passes(tmp_path, preset):
    outcome = check(preset)
    assert outcome.exit_code == 0, outcome.output
    lines = results(tmp_path / "sparsecheck-out")
    assert {(line["op"], line["verdict"]) for line in lines} == {(preset.split("-")[0], "pass")}


@pytest.mark.parametrize("preset", PRESETS)
def test_a_wrong_kernel_gets_a_cause_a_case_and_a_script(tmp_path, preset):
    outcome = check(preset, "--domain", "knob.wrong=true", "--budget", "500")
    assert outcome.exit_code == 1
    assert re.search(r"suggests.*(scale|largest logit)", outcome.output), outcome.output
    assert run("replay", re.search(r"sparsecheck replay (\S+)", outcome.output)[1]).exit_code == 1

    script = tmp_path / re.search(r"script +(\S+)", outcome.output)[1]
    failing = python(script)
    assert (failing.returncode, failing.stderr) == (1, "")
    script.write_text(script.read_text().replace("'wrong': True", "'wrong': False"))
    assert "0 of 1 launches are wrong" in python(script).stdout


@pytest.mark.parametrize(
    ("preset", "function", "arguments", "words"),
    [
        ("mask2d", "pooling", (), "expected (q, k, v, cu_seqlens_k, cu_seqlens_q, max_seqlen"),
        ("decode", "mask1d", (), "expected q and two caches"),
        ("decode", "decode", ("--domain", "cache=paged"), "the domain needs block_table"),
        ("decode", "decode", ("--domain", "cache=left"), "the domain needs left_padded"),
        ("pooling", "pooling", ("--domain", "causal=false"), "as always in pooling"),
        ("mask1d", "mask1d", ("--domain", "splits=2"), "which has no cache"),
    ],
)
def test_a_function_or_domain_that_does_not_fit_is_named(preset, function, arguments, words):
    outcome = check(preset, *arguments, function=function)
    assert outcome.exit_code == 2
    assert words in " ".join(outcome.output.split())


def test_one_run_holds_every_operator_apart(tmp_path):
    outcome = run("check", "oracle", "--op", "all", "--budget", "0")
    assert outcome.exit_code == 0, outcome.output
    page = (tmp_path / "sparsecheck-out" / "report.html").read_text()
    for op in ("mask1d", "mask2d", "decode", "pooling"):
        assert f"oracle {op}" in outcome.output
        assert f"oracle {op}" in page
