"""The benchmark measures what it says. No test here depends on how fast the machine is."""

import re
from dataclasses import replace

import pytest

from sparsecheck.bench import command, judging, shapes, waiting
from sparsecheck.bench.checking import cold_and_warm
from sparsecheck.bench.figures import Figure, at_most, times_faster, wrong
from sparsecheck.bench.kernels import compared
from sparsecheck.bench.racing import Timing, failed_checks
from sparsecheck.bench.waiting import seconds_to_finding
from sparsecheck.spec.errors import UnavailableError
from support import python
from support.cli import QUICK, plain, run


def bench_with(monkeypatch, *figures):
    monkeypatch.setitem(command.PARTS, "help", lambda: list(figures))
    return run("bench", "HELP")


def test_a_goal_is_reached_or_missed_by_the_figure():
    assert [at_most("", value, 30, "s").reached for value in (29, 31)] == [True, False]
    assert [times_faster("", ours, "", 10, 2).reached for ours in (4, 6)] == [True, False]


def test_only_the_faster_language_has_the_higher_goal():
    ours, fla = [Timing(9.0, 0), Timing(8.0, 0)], Timing(10.0, 0)
    triton, tilelang = compared("", ours, "fla", fla, each=1, better=1.3)
    assert (triton.goal, triton.reached) == ("1×", True)
    assert (tilelang.goal, tilelang.reached) == ("1.3×", False)


def test_a_missed_goal_is_shown_and_is_no_failure(monkeypatch):
    result = bench_with(monkeypatch, at_most("[bold]slow", 2, 1, "s"))
    assert result.exit_code == 0
    assert re.search(r"\[bold\]slow +2 s +1 s +missed", result.output)


def test_a_wrong_result_is_a_failure(monkeypatch):
    assert bench_with(monkeypatch, Figure("fine", ""), wrong("kernel", "flaky")).exit_code == 1


def test_an_unknown_part_is_named():
    result = run("bench", "kernals")
    assert result.exit_code == 2
    assert "did you mean kernels?" in result.output


def test_parts_that_cannot_run_say_why_and_are_no_pass():
    parts = "kernels", "mla", "throughput", "long", "ci", "finding"
    result = python(
        "-m", "sparsecheck", "bench", *parts, CUDA_VISIBLE_DEVICES="", SPARSECHECK_UPSTREAM=""
    )
    assert result.returncode == 3
    assert result.stdout.count("not run: it needs a GPU") == 5
    assert "set SPARSECHECK_UPSTREAM" in result.stdout


def test_the_assertion_is_timed_without_its_peer_but_reaches_no_goal(monkeypatch):
    monkeypatch.delenv("SPARSECHECK_UPSTREAM", raising=False)
    (figure,) = judging._assertion(replace(judging.USUAL, q_lens=(20,), k_lens=(20,)))
    assert "naive_nsa not run" in figure.peer
    assert figure.reached is None


def test_the_oracle_is_timed_by_the_pairs_that_it_sees():
    figure = judging._oracle(replace(judging.USUAL, q_lens=(256,), k_lens=(256,)))
    assert f"{16 * 256 * 257 / 2 / 1e6:.1f} million pairs" in figure.measure


def test_a_check_is_timed_cold_and_warm():
    _, cold, _, warm, cases, first = cold_and_warm(plain("right"), *QUICK, "--budget=0")
    assert (cases.ours, cases.reached) == (cold.ours, False)
    assert int(cases.ours) > 0
    assert 0 < float(first.ours.split()[0]) < float(warm.ours.split()[0])


def test_a_check_that_leaves_its_plan_unfinished_reaches_no_goal():
    figures = cold_and_warm(plain("refuses"), *QUICK, "--budget=0")
    assert [figure.is_wrong for figure in figures] == [True, True]


def test_a_finding_is_timed_as_found_and_as_shrunk():
    found, shrunk = seconds_to_finding(plain("sees_one_key_ahead"), "--like", "nsa")
    assert 0 < found < shrunk


def test_a_check_that_finds_nothing_gives_no_time():
    with pytest.raises(UnavailableError, match="nothing was found"):
        seconds_to_finding("oracle", "--budget", "0")


@pytest.mark.parametrize("status", [0, 1])
def test_the_ci_job_is_timed_cold_and_then_warm_if_it_passes(status, tmp_path, monkeypatch):
    job = tmp_path / "ci" / "gpu-job"
    job.parent.mkdir()
    job.write_text(
        '#!/bin/sh\nmkdir -p "$OUT" "$TRITON_CACHE_DIR"; echo >> "$TRITON_CACHE_DIR/runs"\n'
        f'cp "$TRITON_CACHE_DIR/runs" "$OUT/results.jsonl"; exit {status}\n'
    )
    job.chmod(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(waiting, "require_gpu", lambda: None)
    figures = [(f.measure.partition(", ")[2], f.is_wrong) for f in waiting.ci_profile()]
    passed = [("cold: 1 checks", False), ("warm: 2 checks", False)]
    assert figures == ([("cold", True), ("warm", True)] if status else passed)


@pytest.mark.parametrize("op", ["nsa", "mask2d", "decode"])
def test_the_checked_recipes_pass_a_right_kernel(op, monkeypatch):
    for name, size in (("DIM", 16), ("BLOCK", 4), ("GROUP", 2), ("KV_HEADS", 1)):
        monkeypatch.setattr(shapes, name, size)
    assert failed_checks(shapes.recipe_of(op, 80, group=2), ["torch"]) == []


@pytest.mark.parametrize("op", ["sparse-mla", "mla-decode"])
def test_the_checked_latent_recipes_pass_a_right_kernel(op, monkeypatch):
    small = {"MLA_HEADS": 2, "LATENT": 16, "MLA_QUERIES": 64, "MLA_KEYS": 80, "TOP_K": 8}
    for name, size in small.items():
        monkeypatch.setattr(shapes, name, size)
    assert failed_checks(shapes.latent_recipe_of(op), ["torch"]) == []
