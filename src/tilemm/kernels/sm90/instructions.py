"""Spells wgmma for ptx/ptx_hopper.cuh. The instruction must name each accumulator, so each N has its own text."""

from __future__ import annotations

from collections.abc import Sequence

from tilemm.ir.dtypes import Kind
from tilemm.kernels.common.methods import Method


def wgmma_macros(widths: Sequence[int], method: Method) -> str:
    each = " ".join(f"X({width}, __VA_ARGS__)" for width in widths)
    return "".join(_spelled(width, method) for width in widths) + f"#define TM_FOR_EACH_WGMMA_N(X, ...) {each}\n"


def _spelled(width: int, method: Method) -> str:
    count = width // 2
    a, b, accumulate, a_transposed, b_transposed = (f"%{count + i}" for i in range(5))
    # Floats have a sign for each operand, and those of 16 bits its layout too.
    flags = ", 1, 1" if method.a.kind is Kind.FLOAT else ""
    if method.decodes:
        a, b, accumulate, flags = registers(count, 4), f"%{count + 4}", f"%{count + 5}", f"{flags}, 0"
    elif method.size == 2:
        flags += f", {a_transposed}, {b_transposed}"
    return (
        f'#define TM_WGMMA_TEXT_{width}(types) "{{ .reg .pred p; setp.ne.u32 p, {accumulate}, 0; " \\\n'
        f'  "wgmma.mma_async.sync.aligned.m64n{width}" types " {registers(0, count)}, {a}, {b}, p{flags}; }}"\n'
        f"#define TM_WGMMA_ACCUMULATORS_{width}(kept, d) {accumulators('kept', count)}\n"
    )


def registers(first: int, count: int) -> str:
    return f"{{{', '.join(f'%{first + i}' for i in range(count))}}}"


def accumulators(constraint: str, count: int) -> str:
    return ", ".join(f"{constraint}(d[{i}])" for i in range(count))
