"""Tile sizes and pipeline depths. They were tuned on Hopper at D = 128 and blocks of 64."""

from sparsecheck.impls.presets.tuning import Choices, Tuning

ROWS = 64  # one warp group's matrix product
# The deepest pipelines with which two programs share a multiprocessor.
FORWARD = {"num_stages": 3}
QUERY_GRADIENT = {"num_stages": 2}
KEY_GRADIENT = {"num_stages": 2, "ROWS": 32}  # its two accumulators leave no registers for more
MASKED_KEY_GRADIENT = {"num_stages": 2}  # with three, only one program fits
# A stage each for a block's id, its pages and its keys. tl.dot takes no fewer rows.
DECODE = {"num_stages": 4, "ROWS": 16}
RANGE_TILE = 4096  # the most elements of K or of V that a general kernel loads at once


def options(choices: Choices) -> dict[str, int]:
    """Those of a launch that the caller has chosen."""
    stages, threads, specialize = Tuning(**choices)
    if specialize:
        raise NotImplementedError("specialize is true; expected false, as only TileLang has it")
    chosen = {"num_stages": stages, "num_warps": threads and threads // 32}
    return {name: value for name, value in chosen.items() if value}


def tile_sizes(head_dim: int, value_dim: int, block_size: int) -> dict[str, int]:
    """The compile-time constants that all attention kernels have."""
    d_tile, dv_tile = padded(head_dim), padded(value_dim)
    most_keys = 64 if d_tile + dv_tile <= 256 else 32  # keeps the accumulators in registers
    return {
        "D": head_dim,
        "DV": value_dim,
        "D_TILE": d_tile,
        "DV_TILE": dv_tile,
        "BLOCK": block_size,
        "KEYS": min(most_keys, padded(block_size)),
        "ROWS": ROWS,
    }


def range_sizes(head_dim: int, value_dim: int) -> dict[str, int]:
    """For the general kernels. Unaligned K and V load singly, so large tiles of them spill."""
    sizes = tile_sizes(head_dim, value_dim, block_size=ROWS)
    del sizes["BLOCK"]
    return sizes | {"KEYS": min(ROWS, RANGE_TILE // max(sizes["D_TILE"], sizes["DV_TILE"]))}


def padded(size: int, least: int = 16) -> int:
    """The next power of two."""
    return max(least, 1 << (size - 1).bit_length())
