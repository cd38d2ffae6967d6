import pytest

from sparsecheck import InputError
from sparsecheck.files.known_failures import KnownFailure, read_known_failures
from support import ROOT

TEXT = (ROOT / "tests" / "samples" / "known-failures-v1.toml").read_text()


def read(tmp_path, content):
    (tmp_path / "known.toml").write_bytes(content)
    return read_known_failures(tmp_path / "known.toml")


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("symptom", "Symptom").replace("[[failure]]", "[[FAILURE]]").encode(),
    ],
)
def test_version_1_opens_as_people_save_it(tmp_path, content):
    (entry,) = read(tmp_path, content)
    assert entry == KnownFailure("my_kernels.py:nsa", "wrong out", "not rescaled", "fix in review")
    assert entry.matches("my_kernels.py:nsa", "Wrong  out", ["the accumulator is not rescaled"])
    assert not entry.matches("my_kernels.py:nsa", "wrong out", ["block counts are ignored"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 1", "version = 2", "needs a newer sparsecheck"),
        ("symptom", "sympton", "did you mean symptom"),
        ('symptom = "wrong out"', "", "failure 1 has no symptom"),
        ('"wrong out"', "3", "symptom of failure 1 is 3; expected text"),
        ("[[failure]]", "[failure]", r"expected tables that each start with \[\[failure"),
        ("[[failure]]", "[[failure", "is not a TOML file"),
    ],
)
def test_a_malformed_file_is_named(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, TEXT.replace(old, new).encode())
