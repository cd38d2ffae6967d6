import shutil
import subprocess
import tomllib
import zipfile

import pytest

import sparsecheck
from support import ROOT, python

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
FOLDERS = PROJECT["tool"]["setuptools"]["package-dir"]
SOURCES = ".py", ".toml", ".html", ".css"
OFFLINE = "--quiet", "--no-deps", "--no-build-isolation", "--no-index"


@pytest.fixture
def checkout(tmp_path):
    copy = tmp_path / "checkout"
    for folder in FOLDERS.values():
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, copy)
    return copy


def install_and_check(source, checkout, tmp_path):
    site = tmp_path / "site"
    installed = python("-m", "pip", "install", *OFFLINE, "--target", site, source)
    assert installed.returncode == 0, installed.stderr
    shutil.rmtree(checkout)
    found = python("-c", "import sparsecheck; print(sparsecheck.__file__)", PYTHONPATH=str(site))
    assert found.stdout.startswith(str(site))
    command = site / "bin" / "sparsecheck", "check", "torch", "--budget", "0"
    run = python(*command, cwd=tmp_path, PYTHONPATH=str(site))
    assert run.returncode == 0, run.stderr


def test_the_wheel_holds_every_module_and_runs(checkout, tmp_path):
    built = python("-m", "pip", "wheel", *OFFLINE, "--wheel-dir", tmp_path, checkout)
    assert built.returncode == 0, built.stderr
    (wheel,) = tmp_path.glob("*.whl")
    packed = zipfile.ZipFile(wheel).namelist()
    assert {name for name in packed if name.endswith(SOURCES)} == {
        f"{package.replace('.', '/')}/{path.relative_to(ROOT / folder)}"
        for package, folder in FOLDERS.items()
        for path in (ROOT / folder).rglob("*")
        if path.suffix in SOURCES
    }
    install_and_check(wheel, checkout, tmp_path)


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_a_git_url_installs_and_runs(checkout, tmp_path):
    git = "git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    install_and_check(f"git+{checkout.as_uri()}", checkout, tmp_path)


def test_the_import_contract_names_every_module_of_the_harness():
    contracts = PROJECT["tool"]["importlinter"]["contracts"]
    (contract,) = (c for c in contracts if c["name"] == "No floor imports the harness")
    files, folders = (list((ROOT / "harness").glob(p)) for p in ("[a-z]*.py", "*/__init__.py"))
    modules = {f"sparsecheck.{path.stem}" for path in (*files, *(f.parent for f in folders))}
    assert set(contract["forbidden_modules"]) == modules


def test_importing_needs_no_tensor_framework():
    program = (
        "import sys, sparsecheck, sparsecheck.cli, sparsecheck.commands, sparsecheck.plugin\n"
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
