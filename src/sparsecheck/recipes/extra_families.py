"""Families of gates, sinks, scores and LSEs. Case files name them, so none ever changes."""

from collections.abc import Callable

import numpy as np

from sparsecheck.recipes.value_families import LOGIT_STEP
from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.noise import Noise

# Each gives [branches, query tokens, Hq].
GATES: dict[str, Callable[[Noise, tuple[int, int]], Floats]] = {
    "sigmoid": lambda noise, shape: noise.uniform(3, *shape),
    "ones": lambda noise, shape: np.ones((3, *shape)),
    "raw": lambda noise, shape: noise.normal(3, *shape),
    "one-branch": lambda noise, shape: np.eye(3)[:, noise.below(3, *shape)],
}
# These two reshape normal values.
SINKS: dict[str, Callable[[Floats], Floats]] = {
    "normal": lambda normal: 2.0 + 2.0 * normal,  # about the LSE of a short row
    "zero": np.zeros_like,
    "above": lambda normal: normal + LOGIT_STEP,
    "below": lambda normal: normal - LOGIT_STEP,
}
SCORES: dict[str, Callable[[Floats], Floats]] = {
    "normal": lambda x: x,
    "ties": lambda x: np.floor(2 * x),
    "equal": np.ones_like,
    "near-equal": lambda x: 1.5 + x * 2.0**-16,  # one bucket of a radix select holds them all
    "negative": lambda x: x - 5,
    "signed-zeros": lambda x: np.where(abs(x) < 2, 0 * x, x),
    "wide": lambda x: np.ldexp(x, (x * 1000 % 24).astype(int) - 12),
    "infinite": lambda x: np.select([x > 2, x < -0.5], [np.inf, -np.inf], x),
    "ascending": np.sort,
    "descending": lambda x: np.sort(x)[:, ::-1],
}
# Of partial LSEs [tokens, Hq, parts].
LSES: dict[str, Callable[[Floats], Floats]] = {
    "normal": lambda x: 3 + x,
    "zero": np.zeros_like,
    "far-apart": lambda x: x + LOGIT_STEP * np.round(x),
    "high": lambda x: x + 8 * LOGIT_STEP,
    "very-negative": lambda x: x - 6e4,
}
