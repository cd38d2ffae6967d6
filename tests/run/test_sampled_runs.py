"""A sampled case through a worker, and what each kind of output says of it."""

import json
import math
import threading
from dataclasses import replace
from multiprocessing import Pipe

import numpy as np
import pytest

from sparsecheck import InputError, assert_correct
from sparsecheck.properties.search.trial import run_trial
from sparsecheck.recipes.build import build_case
from sparsecheck.recipes.encoding import Encoding
from sparsecheck.recipes.kernel import KernelRef
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.run import session
from sparsecheck.run.workers import wire
from sparsecheck.spec import sample
from sparsecheck.spec.verdict import Status
from support.cli import plain, results, run
from support.models import simulate

RECIPE = Recipe(
    group=2,
    kv_heads=2,
    q_lens=(600,),
    k_lens=(600,),
    picks=2,
    grad_values="normal",
    encoding=Encoding(width=2),
)
SMALL = "--domain", "group=1", "--domain", "kv_heads=1", "--domain", "head_dim=16"


@pytest.fixture
def large_cases(monkeypatch):
    """Only its long context, which is sampled here, with no plan or search."""
    monkeypatch.setattr(sample, "MAX_PAIRS", 2**21)
    monkeypatch.setattr(session, "large_recipes", lambda capabilities: ())
    monkeypatch.setattr(session, "SHRINK_SECONDS", 0.0)
    monkeypatch.setattr(session.Search, "__iter__", lambda self: iter(()))
    monkeypatch.setattr("sparsecheck.properties.planning.examination.whole_plan", lambda *_: [])
    return "--like", "nsa", "--large", "--domain", "length=1..4300", *SMALL


def test_a_pass_on_a_sample_says_so_everywhere(large_cases, tmp_path):
    outcome = run("check", plain("right"), *large_cases, "--out", tmp_path)
    assert outcome.exit_code == 0, outcome.output
    size = results(tmp_path)[-1]["sampled"]
    assert size["rows"] < size["all_rows"] == size["keys"] == 4300
    words = f"{size['rows']:,} of 4,300 rows"
    assert f"1 case judged on a sample: {words}" in outcome.output
    for report in ("report.html", "report.md"):
        assert "1 case passed, 1 on a sample" in (tmp_path / report).read_text()
        assert words in (tmp_path / report).read_text()


def test_a_failure_on_a_sample_is_saved_and_replays(large_cases, tmp_path):
    outcome = run("check", plain("sees_ahead_on_long_input"), *large_cases, "--out", tmp_path)
    finding = json.loads((tmp_path / "findings.jsonl").read_text())
    assert (outcome.exit_code, finding["sampled"]["all_rows"]) == (1, 4300)
    replayed = run("replay", tmp_path / "cases" / finding["case_file"])
    assert replayed.exit_code == 1
    for text in (outcome.output, replayed.output, (tmp_path / "report.md").read_text()):
        assert f"sampled  {finding['sampled']['rows']:,} of 4,300 rows" in text
        assert "too large to judge whole" in text


def test_a_failure_on_a_sample_is_cut_down_and_explained_if_it_needs_no_length(
    large_cases, tmp_path
):
    run("check", plain("sees_one_key_ahead"), *large_cases, "--out", tmp_path)
    finding = json.loads((tmp_path / "findings.jsonl").read_text())
    assert (finding["sampled"], finding["causes"]) == (None, ["a query sees one key too far ahead"])
    assert finding["cause_ids"] == ["one-key-ahead"]


@pytest.mark.parametrize(("launches", "copies"), [(4, 1), (1, 3)])
def test_repeats_and_copies_of_a_sampled_case_are_compared(launches, copies, sandbox, monkeypatch):
    monkeypatch.setattr(sample, "MAX_PAIRS", 50_000)
    runner = sandbox.runner(KernelRef(plain("right"), "nsa"))
    recipe = replace(RECIPE, conventions=runner.capabilities.conventions, copies=copies)
    verdict = run_trial(runner, recipe, launches).verdict
    assert (verdict.status, verdict.sampled.all_rows) == (Status.PASS, 2400)


def test_assert_correct_says_when_it_judged_a_sample():
    case = build_case(RECIPE)
    tensors = simulate(case).tensors
    said = r"only a sample was judged: \d+ of 2,400 rows .*, and dk and dv at \d+ of 1,200 keys"
    with pytest.warns(UserWarning, match=said):
        assert_correct(case, max_pairs=50_000, **tensors)
    tensors["dk"][599, 1, 2] += 1
    with pytest.raises(AssertionError, match=f"(?s)token 599, head 1, channel 2, .*{said}"):
        assert_correct(case, max_pairs=50_000, **tensors)
    with pytest.raises(AssertionError, match="1 of 19,200 elements"):
        assert_correct(case, max_pairs=math.inf, **tensors)
    with pytest.raises(InputError, match="max_pairs is 0; expected a number of at least 1"):
        assert_correct(case, max_pairs=0, **tensors)


def test_arrays_cross_whole_although_their_zeros_are_not_sent(monkeypatch):
    monkeypatch.setattr(wire, "_LARGE", 1)
    sparse = np.zeros(100_001, np.float32)
    sparse[[20_000, 70_000, -1]] = -0.0, 2.0, 3.0
    arrays = sparse, np.zeros(2**15), np.arange(2**15 + 1), np.ones((3, 4)).T, np.zeros((0, 2))
    ours, theirs = Pipe()
    sender = threading.Thread(target=wire.send, args=(theirs, arrays))
    sender.start()
    received = wire.receive(ours)
    sender.join()
    for got, sent in zip(received, arrays, strict=True):
        assert (got.shape, got.tobytes(), got.flags.writeable) == (sent.shape, sent.tobytes(), True)
