"""The grid that opens a report: who is in it, what each cell says, and where it leads."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

from sparsecheck.reports.grid import build_grid
from sparsecheck.reports.summary import share_tables
from sparsecheck.reports.writing import report_on_folders
from support import ROOT
from support.runs import faulty, record_line, record_run

OUT = Path("out")
RIGHT, WRONG = "test_a.py::test_right", "test_a.py::TestB::test_wrong"


def report():
    return report_on_folders([OUT], None, OUT)


def written(name):
    return (OUT / name).read_text(encoding="utf-8")


def words(html):
    return " ".join(re.sub("<[^>]*>", " ", html.replace("<wbr>", "")).split())


def cells_on_the_page():
    """By row and operator: the cell's words, and those of the place that it leads to."""
    page, cells = written("report.html"), {}
    for row in page.partition("</table>")[0].split('<th scope="row">')[1:]:
        for target, cell in re.findall(r'href="#(.*?)".*?>(.*?)</a>', row, re.DOTALL):
            place = re.search(f'id="{target}".*?>(.*?)</(article|details)>', page, re.DOTALL)[1]
            op, _, text = words(cell).partition(" ")
            cells[words(row.partition("<small>")[0]), op] = text, words(place)
    return cells


def record_plan(kernel, **changes):
    """The released sample is of a partial plan."""
    line = json.loads((ROOT / "tests/samples/runs-v1.jsonl").read_text().splitlines()[2])
    line |= {"kernel": kernel, "coverage": line["coverage"] | changes}
    with (OUT / "runs.jsonl").open("a") as file:
        print(json.dumps(line), file=file)


def test_an_implementation_has_one_row_and_each_cell_its_own_worst_share():
    for op, share in (("dense", 0.5), ("nsa", 0.1), ("nsa", 0.3), ("nsa", 0.2)):
        record_line(OUT, "torch", op=op, share=share)
    record_line(OUT, "mine.py:f", "wrong", op="dense", share=7)
    report()
    assert written("report.md").splitlines()[2:6] == [
        "|  | nsa | dense |",
        "| --- | --- | --- |",
        "| mine.py:f |  | ❌ wrong 7.00 |",
        "| torch | ✅ pass 0.30 | ✅ pass 0.50 |",
    ]
    cells = cells_on_the_page()
    assert list(cells) == [("mine.py:f", "dense"), ("torch", "nsa"), ("torch", "dense")]
    assert cells["torch", "nsa"][0] == "✓ pass 0.30 3 cases"
    assert cells["torch", "dense"][1].startswith("torch dense ✓ pass")


def test_every_verdict_is_in_words_gravest_first_and_leads_to_its_reason():
    record_line(OUT, "absent", "not run", share=None, detail="needs a GPU")
    record_line(OUT, "forward")
    record_line(OUT, "forward", "refused", share=None)
    record_plan("forward", gaps=[], backward=None, forward="group=1..4")
    record_run(OUT, faulty(), "listed", seeds=[0])
    finding = json.loads(written("findings.jsonl")) | {"known": "mended upstream"}
    (OUT / "findings.jsonl").write_text(json.dumps(finding))
    record_line(OUT, "short")
    record_plan("short")
    record_line(OUT, "broken", "crash", share=None, detail="KeyError: 1")
    verdicts = report().verdicts
    expected = {
        "broken": ("✕ crash", "KeyError: 1"),
        "short": ("! partial", "--domain ragged=false"),
        "listed": ("◆ known", "mended upstream"),
        "forward": ("✓ pass 0.25 forward only, 1 refused", "holds for group=1..4"),
        "absent": ("○ not run", "needs a GPU"),
    }
    cells = cells_on_the_page()
    assert [name for name, _ in cells] == list(expected)
    for (name, _), (text, place) in cells.items():
        assert text.startswith(expected[name][0])
        assert expected[name][1] in place
        assert re.search(rf"\| {name} \| \S+ {verdicts[name]}", written("report.md"))


def test_tests_share_one_row_and_a_failing_one_is_named():
    record_line(OUT, "mine.py:f")
    record_line(OUT, RIGHT, share=0.75)
    record_line(OUT, WRONG, "wrong", share=3, symptom="wrong out")
    record_line(OUT, WRONG, op="dense")
    found = report()
    assert (found.headline, found.exit_status) == ("1 finding in 1 of 2 tests", 1)
    assert found.tally.compared == ["mine.py:f", "assert_correct"]
    cells = cells_on_the_page()
    assert [name for name, _ in cells] == ["assert_correct", "assert_correct", "mine.py:f"]
    text, place = cells["assert_correct", "nsa"]
    assert text == "✕ wrong 3.00 wrong out 1 of 2 tests, 2 cases"
    assert place.startswith(f"wrong out in the test {WRONG}")
    assert cells["assert_correct", "dense"][0] == "✓ pass 0.25 1 test, 1 case"

    kernels, _, tests = written("report.html").partition('id="tests"')
    assert RIGHT not in words(kernels)
    assert f"{RIGHT} ✓ pass 1 case worst 0.75" in words(tests)
    assert [[row[0] for row in table] for table in share_tables(found)] == [
        ["kernel", "mine.py:f"],
        ["assert_correct in", WRONG, WRONG, RIGHT],
    ]
    assert ElementTree.parse(OUT / "junit.xml").getroot().get("failures") == "1"


def test_the_headline_counts_kernels_and_tests_apart():
    for name, verdict in (("a", "wrong"), ("b", "pass"), (WRONG, "wrong")):
        record_line(OUT, name, verdict)
    assert report().headline == "2 findings in 1 of 2 kernels and the test"


def test_a_check_is_no_test_whatever_its_name_and_has_a_cell_before_any_result():
    record_line(OUT, "other")
    record_plan("mine.py::f")
    first = build_grid(report()).rows[0]
    assert (first.name, first.cells["nsa"].verdict) == ("mine.py::f", "partial")


def test_no_kernel_is_left_out_without_a_word():
    names = [f"k{number:03}" for number in range(230)]
    for name in names:
        record_line(OUT, name)
        record_plan(name, gaps=[], forward=f"of-{name}")
    report()
    assert [name for name, _ in cells_on_the_page()] == names
    assert f"leave out 220: {', '.join(names[10:])}." in written("report.html")
    summary = written("report.md")
    assert all(text in summary for text in ("of-k199", "And 30 more rows", "And 30 more kernels"))
