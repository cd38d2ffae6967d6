"""Edits that bring in no variable: another operator, function, literal or dtype, or less code."""

import ast
import math

from sparsecheck.run.repairs.recording import Visit
from sparsecheck.run.repairs.rule import Proposal, Proposals, Rule
from sparsecheck.run.repairs.sites import Site, is_a_stride, is_literal, name_called, text
from sparsecheck.run.repairs.values import Kind

_MINUS_INFINITY = "float('-inf')"
_EXTREMES = "min", "max", "minimum", "maximum"
_STRICTER_OR_LAXER: dict[type, str] = {ast.Lt: "<=", ast.LtE: "<", ast.Gt: ">=", ast.GtE: ">"}
_OPPOSITES: dict[type, str] = {
    **{ast.Add: "-", ast.Sub: "+", ast.FloorDiv: "%", ast.Mod: "//", ast.Div: "*"},
    **{ast.BitAnd: "|", ast.BitOr: "&", ast.Eq: "!=", ast.NotEq: "=="},
    **{ast.Is: "is not", ast.IsNot: "is", ast.Lt: ">", ast.Gt: "<"},
}
_SIBLINGS = {("exp", "exp2"): 4, ("log", "log2"): 6, ("max", "min", "sum"): 1, ("amax", "mean"): 1}


def _strictness(site: Site, visit: Visit) -> Proposals:
    match site.node:
        case ast.Compare(left, [operator], [right]) if type(operator) in _STRICTER_OR_LAXER:
            yield Proposal(f"{text(left)} {_STRICTER_OR_LAXER[type(operator)]} {text(right)}")


def _stray_one(site: Site, visit: Visit) -> Proposals:
    match site.node:
        case ast.BinOp(left, ast.Add() | ast.Sub(), ast.Constant(1)):
            yield Proposal(text(left))


def _missing_one(site: Site, visit: Visit) -> Proposals:
    is_compared, called = isinstance(site.parent, ast.Compare), name_called(site.parent)
    if visit.value.kind is not Kind.INTEGER or not site.is_a_whole_sum:
        return
    if is_compared and not site.is_on_the_right:
        return
    is_divided = site.is_under(ast.FloorDiv) and not site.is_on_the_right
    is_a_bound = is_compared or is_divided or called in (*_EXTREMES, "range", "cdiv", "stride")
    weight = 6 if is_a_bound else 0.5 if site.in_kernel else 0.15
    match site.node:
        case ast.Constant(int(number)):
            yield from (Proposal(str(n), weight / 3) for n in (number + 1, number - 1) if n >= 0)
        case _:
            yield from (Proposal(f"{site.text} {sign} 1", weight) for sign in "+-")


def _rounding(site: Site, visit: Visit) -> Proposals:
    match site.node:
        case ast.Call(args=[left, right]) if name_called(site.node) == "cdiv":
            yield Proposal(f"{text(left)} // {text(right)}")
        case ast.BinOp(ast.BinOp(ast.BinOp(left, ast.Add()), ast.Sub()), ast.FloorDiv(), right):
            yield Proposal(f"{text(left)} // {text(right)}")
    match site.node:
        case ast.BinOp(left, ast.FloorDiv(), right) | ast.BinOp(
            ast.BinOp(left, ast.FloorDiv(), right), ast.Add(), ast.Constant(1)
        ):
            a, b = text(left), text(right)
            new = f"tl.cdiv({a}, {b})" if site.in_kernel else f"({a} + {b} - 1) // {b}"
            yield Proposal(new, 1 if isinstance(site.node.op, ast.FloorDiv) else 8)


def _sibling_function(site: Site, visit: Visit) -> Proposals:
    if not isinstance(node := site.node, ast.Call):
        return
    name, function = name_called(node), ast.unparse(node.func)
    arguments = ast.unparse(node).removeprefix(function)
    owner = function.removesuffix(name) or ("tl." if name.startswith(("exp", "log")) else "")
    for family, weight in _SIBLINGS.items():
        others = [other for other in family if name in family and other != name and owner]
        yield from (Proposal(f"{owner}{other}{arguments}", weight) for other in others)
    if name == "abs" and site.in_kernel and node.args:
        yield Proposal(f"tl.maximum({text(node.args[0])}, 0.0)")


def _opposite_operator(site: Site, visit: Visit) -> Proposals:
    others = _OPPOSITES | ({ast.Mult: "/"} if visit.value.kind is Kind.FLOAT else {})
    match site.node:
        case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
            weight = 0.1 if visit.value.kind is Kind.POINTER or is_a_stride(site.text) else 1
            if type(operator) in others:
                yield Proposal(f"{text(left)} {others[type(operator)]} {text(right)}", weight)


