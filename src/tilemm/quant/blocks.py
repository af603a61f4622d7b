"""Checks the options of `tm.quantize`."""

from __future__ import annotations

import operator
from typing import Any

from tilemm.errors import OptionError
from tilemm.ir.formats import FORMATS, ROW, TENSOR, Block
from tilemm.ir.subscripts import MAX_DIMENSION

_NAMED_GROUPS = {"row": ROW, "tensor": TENSOR}


def chosen_block(format: Any, group: Any, block: Any, zero_point: Any) -> Block:
    if not isinstance(format, str) or format not in FORMATS:
        raise OptionError(f"The format is {format!r}. Use one of {', '.join(FORMATS)}.")
    entry = FORMATS[format]
    if not isinstance(zero_point, bool) or (zero_point and not entry.takes_zeros):
        raise OptionError(
            f"zero_point is {zero_point!r} for {format}. It is True or False, and only integers have one."
        )
    if group is not None and block is not None:
        raise OptionError("Both group and block are given. Give one: group=n means block=(1, n).")
    chosen = entry.block
    if group is not None:
        chosen = _of_group(group)
    if block is not None:
        chosen = _of_block(block)
    if entry.scale_code and chosen != entry.block:
        raise OptionError(f"{format} always has groups of {entry.block[1]}. Omit group and block.")
    if (chosen[1] or 0) % entry.code.per_byte:
        raise OptionError(f"{format} holds two elements in a byte, so a group cannot have {chosen[1]}. Make it even.")
    return chosen


def _of_group(group: Any) -> Block:
    if isinstance(group, str) and group in _NAMED_GROUPS:
        return _NAMED_GROUPS[group]
    if size := _size(group):
        return 1, size
    raise OptionError(f"group is {group!r}. Give the number of elements that share a scale, 'row' or 'tensor'.")


def _of_block(block: Any) -> Block:
    if isinstance(block, tuple | list) and len(block) == 2 and all(sizes := [_size(size) for size in block]):
        return sizes[0], sizes[1]
    raise OptionError(f"block is {block!r}. Give the rows and the columns that share a scale, such as (128, 128).")


def _size(value: Any) -> int | None:
    try:
        size = operator.index(value)
    except TypeError:
        return None
    return size if 0 < size <= MAX_DIMENSION and not isinstance(value, bool) else None
