"""The sum of `(x - mean x)^2` is one reduction of x, which does not wait for the mean.

So both of a layer norm's statistics come from the product before it. The mean must be x's own, over the same axes,
and nothing may be rounded on the way.
"""

from __future__ import annotations

import math
from typing import Any

from tilemm.fusion.rewrites.norms import squared
from tilemm.fusion.rewrites.sized import Uses, args_of, bare, node_of
from tilemm.ir.dtypes import Kind
from tilemm.ir.primitives import Pointwise, Reduce


def spread_in_one_pass(value: Any, uses: Uses) -> Any:
    op = node_of(value).op
    if not isinstance(op, Reduce) or op.kind != "sum" or (distance := squared(bare(args_of(value)[0]))) is None:
        return None
    if node_of(distance).op != Pointwise("subtract") or any(arg.type_.is_number for arg in args_of(distance)):
        return None
    x, mean = map(bare, args_of(distance))
    if x.type_.kind is not Kind.FLOAT or x.type_.compute is not value.type_ or x.sizes != distance.sizes:
        return None
    count = math.prod(x.sizes[axis] for axis in op.axes)
    return x.reduced("spread", op.axes) if count > 1 and _is_mean(mean, x, op, count) else None


def _is_mean(value: Any, x: Any, summing: Reduce, count: int) -> bool:
    if node_of(value).op != Pointwise("divide"):
        return False
    total, divisor = args_of(value)
    is_count = divisor.type_.is_number and value.scope.values.get(divisor.node) == count
    return is_count and node_of(total).op == summing and bare(args_of(total)[0]).node == x.node
