"""A random function while it is written. Each line is run at once, in float64 or exact integers, and kept if it can be.

Floats are small whole numbers and halves. So every order of summing gives the same bits, and the right ones are known.
"""

from __future__ import annotations

import math
import operator
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fuzzer.aims import Aim
from fuzzer.libraries import Argument, NumPy
from tilemm.ir.graph import MAX_ARRAYS

_LARGEST = 2**13  # so that float16 holds it, and float32 holds sums of such
_FINEST = 2**-3
_MOST_NUMBERS = 6  # jax.jit makes arrays of them
_MOST_ELEMENTS = 400_000  # of a value, unless the first product has more


class Rejected(Exception):
    """This line does not suit these values."""


class Rounding(NamedTuple):
    """What bounds the error of a value that is not exact."""

    size: float  # of what it came from, of which it may be off by a few ulps of the type that it is computed in
    carried: Any = 0.0  # through a product whose operand was rounded


class Draft:
    def __init__(self, rng: random.Random, library: NumPy, aim: Aim, share_with_gradients: float) -> None:
        self.rng, self.library, self.aim = rng, library, aim
        self._generator = np.random.default_rng(rng.getrandbits(64))
        self.has_gradients = library.has_gradients and aim.types.product == aim.types.a and not aim.types.is_integer
        self.has_gradients &= rng.random() < share_with_gradients
        self.arguments: dict[str, Argument] = {}
        self.numbers: dict[str, float] = {}
        self.lines: list[str] = []
        self.live: list[str] = []  # the exact values that later lines can use
        self.results: list[str] = []
        self.rounded: dict[str, Rounding] = {}
        self.keeps_types = aim.types.product == aim.types.a  # by the library's rules and by tilemm's alike
        self._names = library.names | {"product_in_int64": operator.matmul, "dropout": library.dropout}
        self._names["quantize"] = lambda x, **options: x
        self.values: dict[str, Any] = dict(self._names)

    @property
    def text(self) -> str:
        head = f"def function({', '.join([*self.arguments, *self.numbers])}):"
        return "\n    ".join([head, *self.lines, f"return ({', '.join(self.results)},)"])

    def function(self, **names: Any) -> Callable[..., Any]:
        exec(self.text, names := {"__name__": "fuzzed"} | self._names | names)
        return names["function"]

    def know(self, **functions: Callable[..., Any]) -> None:
        """Lets later lines call these."""
        self._names |= functions
        self.values |= functions

    def wide_type(self, dtype: str) -> str:
        """In which the library computes what tilemm promises."""
        return "complex128" if "complex" in dtype else "float64" if "float" in dtype else self.aim.types.product

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.values[name].shape)

    def numpy(self, name: str) -> np.ndarray:
        return self.library.to_numpy(self.values[name])

    def largest(self, name: str) -> float:
        return float(abs(self.numpy(name)).max(initial=0))

    @property
    def most_elements(self) -> int:
        return max(math.prod(self.shape(name)) for name in self.live)

    @property
    def has_one_type(self) -> bool:
        types = {argument.dtype for argument in self.arguments.values() if not argument.holds_indices}
        return self.keeps_types and len(types) == 1

    def array(self, *shape: int, dtype: str | None = None, column_major: bool | None = None, depth: int = 0) -> str:
        """A new argument. An operand has its product's `depth`."""
        rng, dtype = self.rng, dtype or self.aim.types.product
        if "float" in dtype:
            values = self._generator.integers(*((-1, 2) if depth else (-3, 4)), shape).astype(np.float64)
            values *= self._generator.random(shape) < (12 / depth**0.5 if depth else 1)
        else:
            values = self._generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
        return self._argument(values, dtype, column_major, self.has_gradients and rng.random() < 0.7)

    def complex_array(self, *shape: int, depth: int = 0) -> str:
        """A new argument, with parts of the product's type."""
        real, imag = self._generator.integers(-1, 2, (2, *shape))
        values = (real + 1j * imag) * (self._generator.random(shape) < (8 / depth**0.5 if depth else 1))
        return self._argument(values, np.result_type(self.aim.types.a, np.complex64).name, None, False)

    def writable(self, *shape: int) -> str:
        """A new argument that lines can change in place."""
        self.live.append(name := self.array(*shape))
        self.arguments[name] = self.arguments[name]._replace(wants_gradient=False)
        return name

    def indices(self, below: int, *shape: int, negative: bool = True, distinct_along: int | None = None) -> str:
        """A new argument, with all its values in range."""
        if distinct_along is None:
            values = self._generator.integers(self.rng.choice((below, below, min(below, 2))), size=shape)
        else:
            sizes = [below if axis == distinct_along % len(shape) else size for axis, size in enumerate(shape)]
            orders = self._generator.random(sizes).argsort(distinct_along)
            values = orders.take(range(shape[distinct_along]), distinct_along)
        if negative and self.rng.random() < 0.4:
            values = values - below * self._generator.integers(2, size=shape)
        return self.given_indices(values, "int32" if negative and self.rng.random() < 0.3 else "int64")

    def given_indices(self, values: np.ndarray, dtype: str = "int64") -> str:
        return self._argument(values, dtype, None, False, holds_indices=True)

    def _argument(
        self, values: np.ndarray, dtype: str, column_major: bool | None, wanted: bool, holds_indices: bool = False
    ) -> str:
        if len(self.arguments) + _MOST_NUMBERS >= MAX_ARRAYS:
            raise Rejected
        rng, name = self.rng, f"x{len(self.arguments)}"
        column_major = np.ndim(values) > 1 and (rng.random() < 0.25 if column_major is None else column_major)
        margins = rng.choice([(0, 0)] * 5 + [(16, 16), (1, 0), (0, 3)])
        self.arguments[name] = Argument(np.asarray(values), dtype, column_major, margins, wanted, holds_indices)
        self.values[name] = self.library.array(self.arguments[name], self.wide_type(dtype))
        return name

    def number(self) -> str:
        value = self.rng.choice((2, -1, 3) if self.aim.types.is_integer else (2, -1, 3, 0.5, -2.0))
        if self.rng.random() < 0.5 or len(self.numbers) == _MOST_NUMBERS:
            return f"({value})"
        self.numbers[name := f"s{len(self.numbers)}"] = self.values[name] = value
        return name

    def spell(self, what: str, *args: Any) -> str:
        if what not in self.library.spellings:
            raise Rejected
        ways = self.library.spellings[what]
        return (ways if isinstance(ways, str) else self.rng.choice(ways)).format(*args)

    def evaluate(self, expression: str, exact: bool = True) -> Any:
        if self.library.rounds(expression, self.aim.types.product):
            raise Rejected
        try:
            value = eval(expression, self.values)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise Rejected from error
        if exact and isinstance(value, np.generic):  # unlike an array, it cannot be changed in place
            raise Rejected
        found = self.library.to_numpy(value)
        if not found.size or (self.live and found.size > max(_MOST_ELEMENTS, self.numpy(self.live[0]).size)):
            raise Rejected
        if found.dtype.kind in "fc" and not (abs(found) <= _LARGEST).all():
            raise Rejected
        if found.dtype.kind == "f" and exact and (found % _FINEST).any():
            raise Rejected
        return value

    def let(self, expression: str, within: str = "") -> str:
        """A new exact value. `within` opens a block around its line."""
        value, name = self.evaluate(expression), f"v{len(self.lines)}"
        self._add(f"{name} = {expression}", within)
        self.values[name] = value
        self.live.append(name)
        return name

    def let_rounded(self, expression: str, size: float, carried: Any = 0.0) -> str:
        """A value that no exact one can be computed from, since its last bits are not known."""
        value, name = self.evaluate(expression, exact=False), f"v{len(self.lines)}"
        self._add(f"{name} = {expression}")
        self.values[name] = value
        self.rounded[name] = Rounding(size, carried)
        return name

    def do(self, statement: str, within: str = "") -> None:
        try:
            exec(statement, self.values)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise Rejected from error
        self._add(statement, within)

    def _add(self, line: str, within: str = "") -> None:
        self.lines += [f"{within}:", f"    {line}"] if within else [line]
