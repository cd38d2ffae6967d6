"""The `sha256` of a case file: a hash of its tensors, the same on every machine."""

import hashlib

import numpy as np

from sparsecheck.recipes.build import build_case, draw_tensors
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.case import Case
from sparsecheck.spec.masks import Blocks
from sparsecheck.spec.problem import Inputs

_OPERANDS = "q", "k", "v", "grad_out"


def digest_of(case: Case) -> str:
    return _digest(case.problem.inputs(), case.selection)


def version_1_digest(recipe: Recipe) -> str:
    """It also covers a q, k or v that the operator lacks, and every block where it selects none."""
    case = build_case(recipe)
    unused = draw_tensors(recipe)[0] if recipe.tensors is None else {}
    return _digest(unused | case.problem.inputs(), case.visited_blocks())


def _digest(tensors: Inputs, selection: Blocks | None) -> str:
    digest = hashlib.sha256()
    for name in filter(tensors.__contains__, _OPERANDS):
        digest.update(np.ascontiguousarray(tensors[name], dtype="<f4").data)
    for name in sorted(tensors.keys() - _OPERANDS):
        digest.update(np.ascontiguousarray(tensors[name], dtype="<f8").data)
    for ids in (selection.indices, selection.counts) if selection else ():
        if ids is not None:
            digest.update(np.asarray(ids, dtype="<i8").tobytes())
    return digest.hexdigest()
