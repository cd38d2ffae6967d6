"""The plugin loads in every suite, and --help should answer at once."""

import pytest

from support import python

SLOW = "numpy", "pydantic", "ml_dtypes", "psutil", "pynvml"


@pytest.mark.parametrize("command", ["sparsecheck --help", "pytest -q -s -p sparsecheck"])
def test_nothing_slow_is_imported_until_it_is_needed(tmp_path, command):
    (tmp_path / "pyproject.toml").write_text('[project]\ndependencies = ["sparsecheck"]')
    alone = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}  # other plugins import what they like
    run = python("-X", "importtime", "-m", *command.split(), cwd=tmp_path, **alone)
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "sparsecheck.files.config" in imported
    assert imported.isdisjoint(SLOW)
