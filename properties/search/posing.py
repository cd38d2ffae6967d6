"""Pose one case to a kernel, and hold the result to what that kernel has shown of itself."""

import functools
import math
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field, replace
from multiprocessing.pool import ThreadPool
from weakref import WeakKeyDictionary

from sparsecheck.oracle import Truth, evaluate, sampled_if_large
from sparsecheck.oracle.devices import HOST, Device, device_for
from sparsecheck.properties.judge.pass_rule import (
    between_launches,
    cut_to_sample,
    judge,
    needed_for,
)
from sparsecheck.properties.judge.style_choice import judge_in_one_style, judge_in_pieces
from sparsecheck.properties.judge.style_fit import Fit, fit_style
from sparsecheck.properties.judge.style_probe import StyleBook, Tensors
from sparsecheck.recipes.build import build_case
from sparsecheck.recipes.domain import compile_key
from sparsecheck.recipes.kernel import ONCE, Launch, Repeats, Runner
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.case import Case
from sparsecheck.spec.memory import memory_shortfall
from sparsecheck.spec.styles import ANY, PLAIN, Rounding
from sparsecheck.spec.tensors import GRADIENTS
from sparsecheck.spec.threads import spare_threads
from sparsecheck.spec.verdict import Result, Status, Verdict

NO_GRADIENTS = "no gradients"


@dataclass
class Habits:
    styles: StyleBook = field(default_factory=StyleBook)
    gradients: set[str] = field(default_factory=set)  # that it has given on some case
    symptoms: set[str] = field(default_factory=set)  # that have been seen to repeat


_HABITS: WeakKeyDictionary[Runner, Habits] = WeakKeyDictionary()


def habits_of(runner: Runner) -> Habits:
    return _HABITS.setdefault(runner, Habits())


def specialisation_of(runner: Runner, recipe: Recipe) -> Hashable:
    return compile_key(runner.capabilities.forward, recipe), recipe.grad_values is not None


class Posed:
    """A built case, and its truth under each style that a kernel has had on it."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = replace(recipe, rounding=str(PLAIN))
        self._whole = build_case(self.recipe)
        self.case = sampled_if_large(self._whole)
        self._truths: dict[tuple[Rounding, bool], Truth] = {}
        self._probe_seconds = 0.0  # of compiling

    def truth(self, rounding: Rounding, tensors: Collection[str] = GRADIENTS) -> Truth:
        case = needed_for(replace(self.case, rounding=rounding), tensors)
        key = rounding, not case.has_gradients
        if key not in self._truths:
            self._truths[key] = evaluate(case)
        return self._truths[key]

    def judged_on(self, runner: Runner, launches: int) -> tuple[Launch, Rounding, Verdict]:
        habits, self._probe_seconds = habits_of(runner), 0.0
        if self.case.sample and launches == 1 and runner.device == "cuda" and self._can_be_whole():
            return self._judged_on_the_gpu(runner)
        launch = self._launch(runner, launches)
        if not isinstance(result := launch.outcome, Result):
            return launch, PLAIN, judge(self.case, launch)

        def under(rounding: Rounding) -> Verdict:
            return judge(self.case, launch, self.truth(rounding, result.tensors), launches)

        if self.case.sample:  # too large to launch again
            fit, again = fit_style(self.case, result.tensors), None
        else:
            fit = self._measured(runner, habits.styles)
            again = functools.partial(self._measured, runner, StyleBook())
        rounding, verdict = judge_in_one_style(self.case, result, under, fit, again)
        launch = replace(launch, compile_seconds=launch.compile_seconds + self._probe_seconds)
        return launch, rounding, self._held_to_its_gradients(habits, result, verdict)

    def _can_be_whole(self) -> bool:
        """Its results then lie here and in the worker, in float32."""
        shapes = map(self._whole.problem.shape_of, self._whole.results)
        needed = 2 * 4 * sum(map(math.prod, shapes))
        return self.case.layout.copies == 1 and not memory_shortfall("its result", needed)

    def _judged_on_the_gpu(self, runner: Runner) -> tuple[Launch, Rounding, Verdict]:
        """By this process, since a kernel can spoil its worker's CUDA context."""
        with ThreadPool(1) as pool:
            pool.apply_async(device_for, (self._whole.problem, "cuda"))  # it imports torch
            specialisation = specialisation_of(runner, self.recipe)
            launch = runner.launch(self._whole, specialisation, self._after_another(ONCE))
        if not isinstance(result := launch.outcome, Result):
            return launch, PLAIN, judge(self.case, launch)
        try:
            rounding, verdict = self._judged_by(device_for(self._whole.problem, "cuda"), launch)
        except MemoryError:  # another process has taken what was free
            rounding, verdict = self._judged_by(HOST, launch)
        verdict = self._held_to_its_gradients(habits_of(runner), result, verdict)
        return launch, rounding, replace(verdict, is_large=True)

    def _judged_by(self, device: Device, launch: Launch) -> tuple[Rounding, Verdict]:
        case, result = sampled_if_large(self._whole, device=device), launch.outcome
        assert isinstance(result, Result)
        launch = replace(launch, outcome=cut_to_sample(case, result))
        return judge_in_pieces(case, launch, spare_threads(), device)

    def _after_another(self, repeats: Repeats) -> Repeats:
        recipe = self.recipe
        if recipe.encoding.reused and recipe.tensors is None:
            return replace(repeats, after=build_case(replace(recipe, seed=recipe.seed + 1)))
        return repeats

    def _launch(self, runner: Runner, launches: int) -> Launch:
        case, recipe, repeats = self.case, self.recipe, ONCE
        if launches > 1 or case.layout.copies > 1:
            styles = habits_of(runner).styles
            rounding = Rounding(ANY) if case.sample else self._measured(runner, styles).nearest
            repeats = Repeats(launches, between_launches(case, self.truth(rounding)))
        repeats = self._after_another(repeats)
        if not case.sample:
            return runner.launch(case, specialisation_of(runner, recipe), repeats)
        # Sending a huge case takes long enough for much of its truth to be worked out meanwhile.
        with ThreadPool(1) as pool:  # its thread does not hold up Ctrl-C
            pending = pool.apply_async(self.truth, (PLAIN,))
            launch = runner.launch(case, specialisation_of(runner, recipe), repeats)
            pending.get()
            return launch

    def _measured(self, runner: Runner, book: StyleBook) -> Fit:
        specialisation = specialisation_of(runner, replace(self.recipe, copies=1))

        def probe(telling: Case) -> Tensors | None:
            launch = runner.launch(telling, specialisation)
            self._probe_seconds += launch.compile_seconds
            return launch.outcome.tensors if isinstance(launch.outcome, Result) else None

        return book.measured(self.case.laid_out(copies=1), specialisation, probe)

    def _held_to_its_gradients(self, habits: Habits, result: Result, verdict: Verdict) -> Verdict:
        due = [name for name in self.case.results if name in GRADIENTS]
        habits.gradients.update(name for name in due if name in result.tensors)
        missing = [name for name in due if name in habits.gradients and name not in result.tensors]
        if not missing or verdict.status is not Status.PASS:
            return verdict
        detail = f"{NO_GRADIENTS}: {', '.join(missing)} came on other cases, and not on this one"
        return Verdict(Status.WRONG, verdict.backend, detail)
