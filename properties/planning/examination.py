"""Run a kernel's plan, and keep account of what was really judged."""

import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import replace

from sparsecheck.properties.planning.batches import PlannedBatch, batches_of
from sparsecheck.properties.planning.declaring import declaration, flags_for, spelled
from sparsecheck.properties.planning.goals import hiding_traits
from sparsecheck.properties.planning.narrowing import Narrowing
from sparsecheck.properties.planning.packing import Owed, Planned, met_by, pack
from sparsecheck.properties.planning.schedule import (
    HEAVY,
    RACES,
    REAL_SIZE,
    by_specialisation,
    gpu_cases,
    plan_name,
    share_of,
    whole_plan,
)
from sparsecheck.properties.search.lanes import Lanes
from sparsecheck.properties.search.posing import habits_of
from sparsecheck.properties.search.trial import Trial, run_trial
from sparsecheck.recipes.build import bytes_to_judge
from sparsecheck.recipes.kernel import Capabilities, Runner
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.coverage import Coverage
from sparsecheck.spec.operators import OPERATORS
from sparsecheck.spec.profiles import WHOLE, Profile, Shard
from sparsecheck.spec.tensors import GRADIENTS
from sparsecheck.spec.verdict import UNDECIDED, Status, Verdict, in_brief

_ATTEMPTS = 3  # at a goal whose tensor could not be judged
_MOST_LIMITS = 24
_CHEAP_BYTES = 2**31
_MOST_REASONS, _MOST_NAMED = 6, 12


