"""List a block mask beforehand, since a loop that skips some blocks cannot load ahead.

The mask has a plane for each query head, and `config.query_block` tokens share a row. If they are
several, a tile of tokens visits only the blocks that one of them selects. A list holds its length
and then its entries. A span is a sequence's first token and its length.
"""

import tilelang.language as T

from sparsecheck.impls.tilelang.config import Config

_LISTS = 128  # in a program: one for each thread


def _visit_macro(config: Config):
    STEP, BLOCK, TILE = config.query_block, config.block_size, config.wide_tiles[2]

    @T.macro
    def find_wanted(wanted, Mask, QSpans, KSpans, causal, sequence, head, tile, block):
        """Whether a tile of tokens must visit the block."""
        end = T.min((tile + 1) * TILE, QSpans[sequence, 1])
        reach = KSpans[sequence, 1] - causal * (QSpans[sequence, 1] - end)
        wanted[0] = 0
        if tile * TILE < end and block * BLOCK < reach:
            if STEP == 1:
                wanted[0] = 1
            elif STEP % TILE == 0:
                wanted[0] = Mask[sequence, head, tile * TILE // STEP, block]
            else:
                for row in T.serial(tile * TILE // STEP, T.ceildiv(end, STEP)):
                    wanted[0] += Mask[sequence, head, row, block]

    return find_wanted


def _visits_kernel(config: Config, by_keys: bool):
    _, _, parallel = config.dialect
    find_wanted = _visit_macro(config)
    names = "sequences", "heads", "mask_rows", "blocks", "owners", "room"
    sequences, heads, mask_rows, blocks, owners, room = map(T.dynamic, names)

    @T.prim_func
    def list_visits(
        Mask: T.Tensor((sequences, heads, mask_rows, blocks), "uint8"),
        QSpans: T.Tensor((sequences, 2), "int32"),
        KSpans: T.Tensor((sequences, 2), "int32"),
        Visits: T.Tensor((sequences, heads, owners, room), "int32"),
        causal: T.int32,
    ):
        with T.Kernel(sequences, heads, T.ceildiv(owners, _LISTS), threads=_LISTS) as (s, head, z):
            wanted = T.alloc_local((1,), "int32")
            count = T.alloc_local((1,), "int32")
            for lane in parallel(_LISTS):
                owner = z * _LISTS + lane
                if owner < owners:
                    count[0] = 0
                    for other in T.serial(room - 1):
                        tile, block = (other, owner) if by_keys else (owner, other)
                        find_wanted(wanted, Mask, QSpans, KSpans, causal, s, head, tile, block)
                        if wanted[0] > 0:
                            count[0] += 1
                            Visits[s, head, owner, count[0]] = other
                    Visits[s, head, owner, 0] = count[0]

    return list_visits


def blocks_of_tiles_kernel(config: Config):
    return _visits_kernel(config, by_keys=False)


def tiles_of_blocks_kernel(config: Config):
    return _visits_kernel(config, by_keys=True)
