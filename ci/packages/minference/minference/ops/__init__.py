"""Stands in for what one kernel's file imports for its benchmark and its lists of columns."""

import importlib
import sys
import types
from unittest.mock import Mock

for _name in "pycuda", "pycuda.autoprimaryctx", "pycuda.compiler":
    sys.modules[_name] = Mock()

try:
    _flash_attn = importlib.import_module("flash_attn")
except ImportError:
    _flash_attn = sys.modules["flash_attn"] = types.ModuleType("flash_attn")
vars(_flash_attn).setdefault("flash_attn_varlen_func", None)