class Examination:
    """Iterate `planned()`, pass all other trials through `watched()`, and then ask `coverage()`."""

    def __init__(
        self,
        runner: Runner,
        profile: Profile | None = None,
        shard: Shard = WHOLE,
        lanes: Lanes | None = None,
    ) -> None:
        self._runner, self._profile, self._shard = runner, profile, shard
        self._narrowing, self._lanes = Narrowing(runner), lanes or Lanes(runner)
        is_planned = profile is None or profile.has_plan
        self._whole = whole_plan(runner.capabilities, runner.device) if is_planned else []
        self.queue = deque(share_of(self._whole, runner.capabilities, shard))
        self._open = {owed: None for planned in self.queue for owed in planned.owed}
        self._unjudged: dict[Owed, set[str]] = {}  # the tensors that no case has judged for it
        self._reasons: Counter[str] = Counter()
        self._compiled: list[Recipe] = []
        self._without_gradients: Recipe | None = None  # passed, though it gave none
        self._real_size = ""
        self._too_slow = math.inf  # the cost of a case that was
        self.batches: deque[PlannedBatch] = deque()  # the queue's, but for one that has begun

    @property
    def capabilities(self) -> Capabilities:
        """As far as the kernel has lived up to them."""
        return self._narrowing.capabilities

    def planned(self) -> Iterator[Trial]:
        attempt = 0
        while self.queue:
            limits = len(self._narrowing.limits)
            self._arrange()
            while self.batches:
                yield from self._run(self.batches.popleft(), attempt)
            has_narrowed = len(self._narrowing.limits) > limits
            attempt += not has_narrowed
            if attempt < _ATTEMPTS and (has_narrowed or self._unjudged):
                self._plan_again(self._open if has_narrowed else self._unjudged, attempt)
        yield from self._seek_gradients()

    def watched(self, trials: Iterable[Trial]) -> Iterator[Trial]:
        for trial in trials:
            yield trial
            status, recipe = trial.verdict.status, trial.recipe
            if status.is_judged:
                self._narrowing.note_taken(recipe)
            elif not trial.is_finding(self.capabilities):
                yield from self._learn_from(trial)
            if status is Status.PASS and recipe.grad_values:
                if not trial.verdict.comparisons.keys() & GRADIENTS:
                    self._without_gradients = self._without_gradients or recipe
                elif earlier := self._without_gradients:  # that was a fault, then
                    self._without_gradients = None
                    yield run_trial(self._runner, earlier)

    def coverage(self, cut_short: str = "") -> Coverage:
        """`cut_short` says why the plan was left unfinished, if it was."""
        capabilities, limits = self._runner.capabilities, self._narrowing.limits
        gaps = [cut_short] if cut_short else []
        for limit in limits:
            gaps.append(f"{spelled(limit)}: {in_brief(limit.reason)}")
        for reason, cases in self._reasons.most_common(_MOST_REASONS):
            gaps.append(f"{reason} ({cases:,} case{'s' * (cases > 1)})")
        if not cut_short and (tensors := sorted(set().union(*self._unjudged.values()))):
            why = (
                UNDECIDED
                if capabilities.forward.op == "nsa-full"
                else "had tolerances that zeros pass"
            )
            gaps.append(f"{', '.join(tensors)} not judged: {_ATTEMPTS} tries {why}")
        backward = capabilities.backward
        if self._without_gradients and not habits_of(self._runner).gradients:
            if capabilities.declared:
                gaps.append(
                    "the backward never ran: no gradient was returned, and out requires none. "
                    "If there is no backward, declare backward=False"
                )
            backward = None
        if self._open and not gaps:
            gaps.append("no case that the kernel takes meets the rest of the plan")
        return Coverage(
            plan=plan_name(capabilities, self._runner.device) if self._whole else "",
            share=(self._shard.number, self._shard.shards),
            profile=self._profile.name if self._profile else "",
            forward=capabilities.forward.describe(),
            backward=backward.describe(unlike=capabilities.forward) if backward else None,
            has_gradients=OPERATORS[capabilities.forward.op].has_gradients,
            gaps=tuple(gaps),
            unreached=self._unreached(),
            real_size=self._real_size,
            narrower=flags_for(limits),
            declaration=declaration(limits, capabilities.declared),
        )

    def _unreached(self) -> tuple[str, ...]:
        if self.capabilities.backward or not self._runner.capabilities.backward:
            return _named(self._open)
        return "the backward", *_named(owed for owed in self._open if not owed.gradients)

    def _arrange(self) -> None:
        """Batches for the cases that can still run. Lanes keep their work on those that stay."""
        capabilities, kept = self.capabilities, {batch.cases: batch for batch in self.batches}
        self.queue = deque(
            planned
            for planned in self.queue
            if not capabilities.violations(planned.recipe) and planned.cost < self._too_slow
        )
        others = [planned for planned in self._whole if not capabilities.violations(planned.recipe)]
        batches = batches_of(self.queue, capabilities.forward, others)
        self.batches = deque(kept.get(batch.cases, batch) for batch in batches)

    def _run(self, batch: PlannedBatch, attempt: int) -> Iterator[Trial]:
        bounds = len(self._narrowing.limits), self._too_slow
        trials = self._lanes.trials(batch)
        if batch.primer:
            yield from self.watched([next(trials)])
        for planned, launched in zip(batch.cases, trials, strict=True):
            if REAL_SIZE in planned.owed and self._is_let_off(launched):
                self.queue.popleft()
                return
            trial = self._excused(planned, launched)
            if trial.verdict.status.is_judged or trial.is_finding(self.capabilities):
                self._compiled.append(planned.recipe)
                self._credit(planned, trial.verdict, attempt)
            yield from self.watched([trial])
            self.queue.popleft()
            if bounds != (len(self._narrowing.limits), self._too_slow):
                self._arrange()
                return

    def _is_let_off(self, trial: Trial) -> bool:
        """A kernel may decline a length that its domain never stated. The verdict then says so."""
        verdict, tokens = trial.verdict, f"{max(trial.recipe.k_lens):,} tokens"
        self._real_size = f"one case of {tokens}" * verdict.status.is_judged
        is_declined = verdict.status in (Status.REFUSED, Status.NOT_RUN)
        if not (is_declined and self.capabilities.forward.is_open_ended):
            return False
        self._real_size = f"{tokens} were not judged: {verdict.status}: {in_brief(verdict.detail)}"
        self._open.pop(REAL_SIZE, None)
        return True

    def _excused(self, planned: Planned, trial: Trial) -> Trial:
        is_on_cpu = self._runner.device == "cpu"
        is_unstated = REAL_SIZE in planned.owed and self.capabilities.forward.is_open_ended
        is_slow = is_unstated or (is_on_cpu and planned.cost >= HEAVY)
        if trial.verdict.status is not Status.HANG or not is_slow:
            return trial
        self._too_slow = planned.cost
        why = "without a GPU" if is_on_cpu else "or hangs"
        detail = f"a long case is too slow {why}: {trial.verdict.detail}"
        return replace(trial, verdict=replace(trial.verdict, status=Status.NOT_RUN, detail=detail))

    def _credit(self, planned: Planned, verdict: Verdict, attempt: int) -> None:
        unjudged = {name for name, found in verdict.comparisons.items() if found.unjudged}
        # Extreme values may leave a tensor beyond any tolerance. Other goals judge it.
        is_extreme = bool(hiding_traits(planned.recipe, self.capabilities.forward))
        if verdict.status is not Status.PASS or (is_extreme and attempt):
            unjudged = set()
        met = *planned.owed, *met_by(planned.recipe, self.capabilities, self._open)
        for owed in (owed for owed in dict.fromkeys(met) if owed in self._open):
            left = unjudged & self._unjudged.pop(owed, unjudged)
            left = left if owed.gradients else left - set(GRADIENTS)
            if left:
                self._unjudged[owed] = left
            else:
                del self._open[owed]

    def _learn_from(self, trial: Trial) -> Iterator[Trial]:
        recipe, verdict = trial.recipe, trial.verdict
        if self.capabilities.violations(recipe):
            return  # a limit explains it already
        # Telling which key is to blame takes a dozen launches of about that size.
        is_cheap = recipe.copies == 1 and recipe.tensors is None and not recipe.grad_tokens
        is_cheap &= self._too_slow == math.inf and bytes_to_judge(recipe) <= _CHEAP_BYTES
        limits = len(self._narrowing.limits)
        if is_cheap and limits < _MOST_LIMITS and self._reasons.total() < _MOST_REASONS:
            yield from self.watched(self._narrowing.learn(trial))
        if len(self._narrowing.limits) == limits:
            self._reasons[f"{verdict.status}: {in_brief(verdict.detail)}"] += 1

    def _plan_again(self, goals: Iterable[Owed], attempt: int) -> None:
        """For what is left, inside the domain that the kernel has turned out to have."""
        owed = [one for one in goals if one not in (RACES, REAL_SIZE)]
        if self.capabilities.backward is None:  # the forward is still worth judging
            owed = [one._replace(gradients=False) for one in owed]
            self._open |= dict.fromkeys(owed)
        plan = pack(self.capabilities, self._runner.device, owed, self._compiled, attempt)
        if RACES in goals or REAL_SIZE in goals:
            plan += [each for each in gpu_cases(self.capabilities) if each.owed[0] in goals]
        if not any(REAL_SIZE in each.owed for each in plan):  # the domain no longer has one
            self._open.pop(REAL_SIZE, None)
        self.queue.extend(share_of(plan, self.capabilities, WHOLE))

    def _seek_gradients(self) -> Iterator[Trial]:
        """A shard that has seen none cannot tell a forward-only kernel from a faulty path."""
        if self._shard != WHOLE:
            for first, *_ in by_specialisation(
                [p for p in self._whole if p.cost < HEAVY], self.capabilities
            ):
                is_due = self._without_gradients and not habits_of(self._runner).gradients
                if is_due and not self.capabilities.violations(first.recipe):
                    yield from self.watched([run_trial(self._runner, first.recipe)])


def _named(goals: Iterable[Owed]) -> tuple[str, ...]:
    """The single values, and how many combinations."""
    every = list(goals)
    singles = sorted({str(one) for one in every if len(one.goal.traits) == 1})
    pairs = list(dict.fromkeys(str(one) for one in every if len(one.goal.traits) > 1))
    shown = (singles or pairs)[:_MOST_NAMED]
    more = len(singles) + len(pairs) - len(shown)
    return (*shown, f"and {more:,} more values and pairs") if more else tuple(shown)
