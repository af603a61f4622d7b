"""The table of pointwise operations. op.py says what an entry holds."""

from tilemm.ir.ops import activations, arithmetic, complexes, transcendental
from tilemm.ir.ops.op import Op, Rule

OPS = {op.name: op for op in (*arithmetic.TABLE, *transcendental.TABLE, *activations.TABLE, *complexes.TABLE)}

__all__ = ["OPS", "Op", "Rule"]
