"""What a TileLang kernel is specialised on. Lengths, heads, groups and widths stay dynamic."""

from dataclasses import dataclass, field, replace
from typing import Any

import tilelang
import tilelang.language as T
from packaging.version import Version

from sparsecheck.impls.emulation.tilelang_cpu import serial_loops
from sparsecheck.impls.presets.tuning import Tuning

HEADS = 16  # query heads in a tile: the fewest rows that T.gemm takes
ROWS = 64  # (token, head) pairs in a tile of NSA: one warp group's matrix product on Hopper
TILE = 32  # tokens or keys in a tile, where no block size says otherwise
STAGES = 1  # each load overlaps the other product. More are no faster, and slower to compile
# Whether warps that gather can give their registers up. Told to, 0.1.8 deadlocks.
MOVES_REGISTERS = Version(tilelang.__version__).release >= (0, 1, 16)
LOG2_E = 1.4426950408889634
LOWEST = -3.0e38  # stands for -inf, which older CPU targets cannot spell


@dataclass(frozen=True)
class Config:
    dtype: str
    head_dim: int
    value_dim: int
    block_size: int
    on_gpu: bool
    query_block: int = 1  # tokens that share a row of a mask
    quantized_dtype: str | None = None  # of K and V, where they come with scales
    in_parts: bool = False  # out is for a merge, and so in float32
    whole_tiles: bool = False  # warps of their own load K and V, with the copy engine
    tuning: Tuning = field(default_factory=Tuning)

    def stages(self, tuned: int = STAGES) -> int:
        return self.tuning.stages or tuned

    def threads(self, tuned: int) -> int:
        return self.tuning.threads or tuned

    @property
    def specializes(self) -> bool:
        return self.on_gpu and bool(self.tuning.specialize)

    @property
    def for_backward(self) -> "Config":
        """Only a forward specialises its warps."""
        return replace(self, whole_tiles=False, tuning=self.tuning._replace(specialize=None))

    @property
    def untuned(self) -> "Config":
        """For the small kernels beside a tuned one, which then compile once for all its forms."""
        return replace(self, whole_tiles=False, tuning=Tuning())

    @property
    def tiles(self) -> tuple[int, int, int]:
        """Channels of q, channels of v, and keys in a tile: powers of two from 16."""
        d_tile, dv_tile, block_tile = (
            max(16, 1 << (size - 1).bit_length())
            for size in (self.head_dim, self.value_dim, self.block_size)
        )
        return d_tile, dv_tile, min(32, block_tile)

    @property
    def wide_tiles(self) -> tuple[int, int, int]:
        """Likewise for a whole warp group, which has registers for more keys."""
        d_tile, dv_tile, keys = self.tiles
        return d_tile, dv_tile, 64 if self.block_size > 32 and d_tile + dv_tile <= 256 else keys

    @property
    def gathered_rows(self) -> int:
        """(token, head) pairs that NSA's key kernel takes at a time."""
        return 64 if self.wide_tiles[2] == 64 else 32

    @property
    def dialect(self) -> tuple[Any, Any, Any]:
        """Shared memory, a fragment and a parallel loop. The CPU target has none of the three."""
        if self.on_gpu:
            return T.alloc_shared, T.alloc_fragment, T.Parallel
        return T.alloc_local, T.alloc_local, serial_loops
