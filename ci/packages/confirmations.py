"""The scripts in `confirm/`. Each shows one fault without sparsecheck, and exits 1 if it does."""

import ast
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

SCRIPTS = Path(__file__).parent / "confirm"


class Confirmation(NamedTuple):
    name: str
    symptoms: dict[str, list[str]]  # that the fault gives, by preset

    @property
    def script(self) -> Path:
        return SCRIPTS / f"{self.name}.py"

    @property
    def fault(self) -> str:
        """What goes wrong, and then where the package allows that input."""
        return ast.get_docstring(ast.parse(self.script.read_text())) or ""

    def run(self, folder: Path) -> None:
        ran = subprocess.run([sys.executable, self.script], capture_output=True, text=True)
        # Python exits 1 on an exception too, and that confirms nothing.
        is_confirmed = ran.returncode == 1 and "Traceback" not in ran.stderr
        (folder / f"{self.name}.log").write_text(ran.stdout + ran.stderr)
        (folder / f"{self.name}.shown").write_text(ran.stdout * is_confirmed)
        print(f"{self.name}: {'confirmed' if self.shown(folder) else 'not shown'}", flush=True)

    def shown(self, folder: Path) -> str:
        """What it printed in that audit, if the fault showed."""
        file = folder / f"{self.name}.shown"
        return file.read_text().strip() if file.exists() else ""


CONFIRMATIONS = [
    Confirmation(*entry) for entry in tomllib.loads((SCRIPTS / "findings.toml").read_text()).items()
]
