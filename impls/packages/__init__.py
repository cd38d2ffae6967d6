"""Presets for public packages. `vllm.unified_attention` is `unified_attention` in `vllm.py` here.

No module imports its package: a preset does that when it is used.
"""

import functools
import importlib
import pkgutil

from sparsecheck.impls.packages.preset import PackagePreset


@functools.cache
def package_presets() -> dict[str, PackagePreset]:
    return {
        f"{module.name}.{name}": found
        for module in pkgutil.iter_modules(__path__)
        for name, found in vars(importlib.import_module(f"{__name__}.{module.name}")).items()
        if isinstance(found, PackagePreset)
    }
