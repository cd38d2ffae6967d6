"""Stands in for nvidia-cutlass-dsl's .pth file, which Python does not read from PYTHONPATH."""

import importlib
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "nvidia_cutlass_dsl" / "dsl_packages"))
del sys.modules[__name__]
importlib.import_module(__name__)  # the real one, which then takes this module's place
