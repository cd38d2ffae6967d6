"""Merging, damaged input, and text that stays text."""

import json
import shutil
import tracemalloc
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from rich.console import Console

from sparsecheck.recipes.kernel import KernelRef
from sparsecheck.reports.reading import parse_row, read_lines
from sparsecheck.reports.tally import Tally
from sparsecheck.reports.terminal import print_summaries
from sparsecheck.reports.writing import report_on_folders
from sparsecheck.run.summary import Summary
from sparsecheck.spec.verdict import Status
from support import ROOT
from support.cli import QUICK, plain, results, run
from support.runs import Noisy, faulty, multiply, record_run

HOSTILE = "<script>x</script> | `a` ``` *b* _c_ [d](e) $f$ &amp; {{ 7 * 7 }} ]]> @g é"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


def page(folder):
    return Page(Path(folder, "report.html").read_text(encoding="utf-8"))


def test_folders_merge_once_however_often_they_are_named():
    record_run(Path("a"), Noisy(), "right")
    record_run(Path("b"), faulty(), "wrong")
    for sources in (("a", "b", "a"), ("merged", "b/results.jsonl")):
        assert run("report", *sources, "--out", "merged").exit_code == 1
        assert results(Path("merged")) == results(Path("a")) + results(Path("b"))
    shutil.rmtree("b")
    (case_file,) = Path("merged/cases").iterdir()
    merged = page("merged")
    for words in ("1 finding in 1 of 2 kernels", f"replay {case_file}", "seed 7", "numpy model"):
        assert words in merged.text
    assert merged.tags.count("svg") == 2 + 3 + 5  # of the finding, trends and tensors
    assert all(link.startswith(("#", "data:")) for link in merged.links)
    suites = ElementTree.parse("merged/junit.xml").getroot()
    assert (suites.get("tests"), suites.get("failures")) == ("2", "1")


def test_a_later_run_has_its_own_verdict_and_lists_the_earlier_finding():
    record_run(Path("out"), faulty(), "old")
    outcome = run("check", plain("right"), *QUICK, "--out", "out")
    assert (outcome.exit_code, "1 earlier finding" in outcome.output) == (0, True)
    (case_file,) = Path("out/cases").iterdir()
    assert "cases passed" in page("out").text
    assert case_file.name in page("out").text

    assert run("report", record_run(Path("other"), Noisy()), "--out", "out").exit_code == 0
    assert case_file.name in page("out").text
    assert "old" in {line["kernel"] for line in results(Path("out"))}


def test_names_and_errors_stay_text_in_every_form():
    lines = results(record_run(Path("out"), faulty(), HOSTILE))
    lines[1] |= {"verdict": "crash", "symptom": HOSTILE, "detail": f"{HOSTILE}\n\x00\x1b\ud800"}
    lines[2] |= {"verdict": "not run", "detail": HOSTILE}
    lines[3]["run"]["environment"] = {HOSTILE: HOSTILE}
    Path("out/results.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert run("report", "out").exit_code == 1

    assert "script" not in page("out").tags
    assert f"{HOSTILE}\n\\x00\\x1b\\ud800" in page("out").text
    summary = Page(
        MarkdownIt("commonmark").enable("table").render(Path("out/report.md").read_text())
    )
    assert not {"script", "em", "a"} & set(summary.tags)
    assert f"{HOSTILE}: {HOSTILE}" in summary.text
    assert f"not run: {HOSTILE}" in summary.text
    assert ElementTree.parse("out/junit.xml").find("testsuite").get("name") == HOSTILE


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_results_saved_by_an_editor_and_cut_off_open_with_a_warning(encoding):
    file = record_run(Path("out"), Noisy()) / "results.jsonl"
    file.write_bytes(file.read_text().replace("\n", "\r\n\r\n")[:-500].encode(encoding))
    outcome = run("report", "out")
    assert (outcome.exit_code, "3 cases passed" in outcome.output) == (0, True)
    assert "line 7 is cut off" in outcome.output
    assert "line 7 is cut off" in page("out").text


def test_a_newer_format_is_refused_by_name_and_nothing_is_written():
    file = record_run(Path("out"), Noisy()) / "results.jsonl"
    file.write_text(file.read_text() + '{"version": 2}\n')
    outcome = run("report", "out", "--out", "new")
    assert (outcome.exit_code, Path("new").exists()) == (2, False)
    assert "results format version 2" in outcome.output


def test_no_results_are_no_pass():
    assert "expected one that holds results.jsonl" in run("report", "nowhere").output
    Path("results.jsonl").touch()
    assert run("report", ".").exit_code == 3
    assert "Nothing was checked" in page(".").text


def test_the_released_samples_open_whole():
    for name in ("results", "findings"):
        samples = sorted((ROOT / "tests" / "samples").glob(f"{name}-v1*.jsonl"))
        Path(f"{name}.jsonl").write_text("".join(sample.read_text() for sample in samples))
    outcome = run("report", ".", "--baseline", ".")
    assert (outcome.exit_code, "warning" in outcome.output) == (0, False)
    for words in ("mine.py:nsa", "tilelang is not installed", "a query sees one key too far ahead"):
        assert words in page(".").text


def test_the_page_stays_small_whatever_the_results_hold():
    (line,) = results(record_run(Path("out"), faulty(), seeds=[0]))
    finding = json.loads(Path("out/findings.jsonl").read_text())
    for name, stored in (("results", line), ("findings", finding)):
        many = (stored | {"kernel": f"k{n}", "detail": "x" * 20_000} for n in range(1000))
        Path(f"out/{name}.jsonl").write_text("\n".join(map(json.dumps, many)))
    run("report", "out")
    assert Path("out/report.html").stat().st_size < 2.5e6
    text = page("out").text
    assert "Left out: 850 more findings" in text
    assert text.count("Only the first 200 have details") == 800


def test_memory_grows_no_faster_than_the_results_and_keeps_no_line():
    source, peaks = record_run(Path("out"), Noisy()), []
    for count in (1500, 6000):
        file, tally = multiply(source, Path(str(count)), count) / "results.jsonl", Tally()
        tracemalloc.start()
        for _, row in read_lines(file, parse_row, []):
            tally.add(row)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 4.2 * peaks[0]
    assert peaks[1] < file.stat().st_size / 2


def test_a_kernels_verdict_is_that_of_its_gravest_finding(tmp_path):
    class Crashing(Noisy):
        def launch(self, *arguments):
            return replace(super().launch(*arguments), outcome=Status.CRASH, detail="KeyError: 1")

    record_run(tmp_path, Crashing(), seeds=[0])
    record_run(tmp_path, faulty(), seeds=[1])
    assert report_on_folders([tmp_path], None, tmp_path).verdicts == {"mine": "wrong"}


def test_the_released_record_of_a_run_opens_whole():
    Path("results.jsonl").touch()
    Path("runs.jsonl").write_text((ROOT / "tests" / "samples" / "runs-v1.jsonl").read_text())
    outcome = run("report", ".")
    assert (outcome.exit_code, "warning" in outcome.output) == (3, False)
    assert all(words in page(".").text for words in ("--domain ragged=false", "out.isnan()"))


def test_a_wide_table_leaves_room_for_a_kernel_s_name():
    console = Console(width=80, record=True)
    print_summaries(console, [Summary(KernelRef("fla.nsa_full"), ops={"nsa-full"})])
    header, _, row, *_ = console.export_text().splitlines()
    assert (header.split()[:2], row.split()[0]) == (["kernel", "verdict"], "fla.nsa_full")
