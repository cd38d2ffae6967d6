"""Stands in for the package's models. One kernel's file imports flash-attn for its benchmark."""

import importlib
import sys
import types

try:
    _flash_attn = importlib.import_module("flash_attn")
except ImportError:
    _flash_attn = sys.modules["flash_attn"] = types.ModuleType("flash_attn")
vars(_flash_attn).setdefault("flash_attn_varlen_func", None)
