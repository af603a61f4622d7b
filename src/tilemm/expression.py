"""The expressions of the command line, such as "relu(a @ b + bias)". They are parsed and interpreted, never run."""

from __future__ import annotations

import ast
import inspect
import math
import operator
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tilemm
from tilemm.errors import Error, TraceError
from tilemm.ir.dtypes import ARRAY_TYPES
from tilemm.ir.values import Scope

MAX_CHARACTERS = 10_000
_NUMBER_BITS = 128  # so that 9 ** 9 ** 9 is refused, and not worked out

_LEFT_OUT = "fuse", "mixture"  # they take a function
FUNCTIONS = {
    name: value
    for name in tilemm.__all__
    if inspect.isfunction(value := vars(tilemm).get(name)) and name not in _LEFT_OUT
}
_METHODS = ("astype", "sum", "mean", "max", "min", "argmax", "argmin", "logsumexp", "reshape", "swapaxes")
_VALUE_KEYWORDS = ("c", "alpha", "beta", "min", "max", "negative_slope", "weight", "bias", "key")  # not constants
_CONSTANTS: dict[str, Any] = {"inf": math.inf, "nan": math.nan, "pi": math.pi, **{name: name for name in ARRAY_TYPES}}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.MatMult: operator.matmul,
    ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow,
    ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor, ast.Invert: operator.invert,
    ast.LShift: operator.lshift, ast.RShift: operator.rshift, ast.USub: operator.neg, ast.UAdd: lambda value: value,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge,
}  # fmt: skip


class _Apply(NamedTuple):
    """Takes its arguments from the stack."""

    function: Callable[..., Any]
    count: int  # type: ignore[assignment]


class _Call(NamedTuple):
    """One of tilemm's functions. Its last arguments go by the names in `computed`."""

    name: str
    keywords: dict[str, Any]
    computed: list[str]
    count: int  # type: ignore[assignment]

    def run(self, call: Callable[..., Any], args: Sequence[Any]) -> Any:
        positional = self.count - len(self.computed)
        return call(
            self.name, *args[:positional], **self.keywords, **dict(zip(self.computed, args[positional:], strict=True))
        )


class _Constant(NamedTuple):
    value: Any


Step = _Apply | _Call | _Constant | str  # a str is a variable


