"""Differential testing for block-sparse attention kernels.

The names in `__all__` and the command line are the public interface; submodules are not. Names
load on first use, so importing this package imports neither torch, Triton nor TileLang.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sparsecheck.files.case_file import save_case
    from sparsecheck.impls.adapter.adapters import adapter
    from sparsecheck.impls.adapter.view import CaseView
    from sparsecheck.impls.loading import import_file
    from sparsecheck.impls.tilelang import tilelang_nsa
    from sparsecheck.impls.torch import torch_nsa
    from sparsecheck.impls.triton import triton_nsa
    from sparsecheck.recipes.domain import Domain
    from sparsecheck.run.assertion import assert_correct
    from sparsecheck.spec.case import Case
    from sparsecheck.spec.conventions import Conventions
    from sparsecheck.spec.errors import InputError

__all__ = [
    "Case",
    "CaseView",
    "Conventions",
    "Domain",
    "InputError",
    "adapter",
    "assert_correct",
    "import_file",
    "save_case",
    "tilelang_nsa",
    "torch_nsa",
    "triton_nsa",
]

_HOMES = {
    "Case": "spec.case",
    "CaseView": "impls.adapter.view",
    "Conventions": "spec.conventions",
    "Domain": "recipes.domain",
    "InputError": "spec.errors",
    "adapter": "impls.adapter.adapters",
    "assert_correct": "run.assertion",
    "import_file": "impls.loading",
    "save_case": "files.case_file",
    "tilelang_nsa": "impls.tilelang",
    "torch_nsa": "impls.torch",
    "triton_nsa": "impls.triton",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
