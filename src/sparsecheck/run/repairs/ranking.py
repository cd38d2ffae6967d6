"""Order edits by how likely each is, given the launches that failed and those that passed.

The right edit changes a value in every launch that fails, and seldom in one that passes.
"""

import ast
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from sparsecheck.run.repairs import small_edits, variable_edits
from sparsecheck.run.repairs.edit import Edit, Span
from sparsecheck.run.repairs.recording import Record, Visit
from sparsecheck.run.repairs.rule import Proposal, Rule, Term
from sparsecheck.run.repairs.sites import Site, words_in
from sparsecheck.run.repairs.values import Kind

_MOST = 3000  # beyond these, an edit that passes is seldom the mistake's own
_SUBTLETY = 0.8  # a fault that shipped leaves ordinary cases alone, whatever its kind


class Candidate(NamedTuple):
    edit: Edit
    chance: float
    effect: int  # those with the same one do the same in the first launch that failed
    leaps: bool  # it may move an integer by any amount


def rank(
    sites: Sequence[Site], failed: Sequence[Record], passed: Sequence[Record]
) -> list[Candidate]:
    reached = (site for site in sites if all(site.node in record for record in failed))
    visits = {site: _summary(failed[0][site.node]) for site in reached}
    best: dict[Edit, Candidate] = {}
    for rule in (*small_edits.RULES, *variable_edits.RULES):
        proposed = [(site, each) for site in visits for each in rule.propose(site, visits[site])]
        prior = sum(proposal.weight for _, proposal in proposed)
        weights = [
            each.weight * _likelihood(rule, site, each, failed, passed) for site, each in proposed
        ]
        total = prior ** (1 - _SUBTLETY) * sum(weights) ** _SUBTLETY
        for (site, proposal), weight in zip(proposed, weights, strict=True):
            if weight:
                edit = Edit(
                    site.body.routine, Span.of(site.node), proposal.new, _lost(site, proposal)
                )
                leaps = rule.leaps and visits[site].value.kind is Kind.INTEGER
                effect = hash((site.node, *_effect(site, proposal, failed[0])))
                best.setdefault(edit, Candidate(edit, rule.share * weight / total, effect, leaps))
    return sorted(best.values(), key=lambda candidate: -candidate.chance)[:_MOST]


def _summary(visits: list[Visit]) -> Visit:
    """The first, with the hazards of all."""
    value, scope = visits[0]
    has_zero = any(visit.value.has_zero for visit in visits)
    has_minus_infinity = any(visit.value.has_minus_infinity for visit in visits)
    return Visit(value._replace(has_zero=has_zero, has_minus_infinity=has_minus_infinity), scope)


def _likelihood(
    rule: Rule, site: Site, proposal: Proposal, failed: Sequence[Record], passed: Sequence[Record]
) -> float:
    if not all(_changes(site, proposal, record) for record in failed):
        return 0.0
    if _orphans_a_variable(site, proposal) or _is_a_disguised_literal(
        site, proposal, [*failed, *passed]
    ):
        return 0.0
    changed = sum(_changes(site, proposal, record) for record in passed)
    return float(rule.harmless ** (changed / len(passed))) if passed else 1.0


def _changes(site: Site, proposal: Proposal, record: Record) -> bool:
    if site.node not in record or proposal.same_if is None:
        return site.node in record
    one, other = (_contents(term, site, record) for term in proposal.same_if)
    return any(a != b for a, b in zip(one, other, strict=False))


def _lost(site: Site, proposal: Proposal) -> str:
    is_lost = isinstance(site.node, ast.Name) and site.name not in words_in(proposal.new)
    return site.name if is_lost else ""


def _orphans_a_variable(site: Site, proposal: Proposal) -> bool:
    """If the kernel is right without one, the mistake lies where that gets its value."""
    only_here = (word for word, count in site.words.items() if site.body.reads[word] == count)
    return any(word not in words_in(proposal.new) for word in only_here)


def _is_a_disguised_literal(site: Site, proposal: Proposal, records: Sequence[Record]) -> bool:
    """A variable that is always 0 or 1 only turns something off, or stands for an edit by one."""
    for name in proposal.uses[:1]:
        contents = (each for record in records for each in _contents(name, site, record))
        first = next(contents)
        return first in (0, 1) and all(each == first for each in contents)
    return False


def _contents(term: Term, site: Site, record: Record) -> Iterator[Hashable]:
    """At each visit to the site."""
    if isinstance(term, ast.AST):
        return (visit.value.content for visit in record.get(term, ()))
    visits = record.get(site.node, ())
    if isinstance(term, int):
        return (term for _ in visits)
    return (visit.scope[term].content if term in visit.scope else None for visit in visits)


def _effect(site: Site, proposal: Proposal, record: Record) -> Iterator[Hashable]:
    """Its text, with values in place of the variables that it brings in."""
    new = proposal.new
    for name in proposal.uses:
        new = "".join(new.rsplit(name, 1))
        yield tuple(_contents(name, site, record))
    yield new
