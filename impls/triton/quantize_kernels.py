"""Scale each row to fp8's range, and round it there."""

import triton
import triton.language as tl

from sparsecheck.impls.triton.tiles import load_vectors, store_vectors


@triton.jit(do_not_specialize=["rows"])
def quantize_kernel(
    Vectors,  # [rows, D]
    Rounded,  # [rows, D], float32
    Scales,  # [rows]
    rows,
    least,
    D: tl.constexpr,
    D_TILE: tl.constexpr,
    ROWS: tl.constexpr,
):
    """It rounds in float32, so that the interpreter and a GPU take one path."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    vectors = load_vectors(Vectors, row, row < rows, D, D_TILE).to(tl.float32)
    scales = tl.maximum(tl.max(tl.abs(vectors), 1), least) / 448.0
    scaled = vectors / scales[:, None]
    octave = (scaled.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    step = tl.maximum(octave, 1 / 64) / 8  # three bits, and one spacing among the subnormals
    store_vectors(Rounded, row, row < rows, tl.floor(scaled / step + 0.5) * step, D, D_TILE)
    tl.store(Scales + row, scales, mask=row < rows)
