"""numpy.fft."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from tilemm.errors import DTypeError, ShapeError
from tilemm.ir.builder import user_place
from tilemm.tracing import arranging, fourier, functions, joining
from tilemm.tracing.numpy.table import NAMES, Array, Scope, as_inexact, as_tuple, check_choice


def _transform(kind: str, a: Array, s: Any = None, axes: Any = None, norm: str | None = None) -> Any:
    check_choice("norm", norm, [None, "backward", "ortho", "forward"])
    x, axes = as_inexact(a), [*(range(-len(s or a.shape), 0) if axes is None else axes)]
    if kind == "rfft" and functions.is_complex(x):
        raise DTypeError(f"{user_place()}: rfft needs real values, and {x.label} is complex. Use fft.")
    if s is not None and len(s) != len(axes):
        raise ShapeError(
            f"{user_place()}: this transform has {len(axes)} axes and {len(s)} lengths. Give one for each."
        )
    if not axes:
        return x
    lengths = [x.shape[arranging.axis_of(x, axis)] for axis in axes]
    if kind == "irfft":
        lengths[-1] = 2 * (lengths[-1] - 1)
    lengths = [own if given is None or given == -1 else given for own, given in zip(lengths, s or lengths, strict=True)]
    if any(length < 1 for length in lengths):
        raise ShapeError(f"{user_place()}: a Fourier transform needs at least one element along each of its axes.")
    for axis, length in zip(axes[:-1] if kind == "irfft" else axes, lengths, strict=False):
        x = fourier.resized(x, axis, length)
    if kind == "irfft":
        x = fourier.to_reals(x, axes, lengths[-1])
    else:
        x = fourier.of_reals(x, axes) if kind == "rfft" else fourier.transform(x, axes, inverse=kind == "ifft")
    if norm == "ortho":
        return x / math.prod(lengths) ** 0.5
    return x / math.prod(lengths) if kind.startswith("i") != (norm == "forward") else x


def _along_one_axis(kind: str, a: Array, n: Any = None, axis: Any = -1, norm: str | None = None) -> Any:
    return _transform(kind, a, [n], [axis], norm)


def _along_two_axes(kind: str, a: Array, s: Any = None, axes: Any = (-2, -1), norm: str | None = None) -> Any:
    return _transform(kind, a, s, axes, norm)


for _kind in ("fft", "ifft", "rfft", "irfft"):
    for _suffix, _function in {"": _along_one_axis, "2": _along_two_axes, "n": _transform}.items():
        NAMES[f"fft.{_kind}{_suffix}"] = partial(_function, _kind)


def _shifted(sign: int, x: Array, axes: Any = None) -> Any:
    for axis in range(x.ndim) if axes is None else as_tuple(axes):
        x = joining.roll(x, sign * (x.shape[arranging.axis_of(x, axis)] // 2), axis)
    return x


def _frequencies(one_sided: bool, scope: Scope, n: Any, d: Any = 1.0, device: Any = None) -> Any:
    return scope.made.marked(fourier.frequencies(scope, n, d, one_sided))


NAMES.update({"fft.fftshift": partial(_shifted, 1), "fft.ifftshift": partial(_shifted, -1)})
NAMES.update({"fft.fftfreq": partial(_frequencies, False), "fft.rfftfreq": partial(_frequencies, True)})
