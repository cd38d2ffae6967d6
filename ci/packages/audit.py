"""Check the kernels of public packages, confirm their findings, and write one page of both.

    python ci/packages/audit.py FOLDER [PATTERN ...] [--jobs N] [-- FLAG_OF_CHECK ...]

The page covers all that FOLDER holds, so an audit may be run in parts. It exits 1 unless each
kernel there passes, or has only findings that a script confirms.
"""

import argparse
import fnmatch
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from confirmations import CONFIRMATIONS
from page import Audit

from sparsecheck.impls.packages import package_presets


def check(name: str, folder: Path, flags: list[str]) -> None:
    own = folder / name
    if (own / "release").exists():  # an earlier audit's saved cases would give a head start
        shutil.rmtree(own)
    own.mkdir(exist_ok=True)
    package = package_presets()[name].package
    release = re.sub(r"(?<=^[0-9a-f]{7})[0-9a-f]{33}$", "", package.installed_release())  # a commit
    (own / "release").write_text(f"{package.distribution} {release}")
    with (own / "check.log").open("w") as log:
        own_flags = f"--out={own}", "--jobs=1"  # other checks have the other cores
        command = sys.executable, "-m", "sparsecheck", "check", name, *own_flags, *flags
        status = subprocess.run(command, stdout=log, stderr=log).returncode
    print(f"{name}: exit {status}", flush=True)


def main() -> int:
    words = [*sys.argv[1:], "--"]
    end = words.index("--")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'vllm.*'")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--only", choices=("checks", "scripts", "page"))
    arguments, flags = parser.parse_intermixed_args(words[:end]), words[end + 1 : -1]
    names: dict[str, None] = {}
    for pattern in arguments.patterns:
        if not (matches := fnmatch.filter(package_presets(), pattern)):
            parser.error(f"{pattern} is no preset that `sparsecheck list` shows")
        names |= dict.fromkeys(matches)
    (folder := arguments.folder).mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        if arguments.only in (None, "checks"):
            list(pool.map(lambda name: check(name, folder, flags), names))
        if arguments.only in (None, "scripts"):
            due = [one for one in CONFIRMATIONS if one.symptoms.keys() & names]
            list(pool.map(lambda one: one.run(folder), due))
    audit = Audit(folder)
    (page := folder / "audit.md").write_text(audit.page())
    print(audit.headline, page, sep="\n")
    return int(not audit.is_settled)


if __name__ == "__main__":
    sys.exit(main())
