"""Prepare a process in which every GPU kernel is to run on the CPU."""

import importlib.abc
import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from sparsecheck.impls.emulation import compile_only, cuda_queries, tilelang_cpu, triton_interpreter
from sparsecheck.impls.emulation.provenance import compiles_only


def emulate_gpu() -> None:
    """Call before Triton or TileLang is imported. Each is patched only if a kernel imports it."""
    os.environ["TRITON_INTERPRET"] = "0" if compiles_only() else "1"
    cuda_queries.answer_for_torch()
    patches = {"triton": triton_interpreter.redirect, "tilelang": tilelang_cpu.redirect}
    if compiles_only():
        patches = {
            "triton": compile_only.redirect_triton,
            "tilelang": compile_only.redirect_tilelang,
        }
    sys.meta_path.insert(0, _PatchOnImport(patches))


class _PatchOnImport(importlib.abc.MetaPathFinder):
    def __init__(self, patches: dict[str, Callable[[Any], None]]) -> None:
        self._patches = patches

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        patch = self._patches.pop(name, None)  # absent while the ordinary finders are asked
        if patch is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._patches[name] = patch
        if spec is None or spec.loader is None or spec.origin is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            patch(module)

        spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec
