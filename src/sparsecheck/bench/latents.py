"""Our MLA kernels beside FlashMLA. Nothing is timed unless all three pass at these shapes."""

from concurrent.futures import ProcessPoolExecutor

from sparsecheck.bench.figures import Figure, times_faster
from sparsecheck.bench.racing import LAUNCHES, failed_checks, race
from sparsecheck.bench.shapes import LANGUAGES, latent_recipe_of
from sparsecheck.bench.surroundings import SPAWN, alone, require_gpu, require_packages

_PEERS = {"sparse-mla": "flashmla.sparse_prefill", "mla-decode": "flashmla.dense_decode"}
_GOALS = {"triton": 0.5, "tilelang": 0.8}


def latent_attention() -> list[Figure]:
    require_gpu()
    require_packages(*LANGUAGES, "vllm")
    recipes, kernels = map(latent_recipe_of, _PEERS), [(*LANGUAGES, p) for p in _PEERS.values()]
    with ProcessPoolExecutor(len(_PEERS), SPAWN) as pool:
        failures = [each for found in pool.map(failed_checks, recipes, kernels) for each in found]
    passed = Figure("Both shapes in both languages and FlashMLA", f"pass, {LAUNCHES} launches each")
    return failures or [passed, *alone(_timings)]


def _timings() -> list[Figure]:
    from sparsecheck.bench.workloads import matrix_product, mla_decode, sparse_mla

    (limit,) = race([matrix_product()])
    figures = [Figure("A matrix product", f"{limit.rate:.0f} TFLOP/s")]
    for title, work in (("Sparse prefill", sparse_mla), ("Decoding", mla_decode)):
        *ours, theirs = race(map(work, (*LANGUAGES, "flashmla")))
        peer = f"FlashMLA ({theirs.rate / limit.rate:.0%})"
        for name, timing in zip(LANGUAGES, ours, strict=True):
            measure = f"{title}, {name} ({timing.rate / limit.rate:.0%} of that rate)"
            figures.append(
                times_faster(measure, timing.milliseconds, peer, theirs.milliseconds, _GOALS[name])
            )
    return figures
