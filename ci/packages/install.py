"""Install the kernels of public packages at pinned releases, without the rest of each package.

    python ci/packages/install.py FOLDER [NAME ...]

Put FOLDER on PYTHONPATH. Each NAME.toml beside this file has `[[source]]` tables:

    distribution, release   what to install, and what it is then known as
    repository              for one without a wheel: "owner/name" on GitHub, at the commit `release`
    files                   patterns of the files to keep, which are not edited

The folder NAME/, if there is one, is copied in too. It stands in for the modules that the
kernels' files import but that do no arithmetic, such as a package's settings.
"""

import argparse
import fnmatch
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path
from typing import NamedTuple

import platformdirs

HERE = Path(__file__).parent
CACHE = platformdirs.user_cache_path("sparsecheck") / "packages"
PLATFORMS = "manylinux1", "manylinux2014", *(f"manylinux_2_{n}" for n in range(17, 40))


class Source(NamedTuple):
    distribution: str
    release: str
    files: list[str]
    repository: str = ""


def download(source: Source, python: str) -> Path:
    """A wheel, or a zip of the repository."""
    folder = CACHE / f"{source.distribution}-{source.release}-{python}"
    if not (found := [*folder.glob("*.whl"), *folder.glob("*.zip")]):
        folder.mkdir(parents=True, exist_ok=True)
        for command in _by_git(source) if source.repository else _by_pip(source, python):
            subprocess.run(command, cwd=folder, check=True)
        found = [*folder.glob("*.whl"), *folder.glob("*.zip")]
    return found[0]


def _by_pip(source: Source, python: str) -> list[list[str]]:
    target = [f"--python-version={python}", *(f"--platform={name}_x86_64" for name in PLATFORMS)]
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", *target]
    return [[*pip, "--only-binary=:all:", f"{source.distribution}=={source.release}"]]


def _by_git(source: Source) -> list[list[str]]:
    url = f"https://github.com/{source.repository}"
    return [
        ["git", "init", "--quiet"],
        ["git", "fetch", "--quiet", "--depth=1", url, source.release],
        ["git", "archive", "--output=source.zip", "FETCH_HEAD"],
    ]


def install(source: Source, folder: Path, python: str) -> None:
    with zipfile.ZipFile(download(source, python)) as archive:
        for pattern in source.files:
            if not (names := fnmatch.filter(archive.namelist(), pattern)):
                sys.exit(f"{source.distribution} {source.release} has no {pattern}")
            archive.extractall(folder, names)
    record = folder / f"{source.distribution.replace('-', '_')}-{source.release}.dist-info"
    record.mkdir(exist_ok=True)
    (record / "METADATA").write_text(f"Name: {source.distribution}\nVersion: {source.release}\n")


def main() -> None:
    known = sorted(path.stem for path in HERE.glob("*.toml"))
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help=f"by default, all of {', '.join(known)}")
    parser.add_argument("--python", default="{}.{}".format(*sys.version_info), help="to run them")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(known):
        parser.error(f"{', '.join(unknown)} is not one of {', '.join(known)}")
    for name in arguments.names or known:
        for table in tomllib.loads((HERE / f"{name}.toml").read_text())["source"]:
            install(Source(**table), arguments.folder, arguments.python)
        if (HERE / name).is_dir():
            shutil.copytree(HERE / name, arguments.folder, dirs_exist_ok=True)


if __name__ == "__main__":
    main()
