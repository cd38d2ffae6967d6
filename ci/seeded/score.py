"""Seed one fault at a time into a copy of the public kernels, check it, and score its cause.

    python ci/seeded/score.py KERNELS [NAME ...] [--jobs N]

KERNELS is the folder that ci/packages/install.py filled. A subject's name checks it unedited.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from sparsecheck.properties.mutants.answers import Answer, answer

HERE = Path(__file__).parent
SUBJECTS: dict[str, str] = tomllib.loads((HERE / "subjects.toml").read_text())


class Seed(NamedTuple):
    subject: str
    mistake: str
    file: str
    line: int
    old: str  # occurs exactly once in that line
    new: str
    causes: list[str]  # model-labelled: the ids of those that compute what it does, if any
    in_words: Sequence[str] = ()  # and of those that state its mistake, but miss a side effect
    lines: Sequence[int] = ()  # others of its file, at which that mistake can be mended as well

    @property
    def labels(self) -> list[str]:
        return [*self.causes, *self.in_words, *map(self.place, (self.line, *self.lines))]

    @property
    def strict_labels(self) -> list[str]:
        return [*self.causes, self.place(self.line)]

    def place(self, line: int) -> str:
        return f"{Path(self.file).name}:{line}"


class Outcome(NamedTuple):
    status: int
    findings: list[dict[str, Any]]

    @property
    def ties(self) -> list[list[str]]:
        ids = (finding["cause_ids"] for finding in self.findings)
        return [[one for each in tie for one in by_line(each)] for tie in ids]


def by_line(cause_id: str) -> list[str]:
    """The id of an edit that spans several lines, such as "a.py:3-4", stands for each."""
    if not (span := re.fullmatch(r"(.+:)(\d+)-(\d+)", cause_id)):
        return [cause_id]
    return [f"{span[1]}{line}" for line in range(int(span[2]), int(span[3]) + 1)]


def seeded_source(seed: Seed, kernels: Path) -> str:
    lines = (kernels / seed.file).read_text(encoding="utf-8").split("\n")
    if lines[seed.line - 1].count(seed.old) != 1:
        sys.exit(f"{seed.old!r} is not in {seed.file}:{seed.line} exactly once")
    lines[seed.line - 1] = lines[seed.line - 1].replace(seed.old, seed.new)
    return "\n".join(lines)


def check(subject: str, kernels: Path, out: Path) -> Outcome:
    command = [sys.executable, "-m", "sparsecheck", "check", *shlex.split(SUBJECTS[subject])]
    settings = os.environ | {"PYTHONPATH": str(kernels)}
    with Path(f"{out}.log").open("w") as log:
        run = subprocess.run(
            [*command, "--jobs", "1", "--out", out], stdout=log, stderr=log, env=settings, cwd=HERE
        )
    lines = [line for file in out.glob("findings.jsonl") for line in file.read_text().splitlines()]
    return Outcome(run.returncode, [*map(json.loads, lines)])


def check_seeded(seed: Seed, kernels: Path, out: Path) -> Outcome:
    with tempfile.TemporaryDirectory() as copy:
        shutil.copytree(kernels, copy, dirs_exist_ok=True)
        Path(copy, seed.file).write_text(seeded_source(seed, kernels), encoding="utf-8")
        return check(seed.subject, Path(copy), out)


def judge(name: str, seed: Seed | None, kernels: Path, out: Path) -> Outcome:
    start = time.monotonic()
    outcome = check_seeded(seed, kernels, out / name) if seed else check(name, kernels, out / name)
    words = f"exit {outcome.status}, findings {len(outcome.findings)}"
    if seed:
        matched = "; ".join(" or ".join(tie) for tie in outcome.ties if tie) or "nothing"
        words += f", matches {matched} ({answer(outcome.ties, seed.labels)})"
    print(f"{name:48}{time.monotonic() - start:4.0f} s  {words}", flush=True)
    return outcome


def print_score(scored: list[tuple[Seed, Outcome]]) -> None:
    """A fault that was missed is silent, and has not given one finding."""
    for title, field in ((f"Of {len(scored)} faults", "labels"), ("Strictly", "strict_labels")):
        answers = Counter(answer(outcome.ties, getattr(seed, field)) for seed, outcome in scored)
        print(f"{title}:", ", ".join(f"{answers[each]} {each}" for each in Answer))
    findings = Counter(len(outcome.findings) for _, outcome in scored)
    print("Findings:", ", ".join(f"{n} with {each}" for each, n in sorted(findings.items())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kernels", type=lambda text: Path(text).resolve())
    parser.add_argument("names", nargs="*", help="faults and subjects; by default, every fault")
    parser.add_argument("--faults", type=Path, default=HERE / "faults.toml", help="another set")
    parser.add_argument("--jobs", type=int, default=1, help="checks that run at once")
    arguments = parser.parse_intermixed_args()
    tables = tomllib.loads(arguments.faults.read_text(encoding="utf-8"))
    seeds = {name: Seed(**table) for name, table in tables.items()}
    names, kernels = arguments.names or [*seeds], arguments.kernels
    if unknown := set(names) - {*seeds, *SUBJECTS}:
        parser.error(f"{', '.join(sorted(unknown))} is no fault or subject")
    for name in seeds.keys() & names:  # so that another release is refused before any check
        seeded_source(seeds[name], kernels)
    out = Path(tempfile.mkdtemp(prefix="seeded-"))
    print(f"Logs and reports: {out}", flush=True)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        outcomes = pool.map(lambda name: judge(name, seeds.get(name), kernels, out), names)
        print_score(
            [(seeds[n], each) for n, each in zip(names, outcomes, strict=True) if n in seeds]
        )


if __name__ == "__main__":
    main()