class Expression:
    def __init__(self, text: str) -> None:
        self.text = " ".join(text.split())
        if len(text) > MAX_CHARACTERS:
            raise TraceError(f"The expression has {len(text)} characters, and the limit is {MAX_CHARACTERS}.")
        tree = _parse(self.text)
        self._steps = list(self._postfix(tree))
        self.names = list(dict.fromkeys(step for step in self._steps if isinstance(step, str)))
        self.functions = {step.name for step in self._steps if isinstance(step, _Call)}
        self.subscripted = {
            node.value.id
            for node in ast.walk(tree)
            if isinstance(node, ast.Subscript) and isinstance(node.value, ast.Name)
        }

    def function(self, arrays: Sequence[str], numbers: Mapping[str, float]) -> Callable[..., Any]:
        """A function of the arrays, in this order, for `fuse`."""

        def expression(*values: Any) -> Any:
            try:
                return self.evaluate({**numbers, **dict(zip(arrays, values, strict=True))}, _call_ours, values[0].scope)
            except Error:
                raise
            except (TypeError, ValueError, ArithmeticError, LookupError, AttributeError) as error:
                raise TraceError(f"The expression cannot be worked out: {error}.") from None

        parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in arrays]
        vars(expression)["__signature__"] = inspect.Signature(parameters)  # so that errors use these names
        return expression

    def evaluate(self, variables: Mapping[str, Any], call: Callable[..., Any], scope: Scope | None = None) -> Any:
        """`call(name, *args, **kwargs)` runs a function. With a scope, numbers become its nodes."""
        stack: list[Any] = []
        for step in self._steps:
            if isinstance(step, _Apply | _Call):
                args = stack[-step.count :]
                del stack[-step.count :]
                if scope:
                    operation = step.function if isinstance(step, _Apply) else None
                    _check_growth(operation, [scope.values.get(getattr(arg, "node", -1)) for arg in args])
                value = step.function(*args) if isinstance(step, _Apply) else step.run(call, args)
            else:
                value = variables[step] if isinstance(step, str) else step.value
            stack.append(scope.wrap(scope.literal(value)) if scope and type(value) in (int, float) else value)
        return stack[0]

    def _postfix(self, tree: ast.expr) -> Iterator[Step]:
        """With no recursion, since a long sum is a deep tree."""
        pending: list[Any] = [tree]
        while pending:
            node = pending.pop()
            if isinstance(node, ast.expr):
                step, args = self._step_of(node, node is tree)
                pending += [step, *reversed(args)]
            else:
                yield node

    def _step_of(self, node: ast.expr, is_whole: bool) -> tuple[Step, Sequence[ast.expr | Step]]:
        match node:
            case ast.Name(name) if name not in _CONSTANTS:
                return name, ()
            case (
                ast.Name()
                | ast.Constant(int() | float() | None)
                | ast.UnaryOp(ast.USub(), ast.Constant(int() | float()))
            ):
                return _Constant(self._constant(node)), ()
            case ast.BinOp(left, op, right):
                return _Apply(_OPERATORS[type(op)], 2), (left, right)
            case ast.Compare(left, [op], [right]) if type(op) in _OPERATORS:
                return _Apply(_OPERATORS[type(op)], 2), (left, right)
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return _Apply(_OPERATORS[type(op)], 1), (operand,)
            case ast.Attribute(value, "T" | "mT" | "shape" | "values" | "indices" as name):
                return _Apply(operator.attrgetter(name), 1), (value,)
            case ast.Subscript(value, subscript):
                return _Apply(operator.itemgetter(self._constant(subscript)), 1), (value,)
            case ast.Tuple([_, *_] as items) if is_whole:
                return _packing(items), items
            case ast.Call(called, [_, *_]) | ast.Call(ast.Attribute() as called):
                return self._call(node, called)
        raise self._refusal(node)

    def _call(self, node: ast.Call, called: ast.expr) -> tuple[Step, Sequence[ast.expr | Step]]:
        if any(keyword.arg is None for keyword in node.keywords):
            raise self._refusal(node)
        computed = {str(keyword.arg): keyword.value for keyword in node.keywords if keyword.arg in _VALUE_KEYWORDS}
        keywords = {str(k.arg): self._constant(k.value) for k in node.keywords if k.arg not in computed}
        match called:
            case ast.Name(name) | ast.Attribute(ast.Name("tm"), name) if node.args:
                if name not in FUNCTIONS:
                    raise TraceError(f"There is no function {name[:40]!r}. The functions are {', '.join(FUNCTIONS)}.")
                args = [*node.args, *computed.values()]
                return _Call(name, keywords, list(computed), len(args)), [
                    part for arg in args for part in _argument(arg)
                ]
            case ast.Attribute(value, name) if name in _METHODS and not computed:
                method = operator.methodcaller(name, *map(self._constant, node.args), **keywords)
                return _Apply(method, 1), (value,)
        raise self._refusal(called)

    def _constant(self, node: ast.expr | None) -> Any:
        """What a subscript or a keyword can be."""
        match node:
            case None:
                return None
            case ast.Constant(value) if not isinstance(value, bytes | complex):
                return value
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as value)):
                return -value
            case ast.Name(name) if name in _CONSTANTS:
                return _CONSTANTS[name]
            case ast.Tuple(items):
                return tuple(map(self._constant, items))
            case ast.Slice(start, stop, step):
                return slice(*map(self._constant, (start, stop, step)))
        raise self._refusal(node, "must be a constant here")

    def _refusal(self, node: ast.expr, fault: str = "is not plain maths") -> TraceError:
        part = ast.get_source_segment(self.text, node) or ""
        return TraceError(
            f"`{part[:60]}{'...' if len(part) > 60 else ''}` {fault}. An expression has names, numbers, operators, "
            "subscripts, .T and tilemm's functions, as in 'relu(a @ b.T + bias)'."
        )


def _packing(items: Sequence[ast.expr]) -> _Apply:
    return _Apply(lambda *values: values, len(items))


def _argument(node: ast.expr) -> Sequence[ast.expr | Step]:
    """Only a function takes a string or a list, since an operator could repeat one without end."""
    match node:
        case ast.Constant(str() as text):
            return [_Constant(text)]
        case ast.Tuple([_, *_] as items) | ast.List([_, *_] as items):
            return [*items, _packing(items)]
    return [node]


def _call_ours(name: str, *args: Any, **kwargs: Any) -> Any:
    return FUNCTIONS[name](*args, **kwargs)


def _parse(text: str) -> ast.expr:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text, mode="eval").body
    except (RecursionError, MemoryError):
        raise TraceError("The expression is nested too deeply. Write it more simply.") from None
    except (SyntaxError, ValueError) as error:
        place = f" at character {offset}" if (offset := getattr(error, "offset", None)) else ""
        raise TraceError(
            f"The expression cannot be read{place}: {getattr(error, 'msg', error)}. Write it as in 'relu(a @ b + c)'."
        ) from None


def _check_growth(function: object, numbers: Sequence[Any]) -> None:
    """Python's ints have no limit, and working out a huge one would take for ever."""
    whole = [number for number in numbers if isinstance(number, int)]
    grows = function in (operator.pow, operator.lshift) and len(whole) == 2 and whole[1] > _NUMBER_BITS
    if grows or any(number.bit_length() > _NUMBER_BITS for number in whole):
        raise TraceError(f"A whole number in the expression has over {_NUMBER_BITS} bits. Write it as a float.")
