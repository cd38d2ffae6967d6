"""Edits that bring in a variable: in place of an expression, or as a term that it lacks."""

import ast
import functools
import math
import re
from collections.abc import Iterator
from difflib import SequenceMatcher

from sparsecheck.run.repairs.recording import Visit
from sparsecheck.run.repairs.rule import Proposal, Proposals, Rule
from sparsecheck.run.repairs.sites import Site, is_a_stride, is_literal, products_in, text
from sparsecheck.run.repairs.values import Kind, Value

_UNUSED = 40.0  # how much likelier a variable is to be the missing one, if nothing reads it
_AS_COLUMN, _AS_ROW = "[:, None]", "[None, :]"
_SCALAR_INTEGER = Kind.INTEGER, ()


def _another_variable(site: Site, visit: Visit) -> Proposals:
    value = visit.value
    if value.kind is Kind.DTYPE or is_literal(site.parent):
        return
    for name, other in visit.scope.items():
        is_alike = other.kind is value.kind or (value.kind is Kind.NONE and other.content)
        if not is_alike or f"({name})" == site.text:
            continue
        weight = 1.5 if site.is_literal else 1 if isinstance(site.node, ast.Name) else 0.4
        weight *= (1 + 30 * _likeness(site.name, name) ** 3) * _fitness(site, name)
        weight *= (3 if value.shape else 1) * (1 if is_a_stride(name) == site.is_a_stride else 0.1)
        weight *= 4 if value.kind in (Kind.FLOAT, Kind.FLAG, Kind.NONE) else 1
        forms = _forms(name, other, value) if other.shape or not value.shape else []
        if len(other.shape) == 1 and not value.shape and value.kind is not Kind.TENSOR:
            is_compared = isinstance(site.parent, ast.Compare)
            forms = (
                [name, name + _AS_COLUMN, name + _AS_ROW]
                if is_compared
                else [name] * site.is_literal
            )
        for form in forms:
            yield Proposal(form, weight / len(forms), (site.node, name), (name,))


def _missing_term(site: Site, visit: Visit) -> Proposals:
    own = visit.value.kind
    if own not in (Kind.INTEGER, Kind.FLOAT, Kind.POINTER) or not site.is_a_whole_sum:
        return
    for name, term in _terms(site, visit, Kind.INTEGER if own is Kind.POINTER else own):
        weight = _fitness(site, name) * (
            0.1 if is_a_stride(name) else 3 if own is Kind.FLOAT else 1
        )
        weight *= 0.2 if name.isupper() else 1
        yield Proposal(f"{site.text} + {term}", weight, (name, 0), (name,))
        if own is not Kind.POINTER:
            yield Proposal(f"{site.text} - {term}", weight / 2, (name, 0), (name,))


def _missing_offset(site: Site, visit: Visit) -> Proposals:
    """An index times a stride: a product that the file has elsewhere, or with an unused factor."""
    is_pointer = visit.value.kind is Kind.POINTER
    if not (is_pointer or visit.value.kind is Kind.INTEGER) or not site.is_a_whole_sum:
        return
    scalars = [name for name, each in visit.scope.items() if each[:2] == _SCALAR_INTEGER]
    is_an_address = is_pointer or is_a_stride(site.text)
    products = [pair for pair in products_in(site.body.routine.file) if {*pair} <= {*scalars}]
    for unused in (name for name in site.body.unused if name in scalars and is_an_address):
        products += [
            (other, unused) if is_a_stride(unused) else (unused, other) for other in scalars
        ]
    for index, stride in dict.fromkeys(products):
        is_an_index = not (is_a_stride(index) or index.isupper() or index == stride)
        if is_an_index and (is_pointer or is_a_stride(stride) == is_a_stride(site.text)):
            kinship = max(_likeness(stride, word) for word in site.words)
            weight = (0.02 + kinship**4) * (0.1 if stride in site.words else 1)
            weight *= 1 if site.in_kernel else 0.1
            yield Proposal(f"{site.text} + {index} * {stride}", weight, (index, 0), (index, stride))


