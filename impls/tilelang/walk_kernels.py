"""The kernel that writes the walks. `walks` has the meaning of its results."""

import tilelang.language as T

from sparsecheck.impls.tilelang.config import Config


def walk_kernel(config: Config):
    """A program reads one tile's ids in ascending order. It is too little work to share out."""
    queries, kv_heads = T.dynamic("queries"), T.dynamic("kv_heads")
    tiles, entries = T.dynamic("tiles"), T.dynamic("entries")

    @T.prim_func
    def nsa_walk(
        Ids: T.Tensor((tiles, kv_heads, entries), "int32"),
        Origins: T.Tensor((tiles, kv_heads, entries), "int32"),  # token in the tile × width + slot
        Counts: T.Tensor((queries, kv_heads), "int32"),
        Reach: T.Tensor((queries, 2), "int32"),
        Tiles: T.Tensor((tiles, 3), "int32"),
        Lengths: T.Tensor((tiles, kv_heads), "int32"),
        Steps: T.Tensor((tiles, kv_heads, entries, 3), "int32"),
        width: T.int32,
        block_size: T.int32,
    ):
        with T.Kernel(tiles, kv_heads, threads=1) as (t, kv):
            length = T.alloc_local((1,), "int32")
            latest = T.alloc_local((1,), "int32")
            members = T.alloc_local((1,), "int32")

            length[0] = 0
            latest[0] = -1
            members[0] = 0
            for entry in T.serial(entries):
                block = Ids[t, kv, entry]
                member = T.truncdiv(Origins[t, kv, entry], width)
                token = Tiles[t, 0] + member
                if member < Tiles[t, 1] and block >= 0:
                    slot = Origins[t, kv, entry] - member * width
                    blocks = T.truncdiv(Reach[token, 1] + block_size - 1, block_size)
                    if slot < Counts[token, kv] and block < blocks:
                        if block != latest[0]:
                            length[0] += 1
                            latest[0] = block
                            members[0] = 0
                        members[0] = members[0] | (1 << member)
                        key = Reach[token, 0] + block * block_size
                        Steps[t, kv, length[0] - 1, 0] = key
                        Steps[t, kv, length[0] - 1, 1] = T.min(key + block_size - 1, Tiles[t, 2])
                        Steps[t, kv, length[0] - 1, 2] = members[0]
            Lengths[t, kv] = length[0]

    return nsa_walk
