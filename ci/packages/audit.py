"""Check the kernels of public packages, confirm their findings, and write one page of both.

    python ci/packages/audit.py FOLDER [PATTERN ...] [--jobs N] [-- FLAG_OF_CHECK ...]

Each script `confirm/PRESET--NAME.py` shows one fault without sparsecheck, and exits 1 if it does.
The page covers all that FOLDER holds, so an audit may be run in parts.
"""

import argparse
import ast
import fnmatch
import os
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sparsecheck.impls.packages import package_presets
from sparsecheck.reports import markdown
from sparsecheck.reports.report import replay_command
from sparsecheck.reports.writing import report_on_folders
from sparsecheck.run.folders import RUNS

CONFIRMATIONS = Path(__file__).parent / "confirm"
HEADERS = "Kernel", "Release", "Ran on", "Cases", "Logits", "Verdict"


def scripts_of(name: str) -> list[Path]:
    return sorted(CONFIRMATIONS.glob(f"{name}--*.py"))


def audit(name: str, folder: Path, flags: list[str]) -> None:
    (own := folder / name).mkdir(parents=True, exist_ok=True)
    package = package_presets()[name].package
    with (own / "check.log").open("w") as log:
        check = sys.executable, "-m", "sparsecheck", "check", name, f"--out={own}", *flags
        status = subprocess.run(check, stdout=log, stderr=log, check=False).returncode
    (own / "release").write_text(f"{package.distribution} {package.installed_release()}")
    print(f"{name}: exit {status}", flush=True)
    for script in scripts_of(name):
        ran = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
        # Python exits 1 on an exception too, and that confirms nothing.
        is_confirmed = ran.returncode == 1 and "Traceback" not in ran.stderr
        (own / f"{script.stem}.log").write_text(ran.stdout + ran.stderr)
        (own / f"{script.stem}.confirmed").write_text(ran.stdout * is_confirmed)


def confirmed_faults(name: str, own: Path) -> Iterator[str]:
    for script in scripts_of(name):
        if (mark := own / f"{script.stem}.confirmed").exists() and (shown := mark.read_text()):
            fault = ast.get_docstring(ast.parse(script.read_text())) or ""
            command = markdown.code(f"python ci/packages/confirm/{script.name}")
            yield f"{fault}\n\n{command} prints:\n\n{markdown.block(shown.strip())}"


def describe(name: str, own: Path) -> tuple[list[str], str]:
    """A kernel's row in the table, and its section."""
    report = report_on_folders([own], None, own)
    ((label, kernel),) = report.tally.kernels.items()
    devices = ", ".join(sorted({backend.emulator or backend.device for backend in kernel.backends}))
    release, verdict = (own / "release").read_text(), report.verdict_in_full(label)
    row = [name, release, devices, f"{kernel.judged:,}", str(kernel.styles), verdict]
    parts = [f"## {markdown.code(name)}", *confirmed_faults(name, own)]
    if report.findings:
        rows = ([f.symptom, f.case, replay_command(f)] for f in report.findings)
        parts.append(markdown.table(("Reported", "Case", "Reproducer"), rows))
    domain = str(package_presets()[name].capabilities.forward)
    return row, "\n\n".join([*parts, markdown.folded("Domain", markdown.code(domain))])


def write_page(folder: Path) -> Path:
    checked = [name for name in package_presets() if (folder / name / RUNS).exists()]
    described = [describe(name, folder / name) for name in checked]
    table = markdown.table(HEADERS, (row for row, _ in described))
    page = folder / "audit.md"
    page.write_text("\n\n".join(["# Audit", table, *(text for _, text in described)]) + "\n")
    return page


def main() -> None:
    words = [*sys.argv[1:], "--"]
    end = words.index("--")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'vllm.*'")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    arguments = parser.parse_intermixed_args(words[:end])
    names: dict[str, None] = {}
    for pattern in arguments.patterns:
        if not (matches := fnmatch.filter(package_presets(), pattern)):
            parser.error(f"{pattern} is no preset that `sparsecheck list` shows")
        names |= dict.fromkeys(matches)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        list(pool.map(lambda name: audit(name, arguments.folder, words[end + 1 : -1]), names))
    print(write_page(arguments.folder))


if __name__ == "__main__":
    main()
