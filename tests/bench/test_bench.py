"""The benchmark measures what it says. No test here depends on how fast the machine is."""

import itertools
import re
from dataclasses import replace

import pytest
import torch

from sparsecheck.bench import command, decodings, judging, latents, prefills, racing, waiting
from sparsecheck.bench.checking import cold_and_warm
from sparsecheck.bench.contest import imported
from sparsecheck.bench.figures import Figure, at_most, times_faster, wrong
from sparsecheck.bench.kernels import compared, faster_language
from sparsecheck.bench.racing import Timing
from sparsecheck.bench.waiting import seconds_to_finding
from sparsecheck.spec.errors import UnavailableError
from support import python
from support.cli import QUICK, plain, run
from support.tally import is_installed


def bench_with(monkeypatch, *figures):
    monkeypatch.setitem(command.PARTS, "help", lambda: list(figures))
    return run("bench", "HELP")


def test_a_goal_is_reached_or_missed_by_the_figure():
    assert [at_most("", value, 30, "s").reached for value in (29, 31)] == [True, False]
    assert [times_faster("", ours, "", 10, 2).reached for ours in (4, 6)] == [True, False]


def test_a_kernel_is_compared_with_its_peer_at_its_best():
    milliseconds = {"triton": 9.0, "tilelang": 8.0, "flex, 2": 12.0, "flex, 3": 10.0, "other": 1.0}
    timings = {name: Timing(ms, 100 / ms) for name, ms in milliseconds.items()}
    assert faster_language(timings) == ["tilelang"]
    triton, tilelang, *_ = compared("", timings, 50, "flex", {"tilelang": 1.3})
    assert (triton.ours, triton.reached) == ("9 ms, 1.11×", None)
    assert (tilelang.goal, tilelang.reached) == ("1.3×", False)
    assert "25% of the limit" in tilelang.measure


def test_without_its_peer_a_kernel_reaches_no_goal():
    (figure,) = compared("", {"triton": Timing(9.0, 1)}, 50, "fla", {"triton": 1.0})
    assert (figure.ours, figure.reached) == ("9 ms", None)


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
    assert result.stdout.count("not run: it needs a GPU") == 7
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


DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMALL = {
    **{"DIM": 16, "BLOCK": 16, "GROUP": 2, "KV_HEADS": 1, "PICKS": 2, "DENSITY": 0.5},
    **{"DECODE_BATCH": 22, "CACHE": 64, "MLA_HEADS": 2, "LATENT": 16, "PAGE": 16},
    **{"MLA_QUERIES": 4, "MLA_KEYS": 32, "TOP_K": 8},
}
CONTESTS = {
    "nsa": lambda: prefills.nsa(64, 2, DEVICE, backward=True),
    "mask2d": lambda: prefills.mask2d(64, DEVICE, backward=True),
    "decode": lambda: decodings.sparse(DEVICE),
    "sparse-mla": lambda: latents.prefill(DEVICE),
    "mla-decode": lambda: latents.decoding(DEVICE),
}


@pytest.fixture
def small(monkeypatch):
    for module, (name, size) in itertools.product((prefills, decodings, latents), SMALL.items()):
        monkeypatch.setattr(module, name, size, raising=False)
    monkeypatch.setattr(racing, "LAUNCHES", 1)


@pytest.mark.skipif(not is_installed("triton"), reason="needs triton")
@pytest.mark.parametrize("name", CONTESTS)
def test_only_a_call_whose_own_result_is_right_is_timed(name, small):
    contest = CONTESTS[name]()
    right = contest.entrants["triton"]()
    results, factors = right(), itertools.count(1, 2**-7)

    def scaled(factor):
        return lambda: {"out": results["out"] * factor()}

    entrants = {
        "triton": lambda: right,
        "tilelang": lambda: scaled(lambda: next(factors)),
        "off": lambda: scaled(lambda: 1.2),
        "absent": lambda: imported("no_such_peer", "attend"),
    }
    calls, left_out = racing.qualified("x", contest._replace(entrants=entrants, is_replayed=False))
    assert [*calls] == ["triton"]
    assert [figure.is_wrong for figure in left_out] == [True, True, False]
    assert "do not repeat" in left_out[0].ours
    assert "no_such_peer" in left_out[2].ours
