"""Check the real kernel of each shipped fault, in the releases before and after its fix.

    python ci/shipped/real/compare.py FOLDER [NAME ...] [--jobs N] [--out DIR] [-- CHECK_FLAG ...]

Releases that FOLDER lacks are installed there. A fault is caught if a case fails before its fix,
and not so after it: a release may have other faults too. It exits 1 unless each is caught.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).resolve().parent
PACKAGES = HERE.parents[1] / "packages"
sys.path.append(str(PACKAGES))

from install import Source, install  # noqa: E402

FAULTS = tomllib.loads((HERE / "releases.toml").read_text())
SIDES = "before", "after"
VERDICTS = {0: "pass", 3: "no finding, but not all was judged"}  # by exit status


class Release(NamedTuple):
    name: str  # of the fault
    side: str
    folder: Path
    out: Path

    def install(self) -> None:
        fault = FAULTS[self.name]
        distribution, repository = fault["distribution"], fault.get("repository", "")
        source = Source(distribution, fault[self.side], fault["files"], repository)
        install(source, self.folder, "{}.{}".format(*sys.version_info))
        if distribution == "vllm":
            for stand_ins in (PACKAGES / "vllm", HERE / "stand_ins"):
                shutil.copytree(stand_ins, self.folder, dirs_exist_ok=True)

    def run(self, *command: str | Path, flags: list[str]) -> int:
        fault = FAULTS[self.name]
        kernel = f"{HERE / 'adapters.py'}:{fault['kernel']}", *fault.get("flags", ())
        paths = os.pathsep.join(filter(None, (str(self.folder), os.environ.get("PYTHONPATH"))))
        with self.out.with_suffix(".log").open("a") as log:
            return subprocess.run(
                [sys.executable, "-m", "sparsecheck", *command, *kernel, *flags],
                env=os.environ | {"PYTHONPATH": paths},
                stdout=log,
                stderr=log,
            ).returncode

    def check(self, flags: list[str]) -> None:
        status = self.run("check", flags=[f"--out={self.out}", *flags])
        verdict = _verdict(status, self.out)
        print(f"{self.name:25} {self.side:6} {FAULTS[self.name][self.side][:8]:8}  {verdict}")

    def replay(self, case: Path, flags: list[str]) -> dict[str, str | None]:
        out = self.out / "replays" / case.stem
        device = [flag for flag in flags if flag.startswith("--device=")]
        self.run("replay", case, flags=["--budget=0", f"--out={out}", *device])
        return _symptoms(out)


def _lines(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def _findings(out: Path) -> list[dict[str, Any]]:
    return _lines(out / "findings.jsonl")


def _symptoms(out: Path) -> dict[str, str | None]:
    """Of each case that was judged; None is a pass."""
    rows = (row for row in _lines(out / "results.jsonl") if row["verdict"] in ("pass", "wrong"))
    return {json.dumps(row["recipe"] | {"rounding": None}): row["symptom"] for row in rows}


def _verdict(status: int, out: Path) -> str:
    return "; ".join(f["symptom"] for f in _findings(out)) or VERDICTS.get(status, "error")


def is_caught(before: Release, after: Release, flags: list[str]) -> bool:
    earlier, later = _symptoms(before.out), _symptoms(after.out)
    for finding in _findings(before.out):  # its shrunk case is in neither plan
        case = before.out / "cases" / finding["case_file"]
        earlier |= before.replay(case, flags)
        later |= after.replay(case, flags)
    changes = {
        f"{symptom} -> {later[case] or 'pass'}"
        for case, symptom in earlier.items()
        if symptom and later.get(case, symptom) != symptom
    }
    print(f"{before.name:25} the fix   {'; '.join(sorted(changes)) or 'changes no failed case'}")
    return bool(changes)


def main() -> int:
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    words = [*sys.argv[1:], "--"]
    end = words.index("--")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="faults; by default, all")
    parser.add_argument("--jobs", type=int, default=1, help="checks that run at once")
    parser.add_argument("--out", type=Path, help="where to put a new folder of logs and reports")
    arguments, flags = parser.parse_intermixed_args(words[:end]), words[end + 1 : -1]
    if unknown := set(arguments.names) - set(FAULTS):
        parser.error(f"{', '.join(sorted(unknown))} is no fault in releases.toml")
    if arguments.out:
        arguments.out.mkdir(parents=True, exist_ok=True)
    out = Path(tempfile.mkdtemp(prefix="real-", dir=arguments.out))
    folder = arguments.folder.resolve()
    pairs = [
        [Release(name, side, folder / name / side, out / f"{name}-{side}") for side in SIDES]
        for name in arguments.names or FAULTS
    ]
    releases = [release for pair in pairs for release in pair]
    for release in releases:
        if not release.folder.exists():
            release.install()
    with ThreadPoolExecutor(arguments.jobs) as pool:
        list(pool.map(lambda release: release.check(flags), releases))
        caught = sum(pool.map(lambda pair: is_caught(*pair, flags), pairs))
    print(f"{caught} of {len(pairs)} faults are caught. Logs and reports: {out}")
    return int(caught < len(pairs))


if __name__ == "__main__":
    sys.exit(main())
