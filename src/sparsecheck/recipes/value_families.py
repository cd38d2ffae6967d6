"""Named families of q, k, v and dO.

Case files name these, so a released family never changes: add another instead.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sparsecheck.spec.arrays import Floats, Integers
from sparsecheck.spec.noise import Noise

LOGIT_STEP = 120.0  # exp() of it overflows float32, and exp() of its negative underflows


@dataclass
class Draft:
    """Normal values that a family reshapes in place. Shapes are those of `Case`."""

    q: Floats
    k: Floats
    v: Floats
    grad_out: Floats
    key_positions: Integers  # [key tokens], counted from each sequence's start
    block_size: int
    scale: float
    noise: Noise
    grad_scale: float = 1.0  # of grad_out, whatever its own family

    def add_to_logits(self, shifts: Floats) -> None:
        """Give channel 0 over to adding `shifts` [key tokens] to every query's logits."""
        strength = min(16.0, 1 / abs(self.scale))
        self.q[..., 0] = strength
        self.k[..., 0] = shifts[:, None] / (strength * self.scale)

    def lower_products(self, depth: float) -> None:
        """Give channel 0 over to moving every q · k by `depth`, so that the logits fall."""
        self.q[..., 0] = math.sqrt(depth)
        self.k[..., 0] = -math.copysign(math.sqrt(depth), self.scale)

    def block_levels(self) -> Floats:
        return (self.key_positions // self.block_size % 4) * LOGIT_STEP


Family = Callable[[Draft], None]


def _unchanged(draft: Draft) -> None:
    """Keep the normal values."""


def _q_times(factor: float) -> Family:
    def family(draft: Draft) -> None:
        draft.q *= factor

    return family


def _v_offset(draft: Draft) -> None:
    draft.v += 6.3


def _k_offset(draft: Draft) -> None:
    draft.k += 4.0 * draft.noise.normal(draft.k.shape[-1])


def _outliers(draft: Draft) -> None:
    for tensor in (draft.q, draft.k, draft.v):
        tensor[..., draft.noise.below(tensor.shape[-1], 2)] *= 8.0


def _three_tokens(jitter: float) -> Family:
    """Tokens repeat, so rounding errors add up where they would otherwise cancel."""

    def family(draft: Draft) -> None:
        for tensors in ((draft.q, draft.grad_out), (draft.k, draft.v)):
            tokens = len(tensors[0])
            kinds = draft.noise.below(min(3, tokens), tokens)
            for tensor in tensors:  # grad_out may hold only some of the tokens
                its_kinds = np.minimum(kinds[: len(tensor)], len(tensor) - 1)
                tensor[:] = tensor[its_kinds] + jitter * tensor

    return family


def _tied(draft: Draft) -> None:
    shared = min(draft.k.shape[-1], draft.v.shape[-1])
    draft.v[..., :shared] = draft.k[..., :shared]


def _rising(draft: Draft) -> None:
    draft.add_to_logits(draft.block_levels())


def _falling(draft: Draft) -> None:
    draft.add_to_logits(-draft.block_levels())


def _stepped(draft: Draft) -> None:
    """Weights just overflow float16, unless the maximum follows each step up.

    All rows rise alike, since a kernel may rescale a whole tile for one row that rises further.
    A walk in either direction meets a step: at block 1, or at key 256 if its tiles are larger.
    """
    draft.q *= 0.05
    keys = draft.key_positions
    draft.add_to_logits(11.5 * np.where(keys < 256, keys // draft.block_size == 1, 2))


def _negative(draft: Draft) -> None:
    draft.add_to_logits(np.full(len(draft.k), -LOGIT_STEP))


def _very_negative(draft: Draft) -> None:
    """Both q · k and the logits lie as far below 0 as float16 can hold them."""
    draft.lower_products(6e4 / max(1.0, abs(draft.scale)))


def _bottomless(draft: Draft) -> None:
    """Below any mask of a million. float32 errs by 1 there, so each row has a clear winner."""
    draft.q *= 200.0
    draft.lower_products(min(4e6 / abs(draft.scale), 2.0**28))
    # A mask that is added must outweigh the gap to an unselected block.
    draft.k[draft.key_positions // draft.block_size % 3 == 1, :, 0] /= 2


def _spikes(draft: Draft) -> None:
    """A block's last key outweighs all before it by 100,000, more than a mask may subtract."""
    draft.lower_products(min(1e5 / abs(draft.scale), 2.0**26))
    blocks, place = np.divmod(draft.key_positions, draft.block_size)
    levels = (place == draft.block_size - 1) * (1 + np.minimum(blocks, 3))
    draft.k[..., 0] *= -levels[:, None]


def _v_large(draft: Draft) -> None:
    """The sum of 16 values overflows float16, although their mean and the gradients do not."""
    draft.q *= 0.002  # a latent is its own key
    draft.v[:] = 4400.0 + 128.0 * draft.v
    draft.grad_scale = 1 / 64


def _full_scale(draft: Draft) -> None:
    """As after quantising to fp8. q · k then passes float16's range, so only an indexer has it."""
    for tensor in (draft.q, draft.k):
        tensor *= 448.0 / np.abs(tensor).max(axis=-1, keepdims=True)


def _one_hot(draft: Draft) -> None:
    """Equal weights and one-hot values: the output reveals the attended keys."""
    draft.q[:] = 0.0
    channels = np.arange(draft.v.shape[-1])
    draft.v[:] = (draft.key_positions[:, None] % len(channels) == channels)[:, None, :]


def _subnormal(draft: Draft) -> None:
    """q times the scale falls below float16's normal range."""
    draft.q *= 1e-4
    draft.k *= 100.0


def _ones(draft: Draft) -> None:
    draft.grad_out[:] = 1.0


def _small_gradient(draft: Draft) -> None:
    draft.grad_out *= 1e-3


VALUE_FAMILIES: dict[str, Family] = {
    "normal": _unchanged,
    "flat": _q_times(0.05),
    "zero-q": _q_times(0.0),
    "peaked": _q_times(8.0),
    "sharp": _q_times(60.0),
    "v-offset": _v_offset,
    "k-offset": _k_offset,
    "outliers": _outliers,
    "repeated": _three_tokens(jitter=0.0),
    "clustered": _three_tokens(jitter=0.05),
    "tied": _tied,
    "rising": _rising,
    "falling": _falling,
    "negative": _negative,
    "one-hot": _one_hot,
    "subnormal": _subnormal,
    "very-negative": _very_negative,
    "bottomless": _bottomless,
    "stepped": _stepped,
    "spikes": _spikes,
    "v-large": _v_large,
    "full-scale": _full_scale,
}
OF_ATTENTION = tuple(name for name in VALUE_FAMILIES if name != "full-scale")
_MILD = "normal", "peaked", "v-offset", "k-offset", "outliers", "tied"
EXTREME_FAMILIES = tuple(name for name in VALUE_FAMILIES if name not in _MILD)
MIXING_FAMILIES = ("repeated", "clustered")  # the others treat each token by itself
OF_VALUES = ("v-offset", "one-hot", "v-large")  # they shape v, and leave k alone
GRADIENT_FAMILIES: dict[str, Family] = {
    "normal": _unchanged,
    "ones": _ones,
    "small": _small_gradient,
}


def tame_for_scale(draft: Draft) -> None:
    """Shrink q under a large scale, which keeps true gradients inside float16's range."""
    draft.q *= min(1.0, 2.0 / (abs(draft.scale) * math.sqrt(draft.q.shape[-1])))
