import json

import pytest

from sparsecheck.reports.reading import parse_row
from support import ROOT
from support.cli import results
from support.runs import faulty, record_run

LINE = (ROOT / "tests" / "samples" / "results-v1-closeness.jsonl").read_text().splitlines()[0]


@pytest.mark.parametrize("respell", [float, str])
def test_a_result_that_another_tool_wrote_again_is_of_the_same_case(respell):
    line = json.loads(LINE, parse_int=respell) | {"op": " NSA"}
    row, clean = parse_row(line), parse_row(json.loads(LINE))
    assert (row.op, row.seed, row.case) == ("nsa", "7", clean.case)
    assert repr(row.recipe) == repr(clean.recipe)


def keys_in(value, path=""):
    if not isinstance(value, dict) or path == "/run/environment":  # it holds what is found
        return {path}
    return {key for name, item in value.items() for key in keys_in(item, f"{path}/{name}")}


def test_a_new_result_has_every_key_of_version_1(tmp_path, monkeypatch):
    monkeypatch.setattr("sparsecheck.run.results.describe_environment", dict)  # it runs tools
    record_run(tmp_path, faulty(), seeds=[0])
    assert keys_in(json.loads(LINE)) - keys_in(results(tmp_path)[0]) == set()
