import json
from pathlib import Path

import pytest

from sparsecheck.reports.baseline import Outcomes, compare_runs
from sparsecheck.reports.reading import parse_row, read_lines
from support.cli import results, run
from support.runs import Noisy, faulty, record_run


def compare(before, after, **sizes):
    record_run(Path("before"), before)
    record_run(Path("after"), after, **sizes)
    return run("report", "after", "--baseline", "before")


def changes_between(before, after):
    both = Outcomes(), Outcomes()
    for outcomes, folder in zip(both, (before, after), strict=True):
        for _, row in read_lines(folder / "results.jsonl", parse_row, []):
            outcomes.add(row)
    return compare_runs(*both, known=())


def test_a_new_failure_is_a_regression_in_every_form():
    outcome = compare(Noisy(), faulty())
    assert outcome.exit_code == 1
    forms = (Path("after", name).read_text() for name in ("report.html", "report.md", "junit.xml"))
    for text in (outcome.output, *forms):
        assert "wrong out in 4 cases that did not fail before" in text


def test_a_fix_is_told_and_is_no_regression():
    outcome = compare(faulty(), Noisy(), kernel="renamed")
    assert (outcome.exit_code, "wrong out no longer shows in 4 cases" in outcome.output) == (
        0,
        True,
    )


def test_a_failure_that_both_runs_have_is_no_regression_nor_is_a_longer_run():
    outcome = compare(faulty(), faulty(), seeds=range(6))
    assert (outcome.exit_code, "4 compared, of 4 cases before and 6 now" in outcome.output) == (
        0,
        True,
    )


def test_error_that_grew_within_its_tolerance_is_a_regression():
    outcome = compare(Noisy(2e-4), Noisy(7e-4))
    assert {line["verdict"] for line in results(Path("after"))} == {"pass"}
    assert (outcome.exit_code, "error grew: mine: out in float16 grew" in outcome.output) == (
        1,
        True,
    )
    assert "dq" not in outcome.output
    assert run("report", "before", "--baseline", "after").exit_code == 0


def test_growth_in_one_case_of_many_is_seen():
    before = record_run(Path("before"), Noisy(1e-5), seeds=range(30))
    record_run(Path("after"), Noisy(1e-5), seeds=range(29))
    record_run(Path("after"), Noisy(1.2e-3), seeds=[29])
    (change,) = changes_between(before, Path("after")).grown
    assert "in 1 of 30 cases" in change.text


@pytest.mark.parametrize("cases", [1, 3, 20])
def test_runs_of_a_kernel_that_does_not_repeat_give_no_alarm(cases):
    runs = [record_run(Path(str(n)), Noisy(7e-4, seed=n), seeds=range(cases)) for n in range(4)]
    assert [changes_between(a, b).regressions for a in runs for b in runs] == [[]] * 16


def test_a_race_that_moves_between_cases_gives_no_alarm():
    for name, struck in (("before", 0), ("after", 1)):
        lines = results(record_run(Path(name), Noisy()))
        lines[struck] |= {"verdict": "flaky", "symptom": "flaky"}
        Path(name, "results.jsonl").write_text("\n".join(map(json.dumps, lines)))
    changes = changes_between(Path("before"), Path("after"))
    assert (changes.regressions, changes.fixed) == ([], [])
    assert changes_between(record_run(Path("clean"), Noisy()), Path("after")).regressions


def test_no_shared_case_is_no_pass():
    outcome = compare(Noisy(), faulty(), seeds=[9])
    assert outcome.exit_code == 3
    assert "wrong out, in a case that the baseline lacks" in outcome.output
