"""Output folders from the numpy model, which needs no worker process."""

import json
from dataclasses import asdict, replace

import numpy as np

from sparsecheck.properties.diagnosis import diagnose
from sparsecheck.properties.diagnosis.findings import Finding
from sparsecheck.properties.faults import FAULTS
from sparsecheck.properties.mutants.catalogue import ModelRunner
from sparsecheck.properties.search.trial import run_trial
from sparsecheck.recipes.encoding import Encoding
from sparsecheck.recipes.kernel import KernelRef
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.run.results import OutputFolder
from sparsecheck.spec.verdict import Result

RECIPE = Recipe(
    group=4, q_lens=(40,), k_lens=(40,), picks=2, grad_values="normal", encoding=Encoding(width=2)
)


class Noisy(ModelRunner):
    """A right kernel whose out has a relative error of its own, new at every launch."""

    def __init__(self, noise=1e-4, seed=0):
        super().__init__(None)
        self._noise, self._rng = noise, np.random.default_rng(seed)

    def launch(self, case, *rest):
        launch = super().launch(case, *rest)
        tensors = dict(launch.outcome.tensors)
        factors = self._rng.uniform(1 - self._noise, 1 + self._noise, tensors["out"].shape)
        return replace(launch, outcome=Result(tensors | {"out": tensors["out"] * factors}))


def faulty(name="one-key-ahead"):
    return ModelRunner(FAULTS[name])


def record_run(path, runner, kernel="mine", seeds=range(4), recipe=RECIPE):
    folder, ref, is_first = OutputFolder(path, seed=7), KernelRef(kernel), True
    for seed in seeds:
        trial = run_trial(runner, replace(recipe, seed=seed))
        folder.record(ref, trial)
        if trial.is_finding(runner.capabilities) and is_first:
            finding = Finding(trial, folder.save_case(ref, trial), diagnose(runner, [trial]))
            folder.record_finding(ref, finding)
            is_first = False
    return path


def record_line(path, kernel, verdict="pass", op="nsa", share=0.25, **rest):
    """One more result, with the given verdict and share of the tolerance."""
    line = {
        "version": 1,
        "kernel": kernel,
        "op": op,
        "verdict": verdict,
        "backend": {"device": "cpu", "emulator": "", "stand_in": False},
        "recipe": asdict(RECIPE) | {"op": op},
        "tensors": {} if share is None else {"out": {"share": share}},
    }
    path.mkdir(exist_ok=True)
    with (path / "results.jsonl").open("a") as file:
        print(json.dumps(line | rest), file=file)


def multiply(source, target, count):
    """`count` results like those of `source`, on distinct cases that three kernels share."""
    lines = [json.loads(line) for line in (source / "results.jsonl").read_text().splitlines()]
    target.mkdir()
    with (target / "results.jsonl").open("w") as file:
        for number in range(count):
            line = lines[number // 3 % len(lines)]
            recipe = line["recipe"] and line["recipe"] | {"seed": number // 3}
            print(json.dumps(line | {"kernel": f"k{number % 3}", "recipe": recipe}), file=file)
    return target
