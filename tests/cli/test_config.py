"""`[tool.sparsecheck]`, as people write it."""

import os
import shutil
from pathlib import Path

import pytest

from sparsecheck.files.config import read_config
from sparsecheck.files.overrides import read_reference
from sparsecheck.recipes.domain import Domain, override
from sparsecheck.spec.errors import InputError
from support import KERNELS, ROOT
from support.cli import results, run
from support.suites import run_pytest

SAMPLE = (ROOT / "tests" / "samples" / "config-v1.toml").read_text()


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def meaning(text, encoding="utf-8"):
    Path("pyproject.toml").write_bytes(text.encode(encoding))
    config = read_config(Path.cwd())
    ref = read_reference("", None, None, None, config)
    return config | {"domain": repr(override(Domain(), ref.domain)), "convention": ref.conventions}


def test_the_released_sample_reads_whole():
    config = meaning(SAMPLE)
    assert config["domain"] == "Domain(dtype='float16', group='1,2', knob.Stages='2,3')"
    assert (config["budget"], config["seed"], config["large"], config["op"]) == (
        5,
        3,
        False,
        ["nsa"],
    )
    assert len(config) == 20


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "\r\n"),
        ("tool.sparsecheck", "Tool.SparseCheck"),
        ("compile-timeout", "Compile_Timeout"),
        ('"cpu"', '" CPU "'),
        ('"fp16"', '"half"'),
        ('dtype = "fp16"', 'DType = "torch.float16"'),
        ("[1, 2]", '"1..2"'),
        ("budget = 5", 'budget = "5.0"'),
        ("version = 1", 'version = "1"'),
        ("large = false", 'large = "False"'),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_another_spelling_means_the_same(old, new, encoding):
    assert old in SAMPLE
    assert meaning(SAMPLE.replace(old, new), encoding) == meaning(SAMPLE)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("budgett = 1", "did you mean budget"),
        ("domain = {grop = 1}", "did you mean group"),
        ("seed = 1.5", "seed is 1.5"),
        ("budget = true", "budget is True; expected a number"),
        ("out = 3", "expected text"),
        ("version = 2", "needs a newer sparsecheck"),
        ("seed = ", "is not a TOML file"),
    ],
)
def test_a_mistake_names_the_file_and_the_cause(line, message):
    with pytest.raises(InputError, match=f"pyproject.toml.*{message}"):
        meaning(f"[tool.sparsecheck]\n{line}")
    assert run("check").exit_code == 2


def test_a_project_that_does_not_name_us_is_not_read():
    assert meaning("[tool.other")["convention"] == {}
    assert meaning("author = 'Zoë'", "cp1252")["convention"] == {}


def test_it_gives_defaults_from_any_folder_and_flags_beat_it(tmp_path):
    shutil.copy(KERNELS / "plain.py", tmp_path)
    Path("pyproject.toml").write_text(
        '[tool.sparsecheck]\nkernels = ["plain.py:right"]\nlike = "nsa"\nout = "mine"\nseed = 3\n'
        'profile = "smoke"\ndomain = {dtype = "half", group = 2, head_dim = 16, length = "1..9"}'
    )
    Path("deeper").mkdir()
    os.chdir("deeper")
    assert run("check", "--domain", "group=3", "--budget", "0").exit_code == 0
    line = results(tmp_path / "mine")[0]
    recipe = line["recipe"]
    assert (line["kernel"], line["run"]["seed"]) == ("../plain.py:right", 3)
    assert (recipe["dtype"], recipe["group"], recipe["head_dim"]) == ("float16", 3, 16)

    Path("test_it.py").write_text("def test_it(check_kernel): check_kernel('torch')")
    assert "2 passed" in run_pytest().stdout
    assert results(tmp_path / "mine")[-1]["run"]["seed"] == 3
