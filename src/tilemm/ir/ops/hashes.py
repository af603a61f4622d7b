"""The hashes from which dropout gets its random bits."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilemm.ir.ops.op import Op, Rule

_MIXERS = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_DRAW_MIXERS = 0x21F0AAAD, 0x735A2D97  # of Wellons' hash prospector
RANDOM_BITS = 24  # which float32 holds exactly


def _mix(x: Any) -> Any:
    bits = x.astype(np.uint64)
    for shift, factor in zip((30, 27), _MIXERS, strict=True):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return (bits ^ bits >> np.uint64(31)).astype(x.dtype)


def _draw(counter: Any, key: Any) -> Any:
    bits = counter.astype(np.uint32)
    bits = (bits ^ bits >> np.uint32(16)) * np.uint32(_DRAW_MIXERS[0])
    bits = (bits ^ bits >> np.uint32(15) ^ key.astype(np.uint32)) * np.uint32(_DRAW_MIXERS[1])
    return (bits >> np.uint32(32 - RANDOM_BITS)).astype(counter.dtype)


TABLE = (
    # SplitMix64's finaliser, for int64: each bit of the result depends on every bit of x.
    Op(
        "mix",
        rule=Rule.SHIFT,
        numpy=_mix,
        cuda=f"""u64 bits = u64(x);
  bits = (bits ^ bits >> 30) * {_MIXERS[0]:#x}ull;
  bits = (bits ^ bits >> 27) * {_MIXERS[1]:#x}ull;
  return T(bits ^ bits >> 31);""",
        cost=6,
    ),
    # Random bits from a counter and a key, of int32. It runs for every element, and `mix` is four times the work.
    Op(
        "draw",
        arity=2,
        rule=Rule.SHIFT,
        numpy=_draw,
        cuda=f"""u32 bits = u32(x);
  bits = (bits ^ bits >> 16) * {_DRAW_MIXERS[0]:#x}u;
  bits = (bits ^ bits >> 15 ^ u32(y)) * {_DRAW_MIXERS[1]:#x}u;
  return T(bits >> {32 - RANDOM_BITS});""",
        cost=7,
    ),
)