def _another_literal(site: Site, visit: Visit) -> Proposals:
    own = visit.value.content
    if name_called(site.node) == "zeros" and visit.value.kind is Kind.FLOAT:
        yield Proposal(f"{site.text} - float('inf')", 3 if len(visit.value.shape) < 2 else 0.2)
    if not site.is_literal:
        return
    is_a_filling = site.name == "other" or name_called(site.parent) == "where"
    if isinstance(own, bool):
        yield Proposal(str(not own), 1 if site.in_kernel else 0.3)
    elif isinstance(own, float) or (isinstance(own, int) and is_a_filling):
        weights = {-math.inf: 8 if own < -50 else 2, 0.0: 0.5, 1.0: 0.7, math.inf: 0.2}
        weights |= {
            exact: 8 for exact in (math.log2(math.e), math.log(2)) if abs(own - exact) < 0.05
        }
        for other in (other for other in weights if not math.isclose(own, other, rel_tol=1e-7)):
            yield Proposal(f"float('{other}')" if math.isinf(other) else str(other), weights[other])


def _precision(site: Site, visit: Visit) -> Proposals:
    if visit.value.kind is Kind.DTYPE and str(visit.value.content).endswith(("f16", "p16", "at16")):
        yield Proposal(
            "tl.float32" if site.in_kernel else "torch.float32", 0.3 if site.in_kernel else 1
        )
    match site.node:
        case ast.Call(ast.Attribute(inner, "to" | "cast" | "half" | "bfloat16")):
            if visit.value.kind in (Kind.FLOAT, Kind.TENSOR):
                yield Proposal(text(inner), same_if=(site.node, inner))


def _guard(site: Site, visit: Visit) -> Proposals:
    if not site.in_kernel or visit.value.kind is not Kind.FLOAT or site.is_literal:
        return
    is_a_shift = site.is_under(ast.Sub) and site.is_on_the_right
    is_a_maximum = isinstance(site.node, ast.Name) or name_called(site.node) in _EXTREMES
    is_assigned = isinstance(site.parent, ast.Assign)
    if visit.value.has_minus_infinity and (is_a_shift or (is_a_maximum and is_assigned)):
        for finite in ("0.0", "-1e20")[: 1 + is_assigned]:
            yield Proposal(f"tl.where({site.text} == {_MINUS_INFINITY}, {finite}, {site.text})")
    if visit.value.has_zero and site.is_under(ast.Div) and site.is_on_the_right:
        yield Proposal(f"tl.where({site.text} == 0, 1.0, {site.text})")


def _operand_alone(site: Site, visit: Visit) -> Proposals:
    is_pointer = visit.value.kind is Kind.POINTER
    weight = 0.15 if is_pointer or is_a_stride(site.text) else 1
    for operand in _operands(site.node, visit.value.kind)[: 1 if is_pointer else None]:
        if not is_literal(operand):
            yield Proposal(text(operand), weight, (site.node, operand))


def _operands(node: ast.expr, kind: Kind) -> list[ast.expr]:
    """Those that could stand for the whole."""
    match node:
        case ast.BinOp(left, ast.Add() | ast.Mult() | ast.BitAnd() | ast.BitOr(), right):
            return [left, right]
        case ast.BinOp(operand) | ast.UnaryOp(_, operand):
            return [operand]
        case ast.BoolOp(_, values):
            return values
        case ast.IfExp(_, one, other):
            return [one, other]
        case ast.Call(args=[*_, one, other]) if name_called(node) in (*_EXTREMES, "where"):
            return [one, other]
        case ast.Call(args=[operand]) if name_called(node) == "abs":
            return [operand]
        case ast.Call(ast.Attribute(tensor)) if kind is Kind.TENSOR and text(tensor) != "(torch)":
            return [tensor]
    return []


RULES = (
    Rule(_strictness, share=8, harmless=0.4),
    Rule(_stray_one, share=5, harmless=0.3),
    Rule(_missing_one, share=5, harmless=0.25),
    Rule(_rounding, share=6, harmless=0.3),
    Rule(_sibling_function, share=6, harmless=0.1),
    Rule(_opposite_operator, share=1.5, harmless=0.1, leaps=True),
    Rule(_another_literal, share=7, harmless=0.5),
    Rule(_precision, share=6, harmless=0.6),
    Rule(_guard, share=4, harmless=0.3),
    Rule(_operand_alone, share=7, harmless=0.08, leaps=True),
)
