"""Fourier transforms, and the windows that go with them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from tilemm.interop.aten.factories import default_float
from tilemm.interop.aten.table import Unsupported, entry
from tilemm.ir.dtypes import FLOAT64, DType
from tilemm.tracing import fourier, functions, joining, making, windows
from tilemm.tracing.functions import as_float


def _scaled(x: Any, count: Any, normalization: int) -> Any:
    """torch numbers them: not at all, by the root of the count, and by the count."""
    return x / count ** (normalization / 2) if normalization else x


@entry("_fft_c2c")
def transform(x: Any, dims: Sequence[Any], normalization: int, is_forward: bool) -> Any:
    return _scaled(fourier.transform(x, dims, not is_forward), math.prod(x.shape[d] for d in dims), normalization)


@entry("_fft_r2c")
def of_reals(x: Any, dims: Sequence[Any], normalization: int, one_sided: bool) -> Any:
    found = fourier.of_reals(x, dims) if one_sided else fourier.transform(x, dims)
    return _scaled(found, math.prod(x.shape[d] for d in dims), normalization)


@entry("_fft_c2r")
def to_reals(x: Any, dims: Sequence[Any], normalization: int, length: Any) -> Any:
    found = fourier.to_reals(x, dims, length)
    return _scaled(found, math.prod(found.shape[d] for d in dims), normalization)


@entry("stft.default")
def short_time_transform(
    x: Any,
    length: Any,
    hop: Any,
    window_length: Any,
    window: Any,
    is_normalized: bool,
    one_sided: bool | None,
    gives_complex: bool | None,
    aligns_to_window: bool | None,
) -> Any:
    if not (gives_complex or functions.is_complex(x)) or gives_complex is False or aligns_to_window:
        raise Unsupported("it needs return_complex=True, and no align_to_window")
    if window is None:
        window = making.full(x.scope, [length if window_length is None else window_length], 1, x.type_.real)
    margin = (length - window.shape[0]) // 2
    frames = windows.split(as_float(x), x.ndim - 1, windows.Sweep(length, length // 4 if hop is None else hop))
    frames = frames * joining.pad(window, [(margin, length - window.shape[0] - margin)])
    one_sided = not functions.is_complex(frames) if one_sided is None else one_sided
    return of_reals(frames, [-1], int(is_normalized), one_sided).mT


def _frequencies(one_sided: bool, scope: Any, length: Any, spacing: Any, *, dtype: DType | None) -> Any:
    return fourier.frequencies(scope, length, spacing, one_sided).converted(dtype or default_float(scope))


entry("fft_fftfreq", needs_scope=True)(partial(_frequencies, False))
entry("fft_rfftfreq", needs_scope=True)(partial(_frequencies, True))


def _window(weights: Sequence[Any], scope: Any, length: Any, is_periodic: bool = True, *given: Any, dtype: Any) -> Any:
    """A sum of cosines, with alternating signs. Hamming's can be given its weights."""
    dtype = dtype or default_float(scope)
    if length <= 1:
        return making.full(scope, [length], 1, dtype)
    angles = scope.positions(length).converted(FLOAT64) * (2 * math.pi / (length if is_periodic else length - 1))
    weights = (*given, *weights[len(given) :])
    terms = ((-1) ** n * weight * functions.cos(angles * n) for n, weight in enumerate(weights[1:], start=1))
    return sum(terms, weights[0]).converted(dtype)


for _name, _weights in {"hann": (0.5, 0.5), "hamming": (0.54, 0.46), "blackman": (0.42, 0.5, 0.08)}.items():
    entry(f"{_name}_window", needs_scope=True)(partial(_window, _weights))
