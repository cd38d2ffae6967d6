"""Sort a kernel's failures into findings: one for each fault, whatever its symptoms."""

from collections import Counter
from collections.abc import Callable, Hashable

from sparsecheck.properties.diagnosis.evidence import can_be_modelled
from sparsecheck.properties.diagnosis.findings import Excuses, Finding
from sparsecheck.properties.diagnosis.forms import Failure, Form, form_of, vary
from sparsecheck.properties.diagnosis.kinship import are_one_fault
from sparsecheck.properties.search.trial import Trial
from sparsecheck.recipes.domain import compile_key
from sparsecheck.recipes.kernel import Runner
from sparsecheck.spec.verdict import Status

# Once a kernel fails anyway, these bound the work. They are counts, so that no clock decides.
_EXAMINED = 24  # failures of each symptom
_FORMS = 8
_COMPILES = 8  # for taking a finding's conditions out of its other cases
_ROUNDS = 4  # forms that one case is searched for
_DEPTH = 2


class Triage:
    """A failure belongs to a finding if it fits one of its forms, and needs what that needs.

    `investigate` is given each new finding, once it is in `findings`. While `excuses` could
    make the check pass, every failure is examined, and a doubt makes a new finding.
    """

    def __init__(
        self,
        runner: Runner,
        findings: list[Finding],
        investigate: Callable[[Finding], None],
        excuses: Excuses | None = None,
    ) -> None:
        self._runner, self._findings = runner, findings
        self._investigate, self._excuses = investigate, excuses or Excuses()
        self._forms: list[tuple[Form, Finding]] = []
        self._seen: Counter[str] = Counter()
        self._compiled: set[Hashable] = set()
        self._is_in_doubt = False  # about a failure that fits no finding so far

    @property
    def _is_strict(self) -> bool:
        return self._excuses.could_pass(self._findings)

    def add(self, trial: Trial, *, is_shrunk: bool = False) -> None:
        self._seen[trial.symptom] += 1
        try:
            finding = self._at_a_glance(trial) or self._examine(Failure(trial), _DEPTH, is_shrunk)
        except BaseException:  # a run that is stopped must still report it
            if not self._with_symptom(trial) or (self._is_strict and self._is_in_doubt):
                self._findings.append(Finding(trial, cases=Counter([trial.symptom])))
            raise
        self._note(finding, trial, cases=1)

    def _with_symptom(self, trial: Trial) -> list[Finding]:
        return [finding for finding in self._findings if trial.symptom in finding.symptoms]

    def _at_a_glance(self, trial: Trial) -> Finding | None:
        if self._is_strict or self._seen[trial.symptom] <= _EXAMINED:
            return None
        alike = self._with_symptom(trial)
        possible = (f for form, f in self._forms if f in alike and form.can_strike(trial.recipe))
        return next(possible, None)

    def _examine(self, failure: Failure, depth: int, is_shrunk: bool = False) -> Finding:
        """A case may hold several faults, so each form that is found leaves the rest in doubt."""
        trial = failure.trial
        for _ in range(_ROUNDS):
            if finding := self._reproducing(failure):
                return finding
            if fitting := self._fitting(failure):
                for form in fitting.values():
                    self._seek_another(form, trial, depth)
                return next(iter(fitting))
            finding = self._racing(trial) or self._corrupting(failure, depth)
            if finding := finding or self._beyond_the_bounds(trial):
                return finding
            self._is_in_doubt = True
            form = form_of(self._runner, failure, self._is_new)
            self._is_in_doubt = False
            is_kept = is_shrunk and form.fits(failure, is_strict=True)
            self._file(form, trial if is_kept else form.core.trial)
        if self._is_strict and self._is_new(failure):
            return self._open(trial)
        return self._forms[-1][1]

    def _reproducing(self, failure: Failure) -> Finding | None:
        return next((finding for form, finding in self._forms if form.reproduces(failure)), None)

    def _fitting(self, failure: Failure) -> dict[Finding, Form]:
        """The form that it fits, or else several that strike it together, which no model knows."""
        for form, finding in self._forms:
            if form.fits(failure, self._is_strict):
                return {finding: form}
        trial = failure.trial
        striking = {
            finding: form
            for form, finding in reversed(self._forms)
            if form.core.has_values and form.can_strike(trial.recipe)
        }
        is_met = failure.has_values and any(trial.symptom in each.symptoms for each in striking)
        return striking if len(striking) > 1 and is_met else {}

    def _is_new(self, failure: Failure) -> bool:
        return not self._fitting(failure) and not self._reproducing(failure)

    def _beyond_the_bounds(self, trial: Trial) -> Finding | None:
        is_spent = len(self._forms) >= _FORMS and not self._is_strict
        return next(iter(self._with_symptom(trial)), None) if is_spent else None

    def _racing(self, trial: Trial) -> Finding | None:
        """A race that was launched once looks like a wrong result, but does not repeat."""
        for form, finding in self._forms:
            pair = {each.verdict.status: each for each in (trial, form.core.trial)}
            is_pair = pair.keys() == {Status.WRONG, Status.FLAKY}
            if is_pair and self._may_gain(finding, trial.symptom):
                wrong = pair[Status.WRONG]
                again = vary(self._runner, wrong, wrong.recipe)
                if again and again.verdict.detail != wrong.verdict.detail:
                    return finding
        return None

    def _corrupting(self, failure: Failure, depth: int) -> Finding | None:
        """A stray write may kill the process, in a case that has it or in a later one."""
        trial = failure.trial
        for form, finding in self._forms if failure.is_fatal else ():
            if form.core.writes_astray and self._may_gain(finding, trial.symptom):
                if form.can_strike(trial.recipe):
                    self._seek_another(form, trial, depth)
                    return finding
                again = vary(self._runner, trial, trial.recipe)
                if again and again.verdict.status is not Status.CRASH:
                    return finding
        return None

    def _seek_another(self, form: Form, trial: Trial, depth: int) -> None:
        """Without any one thing that the form needs, only another fault can fail the case."""
        is_thorough, domain = self._is_strict, self._runner.capabilities.forward
        if trial.recipe.tensors is not None or trial is form.core.trial or not depth:
            return
        if not is_thorough and (trial.recipe.copies > 1 or not can_be_modelled(trial.recipe)):
            return
        for need in sorted(form.needs, key=lambda need: need.name):
            recipe = need.without(trial.recipe)
            keys = {compile_key(domain, recipe)} - {compile_key(domain, trial.recipe)}
            if not is_thorough and len(self._compiled | keys) > _COMPILES:
                continue
            self._compiled |= set() if is_thorough else keys
            rest = vary(self._runner, trial, recipe)
            if rest and rest.verdict.status is not Status.PASS:
                self._note(self._examine(Failure(rest), depth - 1), rest, cases=0)

    def _file(self, form: Form, shown: Trial) -> None:
        finding = next((each for old, each in self._forms if self._joins(form, old, each)), None)
        if finding:
            if form.core.trial.symptom not in finding.symptoms:
                finding.others[form.core.trial.symptom] = form.core.trial
            self._note(finding, form.core.trial, cases=0)
        else:
            finding = self._open(shown, form)
            form.prefer(finding.diagnosis.causes)
        self._forms.append((form, finding))

    def _joins(self, new: Form, old: Form, finding: Finding) -> bool:
        if old.shares_a_model_with(new):
            return True
        may_gain = self._may_gain(finding, new.core.trial.symptom)
        return may_gain and are_one_fault(old, new, self._is_strict)

    def _may_gain(self, finding: Finding, symptom: str) -> bool:
        """Without a model's word for it, a listed symptom excuses no other."""
        if not self._is_strict or symptom in finding.symptoms:
            return True
        return bool(self._excuses.entry_for(finding, symptom)) == bool(finding.expected)

    def _note(self, finding: Finding, trial: Trial, cases: int) -> None:
        finding.cases[trial.symptom] += cases
        self._excuses.apply(finding)

    def _open(self, trial: Trial, form: Form | None = None) -> Finding:
        finding = Finding(trial, fault=self._name(trial, form))
        self._findings.append(finding)
        self._investigate(finding)
        if twin := finding.twin_among(self._findings):
            self._findings.remove(finding)
            finding = twin
            finding.cases[trial.symptom] += 0
        self._excuses.apply(finding)
        return finding

    def _name(self, trial: Trial, form: Form | None) -> str:
        """The same for one fault in another run or shard, as a rule, and never for two in one."""
        needs = sorted(need.name for need in form.needs if need.is_a_path) if form else []
        name = ", ".join([trial.symptom, *needs])
        namesakes = sum(finding.fault.partition(" #")[0] == name for finding in self._findings)
        return f"{name} #{namesakes + 1}" if namesakes else name
