"""A problem that can be timed or explained, and its data."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilemm.api import Fused, fuse
from tilemm.backends.base import blank_view
from tilemm.expression import Expression
from tilemm.ir.dtypes import BFLOAT16, PRODUCT_TYPES, DType, Kind
from tilemm.ir.shapes import Shape
from tilemm.options import Config
from tilemm.plan.tensors import Layout
from tilemm.runtime.binding import Binder, Binding
from tilemm.testing import plain
from tilemm.testing.reference import Reference

VENDOR = None  # kernel 0
Entrant = Config | None  # one of our kernels, or the vendor's
INPUT_AXES = ("m", "n", "mn")


@dataclass(frozen=True)
class Function:
    """An expression of `a`, `b` and its inputs. An input is a number, or the axes of the result that it varies on."""

    text: str
    inputs: tuple[tuple[str, str | float], ...] = ()
    title: str = ""
    in_torch: Callable[..., Any] | None = None  # takes the torch module, and then the arrays

    @property
    def name(self) -> str:
        return self.title or self.expression.text

    @cached_property
    def expression(self) -> Expression:
        return Expression(self.text)

    @property
    def array_axes(self) -> dict[str, str]:
        """One entry for each row is a column, unless the expression makes it one itself."""
        return {
            name: "m1" if axes == "m" and name not in self.expression.subscripted else axes
            for name, axes in self.inputs
            if isinstance(axes, str)
        }

    @property
    def _numbers(self) -> dict[str, float]:
        return {name: value for name, value in self.inputs if not isinstance(value, str)}

    @cached_property
    def python(self) -> Callable[..., Any]:
        return self.expression.function(["a", "b", *self.array_axes], self._numbers)

    def in_numpy(self, *arrays: Any) -> Any:
        """On the arrays of testing/plain.py."""
        variables = self._numbers | dict(zip(["a", "b", *self.array_axes], arrays, strict=True))
        return self.expression.evaluate(variables, plain.call)


PLAIN = Function("a @ b", in_torch=lambda torch, a, b: a @ b)


@dataclass(frozen=True)
class Case:
    m: int
    n: int
    k: int
    dtype: DType = BFLOAT16
    layout: str = "NT"  # of A, B and perhaps the result: N is row-major and T column-major
    function: Function = PLAIN
    batch: int = 1
    batched_b: bool = True  # otherwise one B serves the whole batch
    precision: str = "ieee"
    kernels: tuple[Entrant, ...] = (Config(),)
    peers: tuple[str, ...] = ("eager torch",)  # beside the vendor's library

    @property
    def shape(self) -> str:
        sizes = f"{self.m}x{self.n}x{self.k}"
        return sizes if self.batch == 1 else f"{self.batch} of {sizes}{'' if self.batched_b else ', one B'}"

    @property
    def result_order(self) -> str:
        return self.layout[2:] or "N"

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def axes(self) -> list[str]:
        """A letter for each axis of A, B and the inputs."""
        lead = "b" if self.batch > 1 else ""
        return [f"{lead}mk", f"{lead}kn" if self.batched_b else "kn", *self.function.array_axes.values()]

    def fused(self, kernel: Config, device: str | None = None) -> Fused:
        return fuse(self.function.python, kernel=kernel, precision=self.precision, device=device)

    def reference(self, arrays: Sequence[NDArray[Any]]) -> Reference:
        return Reference(self.function.python, self.function.in_numpy, arrays, self.axes, self.precision)

    def binding(self) -> Binding:
        """For planning: it needs no data."""
        return Binder(self.function.python).bind(tuple(map(blank_view, self.layouts())), {}, None, None)

    def layouts(self) -> list[Layout]:
        """Of A, B and the inputs, which have the product's type."""
        sizes = {"b": self.batch, "m": self.m, "n": self.n, "k": self.k, "1": 1}
        return [
            ordered(tuple(sizes[axis] for axis in axes), self.dtype, self.layout[number])
            if number < 2
            else Layout.contiguous(tuple(sizes[axis] for axis in axes), PRODUCT_TYPES[self.dtype])
            for number, axes in enumerate(self.axes)
        ]

    def result_layout(self, shape: Shape, dtype: DType) -> Layout:
        return ordered(shape, dtype, self.result_order)

    def arrays(self, non_negative: bool = False) -> list[NDArray[Any]]:
        """B is scaled so that the product's values are as large as A's, unless it is too short a float for that."""
        scale = 1 / math.sqrt(self.k) if self.dtype.size > 1 else 1
        return [
            random_array(layout, scale if seed == 1 else 1, seed, non_negative)
            for seed, layout in enumerate(self.layouts())
        ]


def ordered(shape: Shape, dtype: DType, order: str) -> Layout:
    if order == "N" or len(shape) < 2:
        return Layout.contiguous(shape, dtype)
    *batch, column, row = Layout.contiguous((*shape[:-2], shape[-1], shape[-2]), dtype).strides
    return Layout(shape, (*batch, row, column), dtype)


def with_layout(memory: NDArray[Any], layout: Layout) -> NDArray[Any]:
    return np.ndarray(layout.shape, layout.dtype.numpy, memory.view(np.uint8).data, 0, layout.byte_strides)


@cache
def _pool(seed: int) -> NDArray[Any]:
    """Repeating a pool is far quicker than drawing every value. Its length is prime, so rows still differ."""
    return np.random.default_rng(seed).standard_normal(1_000_003)


def random_array(layout: Layout, scale: float, seed: int, non_negative: bool = False) -> NDArray[Any]:
    """Normal floats, or integers over their whole range."""
    dtype, size = layout.dtype, math.prod(layout.shape)
    pool = _pool(seed)[:size]
    if dtype.kind is Kind.FLOAT:
        values = ((np.abs(pool) if non_negative else pool) * scale).astype(dtype.numpy)
    else:
        limits = np.iinfo(dtype.numpy)
        lowest = 0 if non_negative else limits.min
        values = np.random.default_rng(seed).integers(lowest, limits.max, len(pool), dtype.numpy, endpoint=True)
    return with_layout(np.resize(values, size), layout)
