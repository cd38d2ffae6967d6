"""Triton code that Triton's own interpreter gets wrong or cannot run."""

import torch
import triton
import triton.language as tl
from plain import right
from triton.language import exp2 as power_of_two
from triton.language.extra import libdevice
from triton.language.extra.cuda import gdc_wait


@triton.jit
def _make_one(result, half, flag, WAY: tl.constexpr):
    lanes = tl.arange(0, 16)
    zeros = tl.zeros([16], tl.float32)
    ones = zeros
    if WAY == "loop_variable":
        for step in range(1, 2):
            ones = zeros + step.to(tl.int64)
    elif WAY == "known_libdevice":
        gdc_wait()
        ones = libdevice.exp(zeros) * libdevice.fast_dividef(libdevice.log2(zeros + 4), 2.0)
    elif WAY == "alias":
        ones = power_of_two(zeros)
    elif WAY == "ptx":
        ones = tl.inline_asm_elementwise(
            "ex2.approx.f32 $0, $1;", "=r,r", [zeros], tl.float32, True, 1
        )
    elif WAY == "float_argument":
        ones = zeros + 2 * half.to(tl.float32)
    elif WAY == "bool_argument":
        ones = zeros + tl.where(flag, 1, 0)
    elif WAY == "bfloat16_cast":
        ones = (zeros + 513).to(tl.bfloat16).to(tl.float32) - 511
    elif WAY == "fp8_carry":
        ones = (zeros + 1.99).to(tl.float8e4nv).to(tl.float32) / 2
    elif WAY == "maximum_of_nan":
        ones = tl.maximum(zeros + float("nan"), 1.0)
    elif WAY == "python_on_blocks":
        ones = zeros + min(lanes + 1, 1) * tl.where(not lanes < 0, 1, 0)
    elif WAY == "softmax":
        ones = 16 * tl.softmax(zeros + 1000)
    elif WAY == "arg_extremes":
        ones = zeros + tl.argmax(lanes, 0) - 14 + tl.argmin(lanes + 3, axis=0)
    elif WAY == "topk":
        ones = zeros + tl.sum(tl.topk(lanes, 2)) - 28
    elif WAY == "unsigned_inverse":
        ones = zeros + (~lanes.to(tl.uint32) >> 31) * ~(lanes < 0) * (~lanes == -1 - lanes)
    elif WAY == "wrong_libdevice":
        ones = libdevice.exp(zeros + 0.25)
    elif WAY == "unknown_libdevice":
        ones = libdevice.j0(zeros)
    elif WAY == "unknown_ptx":
        ones = tl.inline_asm_elementwise("mov.u32 $0, %smid;", "=r", [], tl.int32, True, 1)
    elif WAY == "constexpr_value":
        ones = zeros + len(WAY.value) // 15
    elif WAY == "static_assert":
        tl.static_assert(WAY != "static_assert", "no such way")
    elif WAY == "odd_range":
        ones = tl.arange(0, 3)
    tl.store(result + lanes, ones)


def _scales_by_one(way):
    def kernel(q, k, v, block_indices, block_size, scale):
        ones = q.new_empty(16)
        _make_one[[1]](ones, 0.5, True, way)
        return right(q, k, v, block_indices, block_size, scale * ones.mean().item())

    return kernel


def __getattr__(way):
    if way.startswith("_"):
        raise AttributeError(way)
    return _scales_by_one(way)


def asks_the_driver(q, k, v, block_indices, block_size, scale):
    driver = triton.runtime.driver.active
    properties = driver.utils.get_device_properties(driver.get_current_device())
    assert properties["multiprocessor_count"] > 0
    assert torch.cuda.current_device() == driver.get_current_device()
    return right(q, k, v, block_indices, block_size, scale)


def asks_the_driver_for_more(q, k, v, block_indices, block_size, scale):
    return triton.runtime.driver.active.utils.load_binary


def fails_after_a_launch(q, k, v, block_indices, block_size, scale):
    _scales_by_one("known_libdevice")(q, k, v, block_indices, block_size, scale)
    return {}["workspace"]


def takes_only_bfloat16(q, k, v, block_indices, block_size, scale):
    assert q.dtype is torch.bfloat16
    return _scales_by_one("known_libdevice")(q, k, v, block_indices, block_size, scale)
