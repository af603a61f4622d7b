"""Under torch.compile, a function and a mixture's expert still follow what they read from outside."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import torch
from differential import compiled

import tilemm as tm

SETTINGS = {}
X, ROUTED = torch.ones(1, 1), (torch.zeros(1, 1, dtype=torch.int64), torch.ones(1, 1), torch.ones(1, 1, 1))


class Pair(NamedTuple):
    first: int
    second: int


# How a number is kept, and how it is read.
KINDS = {
    "a tuple": (lambda n: ((n, "a"), None), lambda kept: kept[0][0]),
    "a named tuple": (lambda n: Pair(n, 0), lambda kept: kept.first),
    "a slice": (slice, lambda kept: kept.stop),
    "a partial": (lambda n: partial(max, n, 0), lambda kept: kept()),
    "a closure": (lambda n: lambda: n, lambda kept: kept()),
    "a class": (lambda n: type("Settings", (), {"scale": n}), lambda kept: kept.scale),
    "a float": (float, lambda kept: kept),
    "NumPy's float": (np.float32, lambda kept: kept),
}


@pytest.mark.parametrize("kind", KINDS)
def test_an_item_and_a_cell_that_the_compiled_code_reads_too(kind):
    keep, read = KINDS[kind]
    cell = None
    fused = tm.fuse(lambda x: x * read(SETTINGS["scale"]) + read(cell))
    call = compiled(lambda x: x if cell is None else fused(x))
    SETTINGS["scale"], cell = keep(20), keep(2)
    assert call(X) == 22
    cell = keep(3)
    assert call(X) == 23
    SETTINGS["scale"] = keep(30)
    assert call(X) == 33


def test_nothing_is_compiled_again_while_the_settings_stay():
    settings = (lambda x: x + 1, (2, 3))
    call = compiled(tm.fuse(lambda x: settings[0](x) * settings[1][1]))
    assert call(X) == 6
    with torch.compiler.set_stance("fail_on_recompile"):
        assert call(X) == 6


def test_a_number_that_the_compiled_code_assigns_before_the_call():
    scale = 2.0
    fused = tm.fuse(lambda x: x * scale)

    @compiled
    def step(x):
        nonlocal scale
        scale += 1
        return fused(x)

    assert [step(X).item() for _ in range(3)] == [3, 4, 5]


class Layer(torch.nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def expert(self, x, w):
        return x @ w * self.scale

    def forward(self, x):
        return tm.mixture(lambda x, w: self.expert(x, w), x, *ROUTED)


@pytest.mark.parametrize(
    "make", [lambda n: Layer(n).expert, lambda n: lambda x, w: x @ w * n], ids=["method", "closure"]
)
def test_experts_of_one_code_are_told_apart(make):
    call = compiled(lambda x, expert: tm.mixture(expert, x, *ROUTED))
    assert [call(X, make(n)).item() for n in (2, 3)] == [2, 3]


def test_an_expert_that_the_compiled_code_makes_breaks_the_graph():
    with pytest.raises(RuntimeError, match="Use a method"):
        compiled(Layer(2))(X)
    assert torch.compile(Layer(2), backend="aot_eager")(X) == 2
