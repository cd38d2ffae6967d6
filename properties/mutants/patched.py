"""The patched kernels, by name. Each is a copy of the source: ours have no fault switches."""

import importlib
import sys
import tempfile
from pathlib import Path

import sparsecheck.impls
from sparsecheck.impls.adapter.adapters import Adapter
from sparsecheck.impls.builtin import adapt_ours
from sparsecheck.properties.mutants.catalogue import CAPABILITIES_OF
from sparsecheck.properties.mutants.patches import PATCHES, Patch

_COPIES = tempfile.TemporaryDirectory(prefix="sparsecheck-mutants-")


def patched_sources(patch: Patch) -> dict[str, str]:
    folder = Path(sparsecheck.impls.__file__).parent / patch.language
    sources = {file.name: file.read_text(encoding="utf-8") for file in folder.glob("*.py")}
    if sources[patch.file].count(patch.old) != 1:
        raise LookupError(f"{patch.name} does not apply to {patch.file} exactly once")
    sources[patch.file] = sources[patch.file].replace(patch.old, patch.new)
    return sources


def patched_kernel(patch: Patch) -> Adapter:
    name = patch.name.replace("-", "_")
    package = Path(_COPIES.name, name)
    if not package.exists():
        package.mkdir()
        for file, source in patched_sources(patch).items():
            own_imports = source.replace(f"sparsecheck.impls.{patch.language}.", f"{name}.")
            (package / file).write_text(own_imports, encoding="utf-8")
        sys.path.append(_COPIES.name)
        importlib.invalidate_caches()
    entry = f"{patch.language}_{'simulate' if patch.simulates else patch.op.replace('-', '_')}"
    function = getattr(importlib.import_module(name), entry)
    return adapt_ours(function, CAPABILITIES_OF[patch.op], simulates=patch.simulates)


def __getattr__(name: str) -> Adapter:
    patch = next((p for p in PATCHES if p.name.replace("-", "_") == name), None)
    if patch is None:
        raise AttributeError(name)
    return patched_kernel(patch)