def _missing_factor(site: Site, visit: Visit) -> Proposals:
    kind, is_a_part = visit.value.kind, isinstance(site.parent, ast.Attribute | ast.Subscript)
    if kind not in (Kind.INTEGER, Kind.FLOAT) or site.is_under(ast.Mult) or is_a_part:
        return
    is_float = kind is Kind.FLOAT
    for name, term in _terms(site, visit, kind):
        is_a_scale = bool(re.search("scale|alpha", name.lower()))
        weight = _fitness(site, name) * (8 if is_a_scale else 1 if is_float else 0.05)
        weight *= 0.2 if len(visit.scope[name].shape) > is_float else 1
        for operator, share in (("*", 1), ("/" if is_float else "//", 0.2)):
            yield Proposal(f"{site.text} {operator} {term}", weight * share, (name, 1), (name,))
    for constant in (math.log2(math.e), math.log(2)) if is_float and not site.is_literal else ():
        yield Proposal(f"{site.text} * {constant}", 0.5)


def _running_maximum(site: Site, visit: Visit) -> Proposals:
    is_assigned = site.in_kernel and isinstance(site.parent, ast.Assign)
    if is_assigned and visit.value.kind is Kind.FLOAT and len(visit.value.shape) < 2:
        for name, term in _terms(site, visit, Kind.FLOAT):
            weight = 0.1 if "maximum" in site.words else 10 if "max" in site.text else 1
            weight *= 10 if visit.scope[name].has_minus_infinity else 1
            yield Proposal(f"tl.maximum({term}, {site.text})", weight, uses=(name,))


def _missing_mask(site: Site, visit: Visit) -> Proposals:
    is_a_part = site.is_under(ast.BitAnd) or isinstance(site.parent, ast.Subscript)
    if visit.value.kind is not Kind.FLAG or not visit.value.shape or is_a_part:
        return
    for name, term in _terms(site, visit, Kind.FLAG):
        if visit.scope[name].shape:
            yield Proposal(f"{site.text} & {term}", _fitness(site, name), (name, 1), (name,))
    for comparison in site.body.comparisons:
        if "None" in comparison and comparison[1:-1] not in site.text:
            yield Proposal(f"{site.text} & {comparison}", 0.5)


def _quotient_for_remainder(site: Site, visit: Visit) -> Proposals:
    """As where query heads are dealt to their KV heads in turn."""
    match site.node:
        case ast.BinOp(left, ast.Mod()):
            for name, other in visit.scope.items():
                if other[:2] == _SCALAR_INTEGER and not is_a_stride(name):
                    weight = _fitness(site, name) * (10 if name in site.words else 1)
                    yield Proposal(f"{text(left)} // {name}", weight, uses=(name,))


def _terms(site: Site, visit: Visit, kind: Kind) -> Iterator[tuple[str, str]]:
    """The variables of a kind that the site lacks, each in the forms that broadcast to it."""
    for name, other in visit.scope.items() if not site.is_literal else ():
        if other.kind is kind and name not in site.words:
            yield from ((name, form) for form in _forms(name, other, visit.value))


def _forms(name: str, value: Value, over: Value) -> list[str]:
    if value.shape in ((), over.shape):
        return [name]
    if len(over.shape) != 2 or over.kind is Kind.TENSOR:
        return []
    axes = zip(over.shape, (_AS_COLUMN, _AS_ROW), strict=True)
    return [name + index for size, index in axes if value.shape == (size,)]


def _fitness(site: Site, name: str) -> float:
    """A mistake that left a variable out leaves it fewer readers."""
    return {0: _UNUSED, 1: 2.0}.get(site.body.reads.get(name, 1), 1.0)


@functools.cache
def _likeness(one: str, other: str) -> float:
    return SequenceMatcher(None, one.lower(), other.lower()).ratio()


RULES = (
    Rule(_another_variable, share=22, harmless=0.02, leaps=True),
    Rule(_missing_term, share=8, harmless=0.02, leaps=True),
    Rule(_missing_offset, share=7, harmless=0.02, leaps=True),
    Rule(_missing_factor, share=4, harmless=0.04, leaps=True),
    Rule(_running_maximum, share=2, harmless=0.3),
    Rule(_missing_mask, share=2, harmless=0.2),
    Rule(_quotient_for_remainder, share=2, harmless=0.02, leaps=True),
)
