"""Call a user's `mask_mod` or `score_mod`. They are torch code, so only this file needs torch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from sparsecheck.spec.arrays import Flags, Floats, Integers
from sparsecheck.spec.errors import InputError
from sparsecheck.spec.mods import Mod

Pairs = tuple[int, Integers, Integers, Integers]  # a sequence, heads [n], queries [n] and keys [m]


class _OnTheHost(TorchFunctionMode):
    """A function may hold tensors that lie on a GPU."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(Tensor, Tensor.cpu, (args, kwargs or {}))
        return func(*args, **kwargs)


def shown_by(mod: Mod, pairs: Pairs) -> Flags:
    """[n, m]"""
    return np.asarray(_at_each(mod, pairs).bool())


def scored_by(mod: Mod, pairs: Pairs, logits: Floats, derivatives: int = 2) -> list[Floats]:
    """The new logits [n, m], and their first derivatives by the old."""
    with torch.inference_mode(False), torch.enable_grad():
        old = torch.tensor(logits, requires_grad=True)
        found = [_at_each(mod, pairs, old).double()]
        for _ in range(derivatives):
            total = found[-1].sum() + 0 * old.sum()  # it may not depend on the logit at all
            found += torch.autograd.grad(total, old, create_graph=True)
    return [each.detach().numpy().copy() for each in found]


def _at_each(mod: Mod, pairs: Pairs, *logits: Tensor) -> Tensor:
    sequence, heads, queries, keys = pairs
    grid = np.broadcast_arrays(sequence, heads[..., None], queries[..., None], keys[..., None, :])
    indices = (torch.from_numpy(each.flatten()) for each in grid)
    function = mod.function
    try:
        with _OnTheHost():
            results: Tensor = torch.vmap(function)(*(x.flatten() for x in logits), *indices)
        return results.reshape(grid[0].shape)
    except Exception as error:
        sizes = f"sequence {sequence}, to query {queries.max()} and key {keys.max()}"
        raise InputError(f"{mod.argument} fails at {sizes}: {error!r}") from error
