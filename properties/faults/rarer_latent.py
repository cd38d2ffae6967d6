"""Rarer faults of MLA, whose kernels keep a vector's values and its rope channels apart."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from sparsecheck.properties.faults.model import HeadModel
from sparsecheck.properties.faults.registry import FAULTS, Fault, variant
from sparsecheck.properties.faults.slips import factors
from sparsecheck.spec.problem import Problem

_LATENT = ("latent",)


def of_latents() -> Iterator[Fault]:
    words = "the scale argument is ignored for Dv ** -0.5"
    yield variant("scale-of-value-dim", words, "scale", _of_value_dim, _LATENT)
    # The common fault zeroes q, and so would take the rope channels from dkv too.
    dropped = FAULTS["drops-rope"].cause
    yield variant(dropped.id, dropped.text, "products", partial(_rope_times, lambda _: 0), _LATENT)
    words = "the value channels' product is rounded to the dtype before the scale"
    yield variant("product-in-half", words, "products", _value_part_rounded, _LATENT)
    for text, factor in factors():
        words, change = f"the rope channels' product {text}", partial(_rope_times, factor)
        yield variant("rope-scaled", words, "products", change, _LATENT)


def _of_value_dim(scale: Any, at: HeadModel) -> Any:
    return at.problem.value_dim**-0.5


def _rope_times(factor: Callable[[Problem], float], logits: Any, at: HeadModel) -> Any:
    q, k = (each[..., at.problem.value_dim :] for each in (at.q, at.k))
    return logits + np.float32(factor(at.problem) - 1) * at.scale * (q @ k.T)


def _value_part_rounded(logits: Any, at: HeadModel) -> Any:
    product = at.q[..., : at.problem.value_dim] @ at.k[:, : at.problem.value_dim].T
    return logits + at.scale * (at.problem.precision.round(product) - product)
