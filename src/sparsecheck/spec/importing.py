"""Find what "path.py:name" or "module:name" stands for."""

import ast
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
    """Import a Python file once, with its folder on `sys.path` so that it finds its neighbours.

    One with relative imports is imported as a module of the package round it.
    """
    file = Path(path).expanduser().resolve()
    if not file.is_file() or file.suffix != ".py":
        raise invalid("path", str(path), "an existing .py file")
    if (name := _unique_name(file)) in sys.modules:
        return sys.modules[name]
    if depth := _depth_of_imports(file):
        sys.modules[name] = _import_in_package(file, depth)
        return sys.modules[name]
    sys.path.insert(0, str(file.parent))
    return _executed(name, file)


def _depth_of_imports(file: Path) -> int:
    """2 for `from ..utils import`. 1 also where it imports its own package, which is on no path."""
    tree, top = ast.parse(file.read_bytes(), file), _top_of(file.parent)
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    is_its_own = _is_package(top) and any(f"{n.module}.".startswith(f"{top.name}.") for n in nodes)
    is_lost = is_its_own and importlib.util.find_spec(top.name) is None
    return max([is_lost, *(node.level for node in nodes)])


def _import_in_package(file: Path, depth: int) -> ModuleType:
    top = _top_of(file.parents[:depth][-1])
    name = top.name if _may_have_its_name(top) else _unique_name(top)
    if name not in sys.modules and _is_package(top):
        _executed(name, top / "__init__.py")
    elif name not in sys.modules:
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(top)]
    parts = file.relative_to(top).with_suffix("").parts
    return importlib.import_module(".".join((name, *parts)).removesuffix(".__init__"))


def _may_have_its_name(top: Path) -> bool:
    """Then a fork's absolute imports reach the fork, and not the installed original."""
    if top.name in sys.modules:
        return top in (Path(at).resolve() for at in getattr(sys.modules[top.name], "__path__", ()))
    is_taken = top.name in (*sys.stdlib_module_names, "triton", "tilelang")
    return _is_package(top) and top.name.isidentifier() and not is_taken


def _top_of(folder: Path) -> Path:
    """The outermost package round it, if any. A folder between may lack an __init__.py."""
    while any(map(_is_package, folder.parents[:2])):
        folder = folder.parent
    return folder


def _is_package(folder: Path) -> bool:
    return (folder / "__init__.py").is_file()


def _unique_name(path: Path) -> str:
    return f"{path.stem.replace('.', '_')}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"


def _executed(name: str, file: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None  # noqa: PT018 - true of any .py file
    sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(sys.modules[name])
    except BaseException:
        del sys.modules[name]
        raise
    return sys.modules[name]
