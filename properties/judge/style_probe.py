"""Measure a kernel's style on inputs made to tell the styles apart.

They have a case's own shapes, so they take its path through the kernel and need no compile. A style
chosen from the case itself would give each fault one try for every style.
"""

import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import replace

import numpy as np

from sparsecheck.oracle.operators.nsa_full import Stages
from sparsecheck.properties.judge.style_fit import Fit, fit_style, styles_of
from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.case import Case
from sparsecheck.spec.noise import Noise
from sparsecheck.spec.operators import BRANCHES, GRADIENTS
from sparsecheck.spec.styles import Rounding, tells_styles_apart

Tensors = dict[str, Floats]
Launcher = Callable[[Case], Tensors | None]
_SIZE = 64.0  # of a logit's terms, against a spread of 1: a rounded operand then stands out as far
_LARGEST_PRODUCT = 12_000.0  # q · k stays within float16


class StyleBook:
    """The styles of one kernel, by the path that a case takes through it."""

    def __init__(self) -> None:
        self._fits: dict[Hashable, Fit] = {}
        self._told: set[Hashable] = set()

    def measured(self, case: Case, signature: Hashable, launch: Launcher) -> Fit:
        """It probes a path that is new."""
        if len(styles_of(case)) == 1:
            return Fit()
        path: tuple[Hashable, ...] = signature, max(case.q_lens) == 1
        if tells_styles_apart(case.scale):
            self._told.add(path)
        path += (path in self._told,)  # what a power of two has shown holds for no other scale
        if case.op != "nsa-full":
            return self._kept(path, lambda: _probe(case, launch))
        fits: dict[str, Fit] = {}
        for branch in (branch for branch in BRANCHES if f"g_{branch}" in case.extras):
            so_far = replace(case, rounding=fits["cmp"].nearest) if fits else case
            probe = functools.partial(_probe_branch, so_far, branch, launch)
            fits[branch] = self._kept((path, branch), probe)
        main = fits.pop("slc")
        styles = {branch: fit.nearest.style for branch, fit in fits.items() if not fit.is_blank}
        paths = [(b, style) for b, style in styles.items() if style != main.nearest.style]
        nearest = Rounding(main.nearest.style, (*paths, *main.nearest.paths))
        return Fit(nearest, (nearest,), any(fit.is_told for fit in (main, *fits.values())))

    def _kept(self, path: Hashable, probe: Callable[[], Fit]) -> Fit:
        if path not in self._fits or self._fits[path].is_blank:
            self._fits[path] = probe()
        return self._fits[path]


def _probe(case: Case, launch: Launcher) -> Fit:
    telling = _telling(case)
    tensors = launch(telling)
    return fit_style(replace(telling, grad_out=None), _forward(tensors)) if tensors else Fit()


def _probe_branch(case: Case, branch: str, launch: Launcher) -> Fit:
    """With the other gates shut, out is that branch's attention."""
    gates = {name: np.full_like(gate, name == f"g_{branch}") for name, gate in case.extras.items()}
    telling = replace(_telling(case), extras=gates)
    if branch == "cmp":  # the mean of equal keys needs no rounding
        size = case.selection.block_size
        firsts = [
            span.keys.start + np.arange(span.k_len) // size * size for span in case.sequences()
        ]
        telling = replace(telling, k=telling.k[np.concatenate(firsts)])
    tensors = launch(telling) or {}
    if (out := tensors.get("out", tensors.get(f"o_{branch}"))) is None:
        return Fit()
    indices = tensors["indices"].astype(np.int64) if "indices" in tensors else None
    alone = Stages(replace(telling, grad_out=None), 1).attention_of(branch, indices)
    return fit_style(alone, {"out": out})


def _forward(tensors: Tensors) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if name not in GRADIENTS}


def _telling(case: Case) -> Case:
    """Large terms that cancel: all queries lie near one direction, and keys differ across it."""
    noise, scale, channels = Noise(0, "style"), abs(case.scale), case.head_dim
    size = min(_SIZE, _LARGEST_PRODUCT * scale)
    element = math.sqrt(size / (scale * math.sqrt(channels)))
    direction = element * noise.normal(channels)
    along = direction / (direction @ direction)
    lengths = 0.6 + 0.6 * noise.uniform(*case.q.shape[:2], 1)  # so that rows meet other boundaries
    q = direction * (lengths + noise.normal(*case.q.shape) / size)
    k = element * noise.normal(*case.k.shape)
    k += (1.5 * size / case.scale - k @ direction)[..., None] * along
    q, k, v = map(case.precision.round, (q, k, noise.normal(*case.v.shape)))
    v = k[..., : case.value_dim] if case.operator.is_latent else v
    extras = {n: np.zeros_like(x) if n == "sinks" else x for n, x in case.extras.items()}
    return replace(case, q=q, k=k, v=v, extras=extras)
