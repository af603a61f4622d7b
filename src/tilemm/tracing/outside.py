"""The numbers that a fused function names in its globals and closure. Each call supplies them, as it does arguments."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import CellType, FunctionType, MethodType
from typing import Any

from tilemm.errors import TraceError
from tilemm.ir.values import as_number
from tilemm.tracing.bytecode import all_instructions


@dataclass(frozen=True)
class Variable:
    """A global or closure variable."""

    name: str
    home: dict[str, Any] | CellType

    @property
    def identity(self) -> tuple[int, str]:
        return id(self.home), self.name

    def read(self) -> Any:
        return self.home.get(self.name) if isinstance(self.home, dict) else self.home.cell_contents


def selects_trace(value: object) -> bool:
    return value is None or isinstance(value, str) or isinstance(as_number(value), bool)


def named_variables(function: Callable[..., Any]) -> list[Variable]:
    """Those that hold numbers. Any that the function assigns to are its own state, and are left out."""
    named = names_in(function, assigned_too=False)
    return [v for v in named if not selects_trace(value := v.read()) and as_number(value) is not None]


def names_in(function: Callable[..., Any], assigned_too: bool = True) -> list[Variable]:
    """Whatever they hold."""
    plain = _plain_function(function)
    if plain is None:
        return []
    loaded: dict[str, None] = {}
    assigned = set()
    for instruction in all_instructions(plain.__code__):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            loaded[instruction.argval] = None
        elif instruction.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            assigned.add(instruction.argval)
    found = [Variable(name, plain.__globals__) for name in loaded if name in plain.__globals__]
    cells = zip(plain.__code__.co_freevars, plain.__closure__ or (), strict=True)
    found += [Variable(name, cell) for name, cell in cells if _is_filled(cell)]
    return [variable for variable in found if assigned_too or variable.name not in assigned]


def call_with(
    function: Callable[..., Any], stand_ins: list[tuple[Variable, Any]], args: Any, kwargs: dict[str, Any]
) -> Any:
    """Calls a copy of the function that sees the stand-ins. Other threads still see the real values."""
    plain = _plain_function(function)
    if plain is None or not stand_ins:
        return function(*args, **kwargs)
    before = plain.__globals__ | {v.name: value for v, value in stand_ins if isinstance(v.home, dict)}
    cells = {id(v.home): CellType(value) for v, value in stand_ins}
    closure = tuple(cells.get(id(cell), cell) for cell in plain.__closure__ or ())
    copy = FunctionType(plain.__code__, dict(before), plain.__name__, plain.__defaults__, closure)
    copy.__kwdefaults__ = plain.__kwdefaults__
    try:
        return (MethodType(copy, function.__self__) if isinstance(function, MethodType) else copy)(*args, **kwargs)
    finally:
        missing = object()
        plain.__globals__.update({k: v for k, v in copy.__globals__.items() if before.get(k, missing) is not v})


def _plain_function(function: Any) -> FunctionType | None:
    function = function.__func__ if isinstance(function, MethodType) else function
    return function if isinstance(function, FunctionType) else None


def _is_filled(cell: CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True


def changed_while_traced() -> TraceError:
    return TraceError(
        "A global or closure variable of this function changed while it was traced. Pass it as an argument."
    )
