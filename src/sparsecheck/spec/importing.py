"""Find what "path.py:name" or "module:name" stands for."""

import hashlib
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

from sparsecheck.spec.errors import invalid


def import_source(source: str) -> ModuleType:
    """A file or a module, which may lie in the working folder."""
    if source.endswith(".py"):
        return import_file(source)
    sys.path.append(str(Path.cwd()))
    try:
        return importlib.import_module(source)
    except ModuleNotFoundError as error:
        if f"{source}.".startswith(f"{error.name}."):
            expected = "an importable module or a path ending in .py"
            raise invalid("module", source, expected) from None
        raise


def import_file(path: str | os.PathLike[str]) -> ModuleType:
    """Import a Python file once, with its folder on `sys.path` so that it finds its neighbours."""
    file = Path(path).expanduser().resolve()
    if not file.is_file() or file.suffix != ".py":
        raise invalid("path", str(path), "an existing .py file")
    name = f"{file.stem.replace('.', '_')}_{hashlib.sha256(bytes(file)).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None and spec.loader is not None  # noqa: PT018 - true of any .py file
        sys.path.insert(0, str(file.parent))
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
