"""Differential testing for block-sparse attention kernels.

The names in `__all__` and the command line are the public interface; submodules are not. Names
load on first use, so importing this package imports neither torch, Triton nor TileLang.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
