"""`tm.quantize` of a traced array: each element goes to its nearest code, under a scale that its block's range sets."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tilemm.errors import DTypeError, ShapeError
from tilemm.ir.builder import user_place
from tilemm.ir.codes import Integer, SmallFloat
from tilemm.ir.dtypes import FLOAT16, FLOAT32, DType
from tilemm.ir.formats import FORMATS, TENSOR, Block
from tilemm.ir.primitives import Broadcast, CustomGradient, Take
from tilemm.ir.primitives.quantized import WEIGHT_TYPES, Dequantize
from tilemm.ir.quantized import InParts
from tilemm.ir.values import array_argument
from tilemm.tracing import arranging, functions, joining

_LARGEST_FLOAT16 = 65504.0
_LIFT = 2.0**64  # which takes any scale to where its reciprocal is a normal number


def quantize(x: Any, format: str, block: Block, has_zeros: bool) -> Any:
    x = _checked(array_argument("quantize", x))
    code = FORMATS[format].code
    op = Dequantize(format, block, x.type_.name, has_zeros=has_zeros)
    op = replace(op, is_odd=code.per_byte == 2 and bool(x.shape[-1] % 2))
    # It is first rounded to its own type, so that a layer's result gives the same codes inside and outside.
    groups = _Groups(functions.detach(x).converted(x.type_).converted(FLOAT32), op)
    without_zeros = _signed if op.entry.has_signed_scales else _symmetric
    fit = _with_zeros if has_zeros else without_zeros
    parts, scaled = fit(groups, op, x.type_)
    parts["codes"] = groups.joined(code.packed(code.encoded(scaled)))
    whole = InParts(op, {name: parts[name] for name in op.part_types}, False).whole(x.type_, f"quantize({x.label})")
    refusal = (
        f"{user_place()}: {x.label} depends on an array that requires a gradient, but gradients do not pass through "
        "tm.quantize. Detach it first, or leave it unquantised."
    )
    return whole.sibling(CustomGradient(refusal), whole, x, name=whole.label)


def _checked(x: Any) -> Any:
    if x.type_ not in WEIGHT_TYPES:
        listed = ", ".join(dtype.name for dtype in WEIGHT_TYPES)
        raise DTypeError(f"{user_place()}: {x.label} is {x.type_}, which cannot be quantised. Convert it to {listed}.")
    if x.ndim < 2:
        raise ShapeError(
            f"{user_place()}: {x.label} is {x.sizes}, but tm.quantize takes matrices, of shape (..., N, K). "
            "Make a vector a row, with [None]."
        )
    return x


class _Groups:
    """An array as (..., N, groups, a group's columns), with zeros where the last group is not full."""

    def __init__(self, x: Any, op: Dequantize) -> None:
        self._op, self._rows, self._columns = op, x.shape[-2], x.shape[-1]
        self.values = _split(x, x.ndim - 1, op.block[1], op.entry.code.per_byte)

    def extreme(self, kind: str, x: Any, block: Block | None = None) -> Any:
        """Of each block. It must not matter that zeros are added."""
        height, width = block or self._op.block
        found = x.reduced(kind, (x.ndim - 1,))[..., 0]
        if width is None and self._op.block[1] is not None:
            found = _split(found, found.ndim - 1, None).reduced(kind, (found.ndim,))[..., 0]
        if height != 1:
            found = _split(found, found.ndim - 2, height).reduced(kind, (found.ndim - 1,))[..., 0, :]
        return found

    def ends(self) -> tuple[Any, Any]:
        """Of each block's range, which is widened to hold 0."""
        f = self.values.ops
        return f.minimum(self.extreme("min", self.values), 0), f.maximum(self.extreme("max", self.values), 0)

    def of_each_group(self, of_each_block: Any) -> Any:
        if (height := self._op.block[0]) not in (1, None):
            rows = of_each_block.ndim - 2
            blocks = of_each_block.scope.positions(self._rows, rows, of_each_block.ndim) // height
            of_each_block = of_each_block.sibling(Take(rows), of_each_block, blocks)
        return of_each_block[..., None]

    def joined(self, packed: Any) -> Any:
        """Codes in groups, as rows with no more bytes than they need."""
        per_byte = self._op.entry.code.per_byte
        held, needed = packed.shape[-2] * packed.shape[-1], (self._columns + (per_byte - 1)) // per_byte
        rows = packed.reshaped((*packed.shape[:-2], held))
        return rows if held == needed else rows[..., :needed]


def _split(x: Any, axis: int, size: Any, multiple: int = 1) -> Any:
    """One axis as two, of which the second has this size. With None, it has all the elements, and one at least."""
    length = x.shape[axis]
    if size is None or 0 < length < size:  # a block that is larger than the axis needs no padding
        count, size = 1, (length + (multiple - 1)) // multiple * multiple if length else multiple
    else:
        count = (length + (size - 1)) // size
    padded = joining.pad(x, [*[(0, 0)] * axis, (0, count * size - length)])
    return arranging.unflatten(padded, axis, (count, size))


def _symmetric(groups: _Groups, op: Dequantize, dtype: DType) -> tuple[dict[str, Any], Any]:
    """The parts but for the codes, and the values that those are to be nearest to."""
    entry, parts = op.entry, {}
    wanted, row_scale = groups.extreme("max", abs(groups.values)) / entry.span, 1
    if entry.has_row_scales:  # one for the whole matrix, which takes the largest scale to the end of its code's range
        assert isinstance(entry.scale_code, SmallFloat)
        row_scale = groups.extreme("max", abs(groups.values), TENSOR) / (entry.span * entry.scale_code.largest)
        rows = wanted.scope.zeros((*wanted.shape[:-1], 1), FLOAT32)
        parts["row_scales"], wanted = rows.sibling(Broadcast(), row_scale, rows), _over(wanted, row_scale)
    if entry.scale_code:
        parts["scales"] = entry.scale_code.encoded(wanted)
        scales = entry.scale_code.decoded(parts["scales"]) * row_scale
    else:
        scales = parts["scales"] = _held_scales(wanted, op, dtype)
    return parts, _steps(groups, scales, op, dtype)


def _signed(groups: _Groups, op: Dequantize, dtype: DType) -> tuple[dict[str, Any], Any]:
    """The scale grows only if the block's other end would be cut off by more than half a step."""
    f, span, (low, high) = groups.values.ops, op.entry.span, groups.ends()
    size = f.maximum(f.maximum(high, -low) / span, f.minimum(high, -low) / (span - 0.5))
    size = _held_scales(size, op, dtype)
    scales = f.where(high > -low, -size, size).converted(size.type_)
    return {"scales": scales}, _steps(groups, scales, op, dtype)


def _with_zeros(groups: _Groups, op: Dequantize, dtype: DType) -> tuple[dict[str, Any], Any]:
    """The codes span each block's range."""
    code, f = op.entry.code, groups.values.ops
    assert isinstance(code, Integer)
    low, high = groups.ends()
    scales = _held_scales((high / 2 - low / 2) / (code.largest + 0.5), op, dtype)  # halves, which cannot overflow
    zeros = code.encoded(_over(-low, scales.converted(FLOAT32)) - (code.largest + 1))
    shifted = f.round(_steps(groups, scales, op, dtype)) + groups.of_each_group(code.decoded(zeros))
    return {"scales": scales, "zeros": zeros}, shifted


def _held_scales(scales: Any, op: Dequantize, dtype: DType) -> Any:
    if not (op.entry.has_short_scales and dtype.is_short_float):
        return scales
    # Among float16's subnormals the nearest scale can be far too small, and would cut the block's range off.
    tiny = 2.0**-24  # the step between those, which end at 2^-14
    rounded_up = -scales.ops.floor(scales / -tiny) * tiny if dtype is FLOAT16 else scales
    return scales.ops.where(scales < 2.0**-14, rounded_up, scales).converted(dtype)


def _steps(groups: _Groups, scales: Any, op: Dequantize, dtype: DType) -> Any:
    """Each element over its scale."""
    f, scales = scales.ops, groups.of_each_group(scales.converted(FLOAT32))
    lift = f.where(abs(scales) < 1 / _LIFT, _LIFT, f.where(abs(scales) > _LIFT, 1 / _LIFT, 1.0))
    lifted = f.where(scales == 0, 1, scales * lift)  # a block of zeros has the scale 0
    steps = f.quotient(groups.values * lift, lifted, 1 / lifted)
    if dtype is FLOAT16 and op.entry.takes_zeros:  # the nearest integer could mean more than float16 holds
        most = f.floor(_LARGEST_FLOAT16 * (1 + 2.0**-13) / abs(scales))
        return f.clamp(steps, -most, most)
    return steps


def _over(x: Any, scales: Any) -> Any:
    """A block of zeros has the scale 0."""
    return x / x.ops.where(scales == 0, 1, scales)
