"""Run the default check on each shipped fault and on its right twin, and print the score.

    python ci/shipped/score.py [NAME ...] [--jobs N]

It exits 1 unless 90% of the faults are caught and every twin passes.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).parent
FAULTS = tomllib.loads((HERE / "faults.toml").read_text())
TWINS = list(dict.fromkeys(fault["model"] for fault in FAULTS.values()))
VERDICTS = {0: "pass", 1: "caught", 3: "partial"}  # by exit status
TARGET = 0.9


def check(name: str, folder: Path, *flags: str) -> str:
    command = [sys.executable, "-m", "sparsecheck", "check", f"{HERE / 'kernels.py'}:{name}"]
    with folder.with_suffix(".log").open("w") as log:
        run = subprocess.run([*command, "--out", folder, *flags], stdout=log, stderr=log)
    return VERDICTS.get(run.returncode, "error")


def judge(name: str, out: Path) -> str:
    folder, start = out / name, time.monotonic()
    # A default check begins with its plan, so a fault that the plan finds needs no more.
    verdict = check(name, folder, "--budget", "0") if name in FAULTS else ""
    if verdict != "caught":
        verdict = check(name, folder)
    symptom = ""
    if verdict == "caught":
        symptom = json.loads((folder / "findings.jsonl").read_text().splitlines()[0])["symptom"]
    print(f"{name:26} {verdict:8} {time.monotonic() - start:4.0f} s  {symptom}", flush=True)
    return verdict


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="faults and twins; by default, all")
    parser.add_argument("--jobs", type=int, default=1, help="checks that run at once")
    parser.add_argument("--out", type=Path, help="where to put a new folder of logs and reports")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {*FAULTS, *TWINS}:
        parser.error(f"{', '.join(sorted(unknown))} is no fault or model in faults.toml")
    names = arguments.names or [*TWINS, *FAULTS]
    if arguments.out:
        arguments.out.mkdir(parents=True, exist_ok=True)
    out = Path(tempfile.mkdtemp(prefix="shipped-", dir=arguments.out))
    with ThreadPoolExecutor(arguments.jobs) as pool:
        verdicts = dict(zip(names, pool.map(lambda name: judge(name, out), names), strict=True))

    faults, twins = ([name for name in names if name in kind] for kind in (FAULTS, TWINS))
    caught = sum(verdicts[name] == "caught" for name in faults)
    at_first = sum(FAULTS[name].get("first_run") == "caught" for name in faults)
    passed = sum(verdicts[name] == "pass" for name in twins)
    print(f"{caught} of {len(faults)} faults are caught, and {at_first} were on their first run")
    print(f"{passed} of {len(twins)} twins pass. Logs and reports: {out}")
    return int(caught < TARGET * len(faults) or passed < len(twins))


if __name__ == "__main__":
    sys.exit(main())
