"""Rows on their way to or from experts are gathers. A grouped product's loader gathers its own, with no copy."""

from __future__ import annotations

import operator
from functools import reduce
from typing import Any

from tilemm.fusion.rewrites.sized import Uses, args_of, node_of
from tilemm.ir.dtypes import UINT32, Kind
from tilemm.ir.primitives import Assemble, Broadcast, Combine, Convert, Dispatch, Gathering, Grouped, Take
from tilemm.ir.subscripts import WHOLE

_MOST_TERMS = 16  # that one thread adds. More are a reduction, whose partials go through memory.


def gather_in_loaders(value: Any, uses: Uses) -> Any:
    op, args = node_of(value).op, args_of(value)
    if not isinstance(op, Grouped) or isinstance(op, Gathering):
        return None
    for side, operand in enumerate(args[:2]):
        beneath = args_of(operand)[0] if isinstance(node_of(operand).op, Convert) else operand
        if isinstance(node_of(beneath).op, Dispatch) and beneath.type_ is operand.type_:
            rows, sources, _ = args_of(beneath)
            if min(*rows.sizes, *beneath.sizes) > 1:  # an axis of size 1 has no stride in a plan
                args[side] = rows
                return value.sibling(Gathering(op.precision, op.recomputed, op, side), *args, sources, name=value.label)
    return None


def expand_routes(value: Any, uses: Uses) -> Any:
    if not isinstance(node_of(value).op, Dispatch | Combine):
        return None
    rows, sources, _ = args_of(value)

    def taken(table: Any, indices: Any) -> Any:
        exists = indices.converted(UINT32) < rows.sizes[0]
        return table.ops.where(exists, table.sibling(Take(0), table, indices), False)

    if 0 < sources.sizes[1] <= _MOST_TERMS:
        total = reduce(operator.add, (taken(rows, sources[:, j : j + 1]) for j in range(sources.sizes[1])))
    else:
        total = taken(rows[:, None], sources[..., None]).reduced("sum", (1,))[:, 0]
    total = total if value.type_.kind is Kind.FLOAT else total.converted(value.type_)
    total = value.sibling(Broadcast(), total, total, name=value.label)
    # One value a row is stored. An epilogue then loads it ahead of its main loop, which it cannot do with a gather.
    return total.sibling(Assemble(((WHOLE, WHOLE),)), total, total) if value.sizes[1] == 1 else total
