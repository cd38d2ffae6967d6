"""For each operator: our functions' signature, how a case becomes a call, and its presets.

A module has CALLS and PRESETS. A reproducer script copies the source of `call_like_<preset>`,
which therefore uses nothing but its arguments, inspect and torch.
"""

import functools
from typing import Any

from sparsecheck.spec.registry import gathered


@functools.cache
def table(name: str) -> dict[str, Any]:
    return gathered(__name__, name)
