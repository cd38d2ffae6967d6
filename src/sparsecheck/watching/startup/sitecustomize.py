"""`sparsecheck watch` puts this folder on PYTHONPATH, so each Python process runs this first."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path


def _run_the_hidden_one() -> None:
    """The system or the user may have a sitecustomize too."""
    others = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


_run_the_hidden_one()
if importlib.util.find_spec("sparsecheck"):
    importlib.import_module("sparsecheck.watching.on_import").install()
else:
    print(
        f"sparsecheck: {sys.executable} is not watched: install sparsecheck there", file=sys.stderr
    )
