"""The table of pointwise operations. op.py says what an entry holds."""

from tilemm.ir.ops import activations, arithmetic, complexes, hashes, quantizing, transcendental
from tilemm.ir.ops.op import Op, Rule

OPS: dict[str, Op] = {
    op.name: op
    for module in (arithmetic, transcendental, activations, complexes, hashes, quantizing)
    for op in module.TABLE
}

__all__ = ["OPS", "Op", "Rule"]
