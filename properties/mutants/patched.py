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
# Triton's NSA forward stays right, but rescales at every tile and starts at the first.
_PLAIN_SOFTMAX = (
    ("block_steps.py", "tl.constexpr(2.0**15)", "tl.constexpr(0.0)"),
    ("forward.py", "range(steps - 1, -1, -1)", "range(steps)"),
)


def patched_sources(patch: Patch) -> dict[str, str]:
    folder = Path(sparsecheck.impls.__file__).parent / patch.language
    sources = {file.name: file.read_text(encoding="utf-8") for file in folder.glob("*.py")}
    groundwork = _PLAIN_SOFTMAX if patch.plain_softmax else ()
    for file, old, new in (*groundwork, (patch.file, patch.old, patch.new)):
        if sources[file].count(old) != 1:
            raise LookupError(f"{patch.name} does not apply to {file} exactly once")
        sources[file] = sources[file].replace(old, new)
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
