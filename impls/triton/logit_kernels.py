"""The masks and logits of one tile, [ROWS, KEYS], for the general forward and backward alike."""

import triton
import triton.language as tl

from sparsecheck.impls.triton.tiles import LOG2_E, probabilities, within

TANH_SERIES_END = tl.constexpr(0.75)


@triton.jit
def shown_keys(plan, sizes, owner, key):
    """[KEYS]: the masks that all of an owner's rows share. One that is not given shows all."""
    exists, place = key < owner.k_len, owner.padding + key
    flags = plan.key_mask + (owner.sequence * sizes.kv_heads + owner.kv_head) * sizes.key_mask_width
    flag = tl.load(flags + key, mask=exists & (sizes.key_mask_width > 0), other=1)
    lengths = plan.block_lengths + owner.sequence * sizes.block_lengths_width
    has_length = exists & (sizes.block_lengths_width > 0)
    length = tl.load(lengths + place // sizes.block_size, mask=has_length, other=sizes.block_size)
    return (flag != 0) & (place % sizes.block_size < length)


@triton.jit
def bias_places(Bias, sizes, rows, key):
    return Bias + rows.at[:, None] * sizes.bias_width + key[None, :]


@triton.jit
def masked_bias(plan, sizes, owner, rows, key):
    """Every mask and the bias in one float32 tile, which is -inf where a key is hidden."""
    in_range = within(key, rows.first, rows.end)
    bias = tl.full(in_range.shape, 0.0, tl.float32)
    if sizes.bias_width > 0:
        bias = tl.load(bias_places(plan.bias, sizes, rows, key), mask=in_range, other=0.0)
    if sizes.block_mask_width > 0:
        sharing_heads = sizes.kv_heads * sizes.group // sizes.block_heads
        block_flags = plan.block_mask + rows.at // sharing_heads * sizes.block_mask_width
        block = (owner.padding + key) // sizes.block_size
        is_selected = tl.load(block_flags[:, None] + block[None, :], mask=in_range, other=0)
        bias = tl.where(is_selected != 0, bias, float("-inf"))
    if sizes.tree_mask_width > 0:
        tree_row = owner.sequence * sizes.tree_mask_width + rows.query
        tree_flags = plan.tree_mask + tree_row * sizes.tree_mask_width
        node = (key - (owner.k_len - owner.q_len))[None, :]
        is_ancestor = tl.load(tree_flags[:, None] + node, mask=in_range & (node >= 0), other=1)
        bias = tl.where(is_ancestor != 0, bias, float("-inf"))
    return tl.where(in_range & shown_keys(plan, sizes, owner, key)[None, :], bias, float("-inf"))


@triton.jit
def seen_keys(bias):
    """[KEYS]: whether some row sees each. Any other may hold NaN, which no zero weight stops."""
    return tl.max(bias, 0) > float("-inf")


@triton.jit
def any_of(flags):
    return tl.max(flags.to(tl.int32), 0) > 0


@triton.jit
def tanh(x):
    """Near 0, where exponentials would cancel, it takes five terms of the continued fraction."""
    size = tl.abs(x)
    is_small, small = size < TANH_SERIES_END, tl.minimum(size, TANH_SERIES_END)
    square, falling = small * small, tl.exp2(size * (-2.0 * LOG2_E))
    above = tl.where(is_small, small * square * (315.0 + 14.0 * square), 2.0 * falling)
    below = tl.where(is_small, 945.0 + square * (420.0 + 15.0 * square), 1.0 + falling)
    value = tl.where(is_small, size, 1.0) - above / below
    return tl.where(x < 0, -value, value)


@triton.jit
def form_logits(plan, sizes, owner, rows, key, q, k, bias):
    """The logits, -inf where hidden, and the derivative of their cap and `score_mod`."""
    logits = tl.dot(q, tl.trans(k)) * plan.scale
    cap_derivative = tl.full(logits.shape, 1.0, tl.float32)
    if plan.softcap != 0:
        squashed = tanh(logits / plan.softcap)
        logits, cap_derivative = squashed * plan.softcap, 1.0 - squashed * squashed
    is_seen = bias > float("-inf")
    if sizes.record_width > 0:
        tl.store(bias_places(plan.record, sizes, rows, key), logits, mask=is_seen)
    if sizes.derivatives_width > 0:  # the bias holds what `score_mod` made of the logits
        logits = tl.zeros_like(logits)
        places = bias_places(plan.derivatives, sizes, rows, key)
        cap_derivative *= tl.load(places, mask=is_seen, other=0.0)
    if sizes.slopes_width > 0:
        slope = tl.load(plan.slopes + owner.sequence * sizes.slopes_width + rows.head)
        logits -= slope[:, None] * tl.abs(rows.position[:, None] - key[None, :]).to(tl.float32)
    return tl.where(is_seen, logits + bias, float("-inf")), cap_derivative


@triton.jit
def logit_gradients(logits, cap_derivative, v, grad_out, lse, delta):
    """The probabilities, and the gradients of the logits after and before their cap.

    All are exactly 0 where a key is hidden, whatever its K and V hold.
    """
    visible = logits != float("-inf")
    p = probabilities(logits, 1.0, lse[:, None], visible)
    grad_logits = tl.where(visible, p * (tl.dot(grad_out, tl.trans(v)) - delta[:, None]), 0.0)
    return p, grad_logits, tl.where(visible, grad_logits * cap_derivative, 0.0)
