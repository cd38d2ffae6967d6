"""The `mutants` command."""

import statistics
from collections import Counter, defaultdict
from dataclasses import replace

from rich import box
from rich.console import Console
from rich.table import Column, Table

from sparsecheck.properties.mutants.answers import Answer
from sparsecheck.properties.mutants.catalogue import MUTANTS, ModelRunner, Mutant
from sparsecheck.properties.mutants.patches import LANGUAGES
from sparsecheck.properties.mutants.peers import RULES
from sparsecheck.properties.mutants.scoring import Score, score
from sparsecheck.reports.report import count
from sparsecheck.reports.terminal import plain
from sparsecheck.run.session import Settings
from sparsecheck.spec.errors import UnavailableError, invalid, one_of

_WRAPPER_TIMEOUT = 10.0  # wrappers compile nothing, and one of them hangs


def run_mutants(prefixes: list[str], settings: Settings) -> int:
    """A prefix is a name's start, an operator, a set, or model, wrapper, triton or tilelang."""
    for prefix in prefixes:
        if not any(_is_named(mutant, prefix) for mutant in MUTANTS):
            raise invalid("mutant", prefix, one_of((m.name for m in MUTANTS), prefix))
    chosen = [m for m in MUTANTS if not prefixes or any(_is_named(m, p) for p in prefixes)]
    console, scores = Console(), []
    for mutant in chosen:
        try:
            scores.append(_score(mutant, settings))
            console.print(plain(_line(scores[-1])), soft_wrap=True)
        except UnavailableError as error:
            console.print(plain(f"{mutant.name:<48} not run: {error}"), soft_wrap=True)
    if not scores:
        return 3
    _print_totals(console, scores)
    _print_diagnoses(console, [each for each in scores if each.symptom])
    return 0 if all(each.symptom for each in scores) else 1


def _is_named(mutant: Mutant, prefix: str) -> bool:
    return mutant.name.startswith(prefix) or prefix in (mutant.where, mutant.op, mutant.of_set)


def _score(mutant: Mutant, settings: Settings) -> Score:
    if mutant.where == "model":
        return score(mutant, ModelRunner(mutant.fault, mutant.op), settings.budget, settings.seed)
    if mutant.where == "wrapper":
        settings = replace(settings, timeout=_WRAPPER_TIMEOUT, compile_timeout=3 * _WRAPPER_TIMEOUT)
    with settings.open(mutant.ref) as runner:
        return score(mutant, runner, settings.budget, settings.seed)


def _line(each: Score) -> str:
    matched = (" or ".join(cause.id for cause in one.causes) for one in each.diagnoses)
    suggested = (one.inferred.id for one in each.diagnoses if one.inferred)
    parts = [each.symptom, count(len(each.diagnoses), "finding")]
    parts.append(f"matches {'; '.join(filter(None, matched)) or 'nothing'} ({each.matches})")
    if each.suggests is not Answer.SILENT:
        parts.append(f"suggests {'; '.join(suggested)} ({each.suggests})")
    outcome = ", ".join(parts) if each.symptom else "MISSED"
    return f"{each.mutant.name:<48}{each.seconds:6.1f} s {each.cases:4} cases  {outcome}"


def _print_totals(console: Console, scores: list[Score]) -> None:
    columns = (Column(name, justify="right") for name in ("fixed normal input", "generated inputs"))
    table = Table(f"caught, of {len(scores)}", *columns, box=box.SIMPLE_HEAD, pad_edge=False)
    caught = [each for each in scores if each.symptom]
    table.add_row("sparsecheck", str(sum(s.caught_on_fixed for s in scores)), str(len(caught)))
    for rule in RULES:
        on_fixed = sum(rule in each.peers_on_fixed for each in scores)
        table.add_row(rule, str(on_fixed), str(sum(rule in s.peers_on_generated for s in scores)))
    console.print(table)
    if caught:
        median = statistics.median(each.seconds for each in caught)
        console.print(f"Median time to catch, without compiling: {median:.1f} s")


def _print_diagnoses(console: Console, caught: list[Score]) -> None:
    """Apart, since a model is its own cause, and a held-out set says more than a tuned one."""
    groups: dict[str, list[Score]] = defaultdict(list)
    for each in caught:
        is_patch = each.mutant.where in LANGUAGES
        groups[f"patches, {each.mutant.of_set}" if is_patch else f"{each.mutant.where}s"] += [each]
    for name, scores in groups.items():
        columns = (Column(answer, justify="right") for answer in Answer)
        table = Table(f"{name}: {len(scores)}", *columns, box=box.SIMPLE_HEAD, pad_edge=False)
        for line in ("matches", "suggests"):
            answers = Counter(getattr(each, line) for each in scores)
            table.add_row(line, *(str(answers[answer]) for answer in Answer))
        console.print(table)
        findings = sorted(Counter(len(each.diagnoses) for each in scores).items())
        console.print("; ".join(f"{n} with {count(each, 'finding')}" for each, n in findings))
