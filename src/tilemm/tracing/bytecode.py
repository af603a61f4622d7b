"""Reads a function's instructions, for what running it on stand-ins cannot show."""

from __future__ import annotations

import dis
import itertools
from functools import lru_cache
from types import CodeType, FrameType


@lru_cache(maxsize=256)
def all_instructions(code: CodeType) -> tuple[dis.Instruction, ...]:
    """With those of the functions and comprehensions inside it."""
    inner = (all_instructions(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return tuple(itertools.chain(dis.get_instructions(code), *inner))


def current_line(frame: FrameType) -> list[dis.Instruction]:
    """The instructions on the lines of the expression that the frame is working out."""
    return _line_at(frame.f_code, frame.f_lasti)


def name_being_called(frame: FrameType) -> str | None:
    """The `ones` of `torch.ones(n, n)`, while the frame is in that call."""
    return _callee_at(frame.f_code, frame.f_lasti)


@lru_cache(maxsize=4096)
def _callee_at(code: CodeType, offset: int) -> str | None:
    line, _, column, _ = _positions(code)[offset // 2]
    names = [
        instruction.argval
        for instruction in _line_at(code, offset)
        if instruction.offset < offset and instruction.opname.startswith("LOAD_") and instruction.positions
        if (instruction.positions.lineno, instruction.positions.col_offset) == (line, column)
    ]
    return str(names[-1]) if names else None


@lru_cache(maxsize=4096)
def _line_at(code: CodeType, offset: int) -> list[dis.Instruction]:
    first, last, _, _ = _positions(code)[offset // 2]
    lines = _by_line(code)
    return [instruction for line in range(first or 0, (last or 0) + 1) for instruction in lines.get(line, ())]


@lru_cache(maxsize=256)
def _positions(code: CodeType) -> list[tuple[int | None, ...]]:
    return list(code.co_positions())


@lru_cache(maxsize=256)
def _by_line(code: CodeType) -> dict[int | None, list[dis.Instruction]]:
    lines: dict[int | None, list[dis.Instruction]] = {}
    for instruction in dis.get_instructions(code):
        lines.setdefault(instruction.positions and instruction.positions.lineno, []).append(instruction)
    return lines
