"""Scale each row to fp8's range, and round it there."""

import tilelang.language as T

from sparsecheck.impls.tilelang.config import TILE, Config
from sparsecheck.spec.quantized import LEAST_QUANTIZED


def quantize_kernel(config: Config):
    """It rounds in float32, since the CPU target has no fp8."""
    shared, _, parallel = config.dialect
    rows, channels = T.dynamic("rows"), T.dynamic("channels")

    @T.prim_func
    def quantize(
        Vectors: T.Tensor((rows, channels), "float32"),
        Rounded: T.Tensor((rows, channels), "float32"),
        Scales: T.Tensor((rows,), "float32"),
    ):
        with T.Kernel(T.ceildiv(rows, TILE), threads=TILE) as x:
            largest = shared((TILE,), "float32")
            for i in parallel(TILE):
                row = x * TILE + i
                if row < rows:
                    largest[i] = LEAST_QUANTIZED
                    for d in T.serial(channels):
                        largest[i] = T.max(largest[i], T.max(Vectors[row, d], -Vectors[row, d]))
                    Scales[row] = largest[i] / 448.0
                    for d in T.serial(channels):
                        scaled = Vectors[row, d] / (largest[i] / 448.0)
                        size = T.max(T.max(scaled, -scaled), 1 / 64)  # subnormals have one spacing
                        step = T.exp2(T.floor(T.log2(size)) - 3)
                        Rounded[row, d] = T.floor(scaled / step + 0.5) * step

    return quantize
