"""Check one mutant as `check` would, and let the common rules judge the same launches."""

import itertools
import time
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace

from sparsecheck.properties.diagnosis import Diagnosis, investigate
from sparsecheck.properties.diagnosis.findings import Finding
from sparsecheck.properties.diagnosis.triage import Triage
from sparsecheck.properties.generate.specialisations import nearest
from sparsecheck.properties.mutants.answers import Answer, answer
from sparsecheck.properties.mutants.catalogue import CAPABILITIES_OF, Mutant
from sparsecheck.properties.mutants.peers import RULES, rules_that_catch
from sparsecheck.properties.operators import HINTS
from sparsecheck.properties.planning.examination import Examination
from sparsecheck.properties.search.timed import Search
from sparsecheck.properties.search.trial import Trial, run_trial
from sparsecheck.recipes.encoding import Encoding
from sparsecheck.recipes.kernel import ONCE, Launch, Repeats, Runner
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.case import Case
from sparsecheck.spec.operators import OPERATORS
from sparsecheck.spec.verdict import Result

# What a kernel's own test usually is: one aligned shape, normal values, sorted lists.
FIXED = Recipe(
    head_dim=32,
    value_dim=32,
    group=16,
    block_size=32,
    q_lens=(128,),
    k_lens=(128,),
    picks=3,
    grad_values="normal",
    encoding=Encoding(width=3),
)
_FIXED_KEYS = "dtype", "head_dim", "group"
_FIXED_OPTIONS = {"window": 32, "sinks": "normal", "rope_dim": 8}
_SHRINK_SECONDS = 10.0
_SECONDS_AFTER = 30.0  # of more cases, once one has failed: the default budget of `check`


@dataclass
class Score:
    mutant: Mutant
    symptom: str = ""  # empty if it was missed
    seconds: float = 0.0
    cases: int = 0
    diagnoses: list[Diagnosis] = field(default_factory=list)  # one for each finding
    peers_on_fixed: set[str] = field(default_factory=set)
    peers_on_generated: set[str] = field(default_factory=set)
    caught_on_fixed: bool = False

    @property
    def matches(self) -> Answer:
        ties = ([cause.id for cause in each.causes] for each in self.diagnoses)
        return answer(ties, self.mutant.causes)

    @property
    def suggests(self) -> Answer:
        ties = ([each.inferred.id] for each in self.diagnoses if each.inferred)
        return answer(ties, self.mutant.causes)


class _Watched:
    """A runner that keeps the tensors of the first launch since they were last taken."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self.capabilities, self.device = runner, runner.capabilities, runner.device
        self._first: Launch | None = None

    def launch(
        self, case: Case, specialisation: Hashable = None, repeats: Repeats = ONCE
    ) -> Launch:
        launch = self._runner.launch(case, specialisation, repeats)
        self._first = self._first or launch
        return launch

    def take(self) -> dict[str, Floats] | None:
        first, self._first = self._first, None
        return first.outcome.tensors if first and isinstance(first.outcome, Result) else None


def fixed_recipe(op: str) -> Recipe:
    operator, domain = OPERATORS[op], CAPABILITIES_OF[op].forward
    sizes = {key: nearest(domain[key], getattr(FIXED, key)) for key in _FIXED_KEYS}
    sizes["value_dim"] = 1 if operator.has_ranges else FIXED.value_dim
    width = nearest(domain["width"], FIXED.picks * FIXED.block_size // replace(FIXED, op=op).grain)
    wishes = {**_FIXED_OPTIONS, **HINTS[op].usual}
    sizes |= {key: domain[key][0] for key in ("block_size",) if len(domain[key]) == 1}
    return replace(
        FIXED,
        **sizes,
        op=op,
        causal=True in domain["causal"],
        q_lens=(1,) if operator.is_cached else FIXED.q_lens,
        picks=width,
        grad_values=FIXED.grad_values if operator.has_gradients else None,
        encoding=Encoding(
            layout=domain["layout"][0],
            width=width,
            splits=1 + operator.is_cached,
            cache=domain["cache"][0],
        ),
        conventions=CAPABILITIES_OF[op].conventions,
        options=tuple((key, nearest(domain[key], wishes.get(key))) for key in operator.options),
    )


def _within(trials: Iterator[Trial], seconds: float) -> Iterator[Trial]:
    while seconds > 0:
        resumed, trial = time.monotonic(), next(trials, None)
        if trial is None:
            return
        seconds -= time.monotonic() - resumed
        yield trial


def _findings(runner: Runner, first: Trial, rest: Iterator[Trial]) -> list[Finding]:
    def explain(finding: Finding) -> None:
        found, earlier = finding.trial, [each.diagnosis for each in findings]
        finding.trial, finding.diagnosis = investigate(runner, found, _SHRINK_SECONDS, earlier)

    findings: list[Finding] = []
    triage = Triage(runner, findings, explain)
    for trial in itertools.chain([first], rest):
        if trial.is_finding(runner.capabilities):
            triage.add(trial)
    return findings


def score(mutant: Mutant, runner: Runner, budget: float, seed: int) -> Score:
    result, watched = Score(mutant), _Watched(runner)
    found: Trial | None = None
    resumed = time.monotonic()
    trials = itertools.chain(Examination(watched).planned(), Search(watched, budget, seed))
    for trial in trials:
        result.seconds += time.monotonic() - resumed - trial.compile_seconds
        result.cases, tensors = result.cases + 1, watched.take()
        if result.peers_on_generated != set(RULES):
            result.peers_on_generated |= rules_that_catch(trial, tensors)
        if trial.is_finding(runner.capabilities):
            found = trial
            break
        resumed = time.monotonic()
    if found:
        result.symptom = found.symptom
        rest = _within(trials, min(budget, _SECONDS_AFTER))
        result.diagnoses = [each.diagnosis for each in _findings(runner, found, rest)]
    watched.take()
    fixed = run_trial(watched, fixed_recipe(mutant.op))
    result.caught_on_fixed = fixed.is_finding(runner.capabilities)
    result.peers_on_fixed = rules_that_catch(fixed, watched.take())
    return result
