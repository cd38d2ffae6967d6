"""Attention over a latent tensor, whose gradient is that of its keys plus that of its values."""

from dataclasses import replace

import numpy as np

from sparsecheck.oracle.selected import evaluate_attention
from sparsecheck.oracle.truth import Truth
from sparsecheck.spec.case import Case


def evaluate_sparse_mla(case: Case, threads: int) -> Truth:
    truth = evaluate_attention(case, threads)
    values, sigmas = dict(truth.values), dict(truth.sigmas)
    if case.grad_out is not None:
        for tensors, join in ((values, np.add), (sigmas, np.hypot)):
            tensors["dkv"] = tensors.pop("dk")
            of_values = tensors["dkv"][..., : case.value_dim]
            join(of_values, tensors.pop("dv"), out=of_values)
    return replace(truth, values=values, sigmas=sigmas)


TRUTHS = {"sparse-mla": evaluate_sparse_mla}
