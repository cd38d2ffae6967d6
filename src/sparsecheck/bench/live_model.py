"""`watch` on a pretrained model: it must change nothing, name a faulty layer, and cost little."""

import importlib.util
import io
import json
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

import sparsecheck
from sparsecheck.bench.figures import Figure, at_most, wrong
from sparsecheck.bench.surroundings import alone
from sparsecheck.run.folders import RESULTS
from sparsecheck.spec.errors import UnavailableError

MODEL = "SPARSECHECK_MODEL"
_SDPA = "torch.nn.functional:scaled_dot_product_attention"
_STEPS, _WARM_STEPS = 100, 3
_BATCHES = {"cpu": (1, 128, torch.float32), "cuda": (32, 1024, torch.bfloat16)}
_FAULT = 1.05  # times the scale


def watched_training() -> list[Figure]:
    if not importlib.util.find_spec("transformers"):
        raise UnavailableError("it needs transformers")
    if not (name := os.environ.get(MODEL)):
        raise UnavailableError(f"it needs {MODEL}: a causal language model's hub name or folder")
    return alone(_figures, name)


def _figures(name: str) -> list[Figure]:
    """The overhead comes first, so that it has all that a first use costs, such as imports."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for equal bits on a GPU
    training = Training(name)
    try:
        return [*_overhead(training), *one_step(training)]
    except AssertionError as error:
        return [wrong(f"{name}, unchanged", str(error))]


class Training:
    def __init__(self, name: str) -> None:
        transformers = importlib.import_module("transformers")
        transformers.logging.disable_progress_bar()
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.sequences, self.length, dtype = _BATCHES[self.device]
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name)
            self.model = transformers.AutoModelForCausalLM.from_pretrained(
                name, dtype=dtype, attn_implementation="sdpa"
            )
        except (OSError, ValueError) as error:
            raise UnavailableError(f"{name} does not load: {error}") from None
        self.model.to(self.device).eval()  # attention with dropout cannot be judged
        prose = "".join(importlib.import_module("pydoc_data.topics").topics.values())
        self._tokens = torch.tensor(tokenizer(prose, verbose=False).input_ids, device=self.device)
        self._optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)

    def __str__(self) -> str:
        dtype = str(self.model.dtype).removeprefix("torch.")
        return f"{self.sequences}×{self.length:,} tokens, {dtype}, {self.device}"

    def loss_and_gradients(self, step: int = 0) -> list[Tensor]:
        windows = self._tokens.unfold(0, self.length, self.length)
        rows = step * self.sequences + torch.arange(self.sequences, device=self.device)
        batch = windows[rows % len(windows)]
        self.model.zero_grad()
        loss = self.model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        return [loss.detach(), *(parameter.grad for parameter in self.model.parameters())]

    def train(self, steps: int) -> None:
        for step in range(steps):
            self.loss_and_gradients(step)
            self._optimizer.step()
        if self.device == "cuda":
            torch.cuda.synchronize()


def _overhead(training: Training) -> list[Figure]:
    training.train(_WARM_STEPS)
    began = time.perf_counter()
    training.train(_STEPS)
    plain, began = time.perf_counter() - began, time.perf_counter()
    with _watching() as (seen, _):
        training.train(_STEPS)
        inside = time.perf_counter() - began
    watched = time.perf_counter() - began
    added = at_most(f"added to {_STEPS} steps of {training}", 100 * (watched / plain - 1), 10, "%")
    times = f"{watched:.1f} s, {watched - inside:.1f} s of it in closing"
    return [
        added,
        Figure(
            f"  {seen.judged:,} of {seen.calls:,} calls judged", times, f"{plain:.1f} s unwatched"
        ),
        Figure("  spent in watching, by its own clock", f"{seen.spent:.2f} s"),
    ]


def one_step(training: Training) -> list[Figure]:
    # Otherwise a GPU's backward differs from run to run, watched or not.
    with _deterministic():
        expected = training.loss_and_gradients()
        with _watching() as (seen, out):
            got = training.loss_and_gradients()
    equal = sum(map(torch.equal, got, expected))
    measure, text = "loss and gradients that are bit-equal", f"{equal} of {len(expected)}"
    same = Figure(measure, text, goal="all", reached=True, is_wrong=equal < len(expected))
    worst = max(float(found["share"]) for line in out for found in line["tensors"].values())
    passed = Figure(f"one step: {seen.judged} calls pass", f"{worst:.2f} of the tolerance at worst")
    layers = sorted({line["origin"]["module"] for line in out}, key=lambda name: (len(name), name))
    return [passed, same, _faulty_layer(training, layers[len(layers) // 2])]


def _faulty_layer(training: Training, layer: str) -> Figure:
    module, right = training.model.get_submodule(layer), torch._C._nn.scaled_dot_product_attention
    factors = [1.0]

    def faulty(query: Tensor, key: Tensor, value: Tensor, **others: Any) -> Tensor:
        scale = others.pop("scale", None) or query.shape[-1] ** -0.5
        return right(query, key, value, scale=factors[-1] * scale, **others)

    with (
        module.register_forward_pre_hook(lambda *_: factors.append(_FAULT)),
        module.register_forward_hook(lambda *_: factors.append(1.0)),
        patch.object(torch.nn.functional, "scaled_dot_product_attention", faulty),
        suppress(AssertionError),
        _watching() as (seen, _),
    ):
        training.loss_and_gradients()
    named = list(dict.fromkeys(call.origin.module for call in seen.wrong))
    measure = f"named, with a scale {_FAULT - 1:.0%} off in one layer"
    found = ", ".join(named) or "none"
    return Figure(measure, found, goal=layer, reached=True, is_wrong=named != [layer])


@contextmanager
def _watching() -> Iterator[tuple[Any, list[Any]]]:
    """At its defaults. The list gets the lines of its results."""
    lines: list[Any] = []
    with tempfile.TemporaryDirectory(prefix="sparsecheck-bench-") as out:
        with redirect_stderr(io.StringIO()), sparsecheck.watch(_SDPA, like="sdpa", out=out) as seen:
            yield seen, lines
        lines += map(json.loads, Path(out, RESULTS).read_text().splitlines())


@contextmanager
def _deterministic() -> Iterator[None]:
    was = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was)
