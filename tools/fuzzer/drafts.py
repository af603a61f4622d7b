"""A random function while it is written. Each line is run at once, in float64 or exact integers, and kept if it can be.

Floats are small whole numbers and halves. So every order of summing gives the same bits, and the right ones are known.
"""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

import numpy as np

from fuzzer.aims import Aim
from fuzzer.libraries import Argument, NumPy

_LARGEST = 2**13  # so that float16 holds it, and float32 holds sums of such
_FINEST = 2**-3


class Rejected(Exception):
    """This line does not suit these values."""


class Draft:
    def __init__(self, rng: random.Random, library: NumPy, aim: Aim) -> None:
        self.rng, self.library, self.aim = rng, library, aim
        self._generator = np.random.default_rng(rng.getrandbits(64))
        self.has_gradients = library.has_gradients and aim.types.product == aim.types.a and not aim.types.is_integer
        self.has_gradients &= rng.random() < 0.5
        self.arguments: dict[str, Argument] = {}
        self.numbers: dict[str, float] = {}
        self.lines: list[str] = []
        self.live: list[str] = []  # the exact values that later lines can use
        self.results: list[str] = []
        self.rounded: dict[str, float] = {}  # values that are not exact, with the size of what they came from
        self.keeps_types = aim.types.product == aim.types.a  # by the library's rules and by tilemm's alike
        self.values: dict[str, Any] = library.names | {"product_in_int64": lambda a, b: a @ b}

    @property
    def text(self) -> str:
        head = f"def function({', '.join([*self.arguments, *self.numbers])}):"
        return "\n    ".join([head, *self.lines, f"return ({', '.join(self.results)},)"])

    def function(self, **names: Any) -> Callable[..., Any]:
        exec(
            self.text,
            names := {"__name__": "fuzzed", "product_in_int64": lambda a, b: a @ b} | self.library.names | names,
        )
        return names["function"]

    def wide_type(self, dtype: str) -> str:
        """In which the library computes what tilemm promises."""
        return "float64" if "float" in dtype else self.aim.types.product

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.values[name].shape)

    def array(self, *shape: int, dtype: str | None = None, column_major: bool | None = None, depth: int = 0) -> str:
        """A new argument. An operand has its product's `depth`."""
        rng, dtype = self.rng, dtype or self.aim.types.product
        if "float" in dtype:
            values = self._generator.integers(*((-1, 2) if depth else (-3, 4)), shape).astype(np.float64)
            values *= self._generator.random(shape) < (12 / depth**0.5 if depth else 1)
        else:
            values = self._generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
        column_major = len(shape) > 1 and (rng.random() < 0.25 if column_major is None else column_major)
        margins = rng.choice([(0, 0)] * 5 + [(16, 16), (1, 0), (0, 3)])
        name, wanted = f"x{len(self.arguments)}", self.has_gradients and rng.random() < 0.7
        self.arguments[name] = Argument(np.asarray(values), dtype, column_major, margins, wanted)
        self.values[name] = self.library.array(self.arguments[name], self.wide_type(dtype))
        return name

    def number(self) -> str:
        value = self.rng.choice((2, -1, 3) if self.aim.types.is_integer else (2, -1, 3, 0.5, -2.0))
        if self.rng.random() < 0.5:
            return f"({value})"
        self.numbers[name := f"s{len(self.numbers)}"] = self.values[name] = value
        return name

    def spell(self, what: str, *args: Any) -> str:
        if what not in self.library.spellings:
            raise Rejected
        return self.library.spellings[what].format(*args)

    def evaluate(self, expression: str, exact: bool = True) -> Any:
        try:
            value = eval(expression, self.values)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise Rejected from error
        found = self.library.to_numpy(value)
        if found.dtype.kind == "f" and not (abs(found) <= _LARGEST).all():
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

    def let_rounded(self, expression: str, source: str) -> str:
        """A value that nothing more can be computed from, since its last bits are not known."""
        value, name = self.evaluate(expression, exact=False), f"v{len(self.lines)}"
        self._add(f"{name} = {expression}")
        self.values[name] = value
        self.rounded[name] = 1 + float(abs(self.library.to_numpy(self.values[source])).max(initial=0))
        return name

    def do(self, statement: str, within: str = "") -> None:
        try:
            exec(statement, self.values)
        except (RuntimeError, TypeError, ValueError) as error:
            raise Rejected from error
        self._add(statement, within)

    def _add(self, line: str, within: str = "") -> None:
        self.lines += [f"{within}:", f"    {line}"] if within else [line]
