"""The plugin loads in every suite, and --help should answer at once."""

import pytest

from support import python

SLOW = "numpy", "pydantic", "ml_dtypes", "psutil", "pynvml"


@pytest.mark.parametrize("command", ["sparsecheck --help", "pytest -q -s"])
def test_nothing_slow_is_imported_until_it_is_needed(tmp_path, command):
    (tmp_path / "pyproject.toml").write_text('[project]\ndependencies = ["sparsecheck"]')
    run = python("-X", "importtime", "-m", *command.split(), cwd=tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "sparsecheck.files.config" in imported
    assert imported.isdisjoint(SLOW)
