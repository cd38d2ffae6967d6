"""Each way of installing gives the whole package, outside the checkout."""

import shutil
import subprocess
from pathlib import Path

import pytest

import sparsecheck
from support import ROOT, python

PACKAGE = ROOT / "src" / "sparsecheck"
FOLDERS = "src", "oracle", "impls", "properties"
OFFLINE = "--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--no-compile"


def git(checkout, *command):
    who = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    subprocess.run(["git", "-C", checkout, *who, *command], check=True, capture_output=True)


def as_wheel(checkout, folder):
    built = python("-m", "build", "--no-isolation", "--outdir", folder, checkout)  # from an sdist
    assert built.returncode == 0, built.stderr
    return next(folder.glob("*.whl"))


def as_git_url(checkout, folder):
    return f"git+{checkout.as_uri()}"


def as_zip(checkout, folder):
    """pip unpacks its links as small text files."""
    git(checkout, "archive", "--prefix=sparsecheck/", "--output", folder / "source.zip", "HEAD")
    return folder / "source.zip"


def files_in(folder):
    """Through links too."""
    inside = (path for path in folder.iterdir() if path.name != "__pycache__")
    return {
        Path(path.name, part)
        for path in inside
        for part in (files_in(path) if path.is_dir() else ".")
    }


@pytest.mark.parametrize("source_of", [as_wheel, as_git_url, as_zip])
def test_an_install_holds_every_file_and_runs(source_of, tmp_path):
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, checkout / folder, symlinks=True)
    for file in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / file, checkout)
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
        git(checkout, *command)
    installed = python(
        "-m", "pip", "install", *OFFLINE, "--target", site, source_of(checkout, tmp_path)
    )
    assert installed.returncode == 0, installed.stderr
    shutil.rmtree(checkout)
    assert files_in(site / "sparsecheck") == files_in(PACKAGE)

    found = python("-c", "import sparsecheck; print(sparsecheck.__file__)", PYTHONPATH=str(site))
    assert found.stdout.startswith(str(site))
    command = site / "bin" / "sparsecheck", "check", "torch", "--profile", "smoke"
    run = python(*command, cwd=tmp_path, PYTHONPATH=str(site))
    assert run.returncode == 0, run.stderr


def test_importing_needs_no_tensor_framework():
    program = (
        "import sys, sparsecheck.cli.app, sparsecheck.cli.commands, sparsecheck.plugin\n"
        "sparsecheck.Case, sparsecheck.Domain, sparsecheck.assert_correct\n"
        "print({'torch', 'triton', 'tilelang'} & set(sys.modules))"
    )
    assert python("-c", program).stdout == "set()\n"


def test_the_released_names_stay():
    released = {"Case", "CaseView", "Conventions", "Domain", "InputError", "adapter"}
    released |= {
        "assert_correct",
        "save_case",
        "import_file",
        "torch_nsa",
        "triton_nsa",
        "tilelang_nsa",
    }
    assert released <= set(sparsecheck.__all__)
    for name in released - {"triton_nsa", "tilelang_nsa"}:
        assert getattr(sparsecheck, name).__name__ == name
