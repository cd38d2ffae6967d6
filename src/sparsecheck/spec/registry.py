"""Each floor keeps what it knows of an operator in one module of a package."""

import importlib
import pkgutil
from collections.abc import Iterable
from typing import Any


def gathered(package: str, table: str, modules: Iterable[str] | None = None) -> dict[str, Any]:
    """The dicts of that name in the package's modules, merged."""
    if modules is None:
        folders = importlib.import_module(package).__path__
        modules = (module.name for module in pkgutil.iter_modules(folders))
    merged: dict[str, Any] = {}
    for name in modules:
        merged |= getattr(importlib.import_module(f"{package}.{name}"), table, {})
    return merged
