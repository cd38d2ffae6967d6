"""Read the pooled maps that an adapter returned, and cut ours into that form."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sparsecheck.spec.case import Case
from sparsecheck.spec.errors import InputError, ShapeError, invalid, require_choice
from sparsecheck.spec.tensors import MAPS

_ORDER = "pool2d", "pool1d", "target"  # SeerAttention's
_RETURNS = "(pool2d, pool1d), (pool2d, pool1d, target), or a dict of some of those"


def collect_maps(returned: Any, case: Case) -> dict[str, Tensor]:
    """Shaped as `Problem.shape_of` says."""
    if isinstance(returned, tuple | list) and len(returned) in (2, 3):
        returned = dict(zip(_ORDER, returned, strict=False))
    if not isinstance(returned, Mapping):
        raise invalid("the kernel's return value", returned, _RETURNS)
    for name in returned:
        require_choice("a key of the returned dict", name, MAPS)
    maps = {name: given for name, given in returned.items() if given is not None}
    if not maps:
        raise InputError(f"the kernel returned no map; expected {_RETURNS}")
    return {name: map_by_row(name, given, case) for name, given in maps.items()}


def by_sequence(by_token: Tensor, lengths: list[int], block_size: int) -> list[Tensor]:
    """[tokens, heads, blocks] as one [heads, t, ceil(t / B)] for each sequence."""
    parts = by_token.split(lengths)
    return [part[..., : -(-len(part) // block_size)].transpose(0, 1) for part in parts]


def map_by_row(name: str, given: Any, case: Case) -> Tensor:
    _, heads, blocks = case.problem.shape_of(name)
    rows, size = case.problem.rows_of(name) * case.layout.copies, case.problem.block_size
    if name == "pool2d" or isinstance(given, Tensor):
        _require_shape(name, given, (len(rows), heads, max(rows), blocks))
        if name == "pool2d":
            return torch.flatten(given.detach().transpose(1, 2), 0, 1)
        # What pads a batch of 1D maps is not judged.
        given = [one[:, :t, : -(-t // size)] for one, t in zip(given, rows, strict=True)]
    if not isinstance(given, list | tuple) or len(given) != len(rows):
        raise invalid(f"the returned {name}", given, "a list with one tensor for each sequence")
    # SeerAttention keeps a batch axis of 1 on each.
    given = [one[0] if _is_a_batch_of_one(one) else one for one in given]
    for number, (one, length) in enumerate(zip(given, rows, strict=True)):
        _require_shape(f"{name}[{number}]", one, (heads, length, -(-length // size)))
    packed: Tensor = given[0].new_zeros(sum(rows), heads, blocks)
    for one, part in zip(given, packed.split(list(rows)), strict=True):
        part[..., : one.shape[2]] = one.detach().transpose(0, 1)
    return packed


def _is_a_batch_of_one(given: Any) -> bool:
    return isinstance(given, Tensor) and given.ndim == 4 and len(given) == 1


def _require_shape(name: str, tensor: Any, shape: tuple[int, ...]) -> None:
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
        raise invalid(f"the returned {name}", tensor, "a floating-point torch tensor")
    if tensor.shape != shape:
        raise invalid(f"the returned {name}.shape", tuple(tensor.shape), str(shape), ShapeError)
