"""Measure a kernel's style on inputs made to tell the styles apart.

They have a case's own shapes, so they take its path through the kernel and need no compile. A style
chosen from the case itself would give each fault one try for every style.
"""

import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import replace

import numpy as np

from sparsecheck.oracle.nsa_full import Stages
from sparsecheck.properties.judge.style_fit import Fit, fit_style, styles_of
from sparsecheck.properties.operators.nsa_full import branch_case
from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.attention import GatedNsa
from sparsecheck.spec.case import Case
from sparsecheck.spec.features import SoftCap
from sparsecheck.spec.noise import Noise
from sparsecheck.spec.styles import Rounding, tells_styles_apart
from sparsecheck.spec.tensors import GRADIENTS

Tensors = dict[str, Floats]
Launcher = Callable[[Case], Tensors | None]
_SIZE = 64.0  # of a logit's terms, against a spread of 1: a rounded operand then stands out as far
_LARGEST_PRODUCT = 12_000.0  # q · k stays within float16


class StyleBook:
    """The styles of one kernel, by the path that a case takes through it."""

    def __init__(self) -> None:
        self._fits: dict[Hashable, Fit] = {}
        self._told: set[Hashable] = set()

    def measured(self, case: Case, specialisation: Hashable, launch: Launcher) -> Fit:
        """It probes a path that is new."""
        if len(styles_of(case)) == 1:
            return Fit()
        problem = case.attention
        path: tuple[Hashable, ...] = specialisation, max(problem.q_lens) == 1
        path += bool(problem.scores), bool(problem.quantized)  # either blurs the styles
        if tells_styles_apart(problem.scale):
            self._told.add(path)
        path += (path in self._told,)  # what a power of two has shown holds for no other scale
        if not isinstance(problem, GatedNsa):
            return self._kept(path, lambda: _probe(case, launch))
        fits: dict[str, Fit] = {}
        for branch in problem.gates:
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
    return fit_style(telling.forward_only(), _forward(tensors)) if tensors else Fit()


def _probe_branch(case: Case, branch: str, launch: Launcher) -> Fit:
    """With the other gates shut, out is that branch's attention."""
    problem = case.problem_as(GatedNsa)
    gates = {name: np.full_like(gate, name == branch) for name, gate in problem.gates.items()}
    telling, size = _telling(case).having(gates=gates), problem.block_size
    if branch == "cmp":  # the mean of equal keys needs no rounding
        firsts = [s.keys.start + np.arange(s.k_len) // size * size for s in problem.sequences()]
        telling = telling.having(k=telling.attention.k[np.concatenate(firsts)])
    tensors = launch(telling) or {}
    if (out := tensors.get("out", tensors.get(f"o_{branch}"))) is None:
        return Fit()
    indices = tensors["indices"].astype(np.int64) if "indices" in tensors else None
    stages = Stages(telling.forward_only().problem_as(GatedNsa), case.rounding, 1)
    return fit_style(branch_case(case, branch, stages.attention_of(branch, indices)), {"out": out})


def _forward(tensors: Tensors) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if name not in GRADIENTS}


def _telling(case: Case) -> Case:
    """Large terms that cancel: all queries lie near one direction, and keys differ across it."""
    problem = case.attention
    noise, scale, channels = Noise(0, "style"), abs(problem.scale), problem.head_dim
    size = min(_SIZE, _LARGEST_PRODUCT * scale)
    element = math.sqrt(size / (scale * math.sqrt(channels)))
    direction = element * noise.normal(channels)
    along = direction / (direction @ direction)
    # They vary, so that rows meet other boundaries.
    lengths = 0.6 + 0.6 * noise.uniform(*problem.q.shape[:2], 1)
    q = direction * (lengths + noise.normal(*problem.q.shape) / size)
    k = element * noise.normal(*problem.k.shape)
    # Rounding shows best in large logits, but a cap would flatten those.
    level = min(1.5 * size, capping.cap / 2 if (capping := problem.score(SoftCap)) else math.inf)
    k += (level / problem.scale - k @ direction)[..., None] * along
    q, k, v = map(problem.precision.round, (q, k, noise.normal(*problem.v.shape)))
    v = k[..., : problem.value_dim] if problem.v_in_k else v
    if fp8 := problem.quantized:  # the case's own scales would not suit these values
        largest = {"k": np.abs(k).max(initial=1.0), "v": np.abs(v).max(initial=1.0)}
        powers = {name: 2 ** np.ceil(np.log2(each / 256)) for name, each in largest.items()}
        scales = {name: np.full_like(own, powers[name]) for name, own in fp8.scales.items()}
        case = case.having(quantized=replace(fp8, scales=scales))
    sinks = None if problem.sinks is None else np.zeros_like(problem.sinks)
    return case.having(q=q, k=k, v=v, sinks=sinks)
