import pytest

from sparsecheck import InputError
from sparsecheck.bisect.workspace import read_observation
from sparsecheck.files.case_file import read_case
from sparsecheck.files.config import read_config
from sparsecheck.files.known_failures import read_known_failures
from sparsecheck.reports.reading import parse_row, read_lines
from support import ROOT

READERS = {
    "case-v1.json": read_case,
    "config-v1.toml": lambda path: read_config(path.parent),
    "known-failures-v1.toml": read_known_failures,
    "results-v1.jsonl": lambda path: [text for text, _ in read_lines(path, parse_row, [])],
    "bisect-record-v1.json": read_observation,
}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("sample", READERS)
def test_every_kind_of_file_reads_alike_in_every_unicode_form(tmp_path, sample, encoding):
    text, path = (ROOT / "tests" / "samples" / sample).read_text(), tmp_path / "pyproject.toml"
    path.write_text(text)
    clean = READERS[sample](path)
    path.write_text(text, encoding, newline="\r\n")
    assert clean
    assert READERS[sample](path) == clean


def test_a_code_page_is_not_guessed(tmp_path):
    (tmp_path / "known.toml").write_text("# Zoë\n", "cp1252")
    with pytest.raises(InputError, match=r"known\.toml.*'utf-8' codec can't decode byte 0xeb"):
        read_known_failures(tmp_path / "known.toml")
