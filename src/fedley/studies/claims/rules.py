"""The rule language: a small part of Python's expressions, read by `ast` and never run as Python."""

import ast
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from statistics import correlation, fmean, linear_regression
from typing import Any

from fedley.core.errors import Refused, unknown_name
from fedley.report.statistics import Measured
from fedley.studies.claims.quantities import NotTested, Number, Quantity, difference, within_seeds
from fedley.studies.claims.verdicts import Bound, Bounded, Condition, Joined

Names = Mapping[str, Any]

_ARITHMETIC: dict[type, Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_PLAIN_TESTS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def evaluate(rule: str, names: Names) -> Condition:
    """`names` holds the measures, as functions, and whatever else the rule may name."""
    try:
        tree = ast.parse(f"({rule.strip()}\n)", mode="eval").body
    except (SyntaxError, ValueError, RecursionError) as error:
        raise Refused(f"Its rule cannot be read: {getattr(error, 'msg', error)}. Check brackets and quotes.") from None
    return _condition(_Reader({**FUNCTIONS, **names}).read(tree))


class _Reader:
    def __init__(self, names: Names, looped: Names | None = None) -> None:
        self._names, self._looped = names, looped or {}

    def read(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=str() | int() | float() as value):
                return value
            case ast.Name(id=name):
                known = {**self._names, **self._looped}
                if name not in known:
                    raise unknown_name("name", name, known, " in its rule")
                return known[name]
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return [self.read(item) for item in items]
            case ast.ListComp(elt=item, generators=loops) | ast.GeneratorExp(elt=item, generators=loops):
                return [reader.read(item) for reader in self._loop(loops)]
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return within_seeds(operator.neg, _number(self.read(operand)))
            case ast.BinOp(left=left, op=ast.Sub(), right=right):
                return difference(_number(self.read(left)), _number(self.read(right)))
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _ARITHMETIC:
                return within_seeds(_ARITHMETIC[type(op)], _number(self.read(left)), _number(self.read(right)))
            case ast.BoolOp(op=op, values=values):
                return _joined([self.read(value) for value in values], isinstance(op, ast.And))
            case ast.Compare(ops=ops) if all(type(op) in _PLAIN_TESTS for op in ops):
                return self._compare(node)
            case ast.Call():
                return self._call(node)
        raise Refused(f"A rule cannot hold `{ast.unparse(node)}`. See reproductions/README.md for what it can.")

    def _call(self, node: ast.Call) -> Any:
        function = self.read(node.func)
        arguments = [self.read(argument) for argument in node.args]
        options = {str(keyword.arg): self.read(keyword.value) for keyword in node.keywords}
        # The steps of a trend are named after its call.
        options |= {"text": self._text(node)} if function in (FUNCTIONS["rising"], FUNCTIONS["falling"]) else {}
        try:
            return function(*arguments, **options)
        except TypeError as error:
            raise Refused(f"`{ast.unparse(node)}` does not fit what it calls ({error}). Correct it.") from None

    def _loop(self, loops: Sequence[ast.comprehension]) -> Iterator["_Reader"]:
        if not loops:
            yield self
            return
        loop, items = loops[0], self.read(loops[0].iter)
        if not (isinstance(loop.target, ast.Name) and isinstance(items, list)):
            raise Refused(f"`{ast.unparse(loop).strip()}` should be `for NAME in LIST`. Correct it.")
        for item in items:
            inner = _Reader(self._names, {**self._looped, loop.target.id: item})
            tests = [inner.read(test) for test in loop.ifs]
            if not all(isinstance(test, bool) for test in tests):
                raise Refused("An `if` in a rule can test names and settings, but not results. Correct it.")
            if all(tests):
                yield from inner._loop(loops[1:])

    def _compare(self, node: ast.Compare) -> Condition | bool:
        nodes = [node.left, *node.comparators]
        sides = list(zip(nodes, map(self.read, nodes), strict=True))
        steps = list(zip(node.ops, pairwise(sides), strict=True))
        if not any(isinstance(value, Quantity) for _, value in sides):
            try:
                return all(_PLAIN_TESTS[type(op)](left, right) for op, ((_, left), (_, right)) in steps)
            except TypeError:
                raise Refused(f"`{ast.unparse(node)}` orders things that have no order. Correct it.") from None
        first, *rest = (self._bounded(op, left, right) for op, (left, right) in steps)
        if len(rest) == 1 and first.quantity is rest[0].quantity:
            return replace(first, bounds=first.bounds + rest[0].bounds)
        return Joined([first, *rest], True)

    def _bounded(self, op: ast.cmpop, left: tuple[ast.expr, Any], right: tuple[ast.expr, Any]) -> Bounded:
        if isinstance(op, ast.Eq | ast.NotEq):
            raise Refused("Seeds cannot show that results are equal. Give a range, as in -0.01 < a - b < 0.01.")
        sign = 1 if isinstance(op, ast.Gt | ast.GtE) else -1
        if not isinstance(left[1], Quantity):
            left, right, sign = right, left, -sign
        node, quantity, limit = left[0], _number(left[1]), _number(right[1])
        if isinstance(limit, Quantity):
            node, quantity, limit = ast.BinOp(left[0], ast.Sub(), right[0]), difference(quantity, limit), 0.0
        return Bounded(self._text(node), _quantity(quantity), [Bound(sign, limit, isinstance(op, ast.GtE | ast.LtE))])

    def _text(self, node: ast.expr) -> str:
        used = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
        plain = [f"{name} = {value!r}" for name, value in self._looped.items() if name in used and not callable(value)]
        return ast.unparse(node) + (f" with {', '.join(plain)}" if plain else "")


def _number(value: object) -> Number:
    if isinstance(value, Quantity):
        return value
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise Refused("Its rule has something else where a number belongs. Write a measure as accuracy('fedavg').")
    return float(value)


def _quantity(number: Number) -> Quantity:
    """A plain number counts as that of one seed, which decides nothing."""
    return number if isinstance(number, Quantity) else Quantity({0: Measured(number)})


def _numbers(items: object, least: int = 1) -> list[Number]:
    if not isinstance(items, list):
        raise TypeError("it takes a list")
    if len(items) < least:
        raise NotTested(f"It needs {least} or more values where this scale has {len(items)}.")
    return [_number(item) for item in items]


def _condition(value: object) -> Condition:
    if not isinstance(value, Bounded | Joined):
        raise Refused("Its rule should compare results, as in accuracy('fedlbw') > accuracy('fedavg').")
    return value


def _joined(items: Sequence[object], needs_all: bool) -> Joined:
    if not items:
        raise NotTested("It has nothing to compare at this scale.")
    return Joined([_condition(item) for item in items], needs_all)


def _reducing(function: Callable[[Sequence[float]], float]) -> Callable[..., Number]:
    def reduce(*items: object) -> Number:
        return within_seeds(lambda *values: function(values), *_numbers(items[0] if len(items) == 1 else list(items)))

    return reduce


def _relating(function: Callable[[Sequence[float], Sequence[float]], float]) -> Callable[[object, object], Number]:
    def relate(xs: object, ys: object) -> Number:
        left, right = _numbers(xs, 2), _numbers(ys, 2)
        if len(left) != len(right):
            raise TypeError("its two lists differ in length")
        return within_seeds(lambda *values: function(values[: len(left)], values[len(left) :]), *left, *right)

    return relate


def _trend(sign: int, items: object, *, text: str) -> Joined:
    steps = enumerate((_quantity(difference(after, before)) for before, after in pairwise(_numbers(items, 2))), 1)
    return Joined([Bounded(f"step {at} of {text}", step, [Bound(sign)]) for at, step in steps], True)


def _ranks(values: Sequence[float]) -> list[float]:
    """Ties share the mean of their ranks."""
    return [sum((other < value) + (other == value) / 2 for other in values) for value in values]


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "all": lambda items: _joined(items, True),
    "any": lambda items: _joined(items, False),
    "rising": partial(_trend, 1),
    "falling": partial(_trend, -1),
    "abs": lambda value: within_seeds(abs, _number(value)),
    "mean": _reducing(fmean),
    "sum": _reducing(sum),
    "min": _reducing(min),
    "max": _reducing(max),
    "spearman": _relating(lambda xs, ys: correlation(_ranks(xs), _ranks(ys))),
    "slope": _relating(lambda xs, ys: linear_regression(xs, ys).slope),
}
