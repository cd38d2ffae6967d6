import json

import pytest

from sparsecheck.reports.reading import parse_row
from support import ROOT

LINE = (ROOT / "tests" / "samples" / "results-v1-closeness.jsonl").read_text().splitlines()[0]


@pytest.mark.parametrize("respell", [float, str])
def test_a_result_that_another_tool_wrote_again_is_of_the_same_case(respell):
    line = json.loads(LINE, parse_int=respell) | {"op": " NSA"}
    row, clean = parse_row(line), parse_row(json.loads(LINE))
    assert (row.op, row.seed, row.case) == ("nsa", "7", clean.case)
    assert repr(row.recipe) == repr(clean.recipe)
