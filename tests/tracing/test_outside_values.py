"""What a function reads from outside itself is read at each call, or refused."""

import functools
import itertools
import math
import random
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from differential import compiled
from harness import blank, plan_of

import tilemm as tm

SCALE = 1.0
SETTINGS = SimpleNamespace(scale=1.0, table={"scale": [1.0]})
GENERATOR = np.random.default_rng(0)


def scaled(x, unused=None):
    return x * SCALE


def passing_on(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)

    return wrapper


class Layer:
    def __call__(self, x):
        return x * self.scale

    @property
    def scale(self):
        return SCALE


inner = tm.fuse(scaled)
READERS = {
    "a decorator": passing_on(scaled),
    "torch's decorator": torch.no_grad()(scaled),
    "partial": functools.partial(scaled, unused=0),
    "a helper": lambda x: scaled(x) + 0,
    "a fused helper": lambda x: inner(x) + 0,
    "an attribute": lambda x: x * SETTINGS.scale,
    "an item": lambda x: x * SETTINGS.table["scale"][0],
    "an object": Layer(),
    "a root": lambda x: x * math.sqrt(SCALE**2),
}


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize("wrap", [lambda fused: fused, compiled], ids=["eager", "compiled"])
def test_a_number_is_read_at_each_call(name, wrap, monkeypatch):
    fused = wrap(tm.fuse(READERS[name]))
    for value in (2.0, 3.0, 2.0, 5):
        monkeypatch.setitem(globals(), "SCALE", value)
        SETTINGS.scale = SETTINGS.table["scale"][0] = value
        assert fused(torch.ones(1)).item() == value


def test_a_helper_or_a_flag_that_is_replaced(monkeypatch):
    settings = SimpleNamespace(activation=tm.relu, training=True)
    fused = tm.fuse(lambda x: settings.activation(x) + (1 if settings.training else 0))
    x = np.full(1, -3.0)
    assert fused(x) == 1
    settings.activation, settings.training = tm.abs, False
    assert fused(x) == 3


@pytest.mark.parametrize(
    "draw",
    [
        lambda: random.random(),
        lambda: np.random.normal(),
        lambda: GENERATOR.integers(2),
        lambda: np.random.default_rng().random(),
        lambda: torch.rand(()).item(),
        lambda: random.random() < 2,
        lambda: time.perf_counter(),
        lambda counter=itertools.count(): next(counter),  # noqa: B008
    ],
)
def test_chance_is_refused(draw):
    with pytest.raises(tm.TraceError, match="Pass it as an argument"):
        tm.fuse(lambda x: x * draw())(np.ones(1))


def test_a_generator_that_is_seeded_inside_is_no_chance():
    assert tm.fuse(lambda x: x * random.Random(1).random())(np.ones(1)) == random.Random(1).random()


@pytest.mark.parametrize(
    "function",
    [
        lambda a: a @ a.T / math.sqrt(a.shape[0]),
        lambda a: a @ a.T * float(a.shape[0]) ** -0.5,
        lambda a: a @ a.T + len(a),
        lambda a: scaled(a @ a.T),
    ],
)
def test_a_new_number_never_compiles_again(function, monkeypatch):
    sources = set()
    for rows in (250, 251, 254):
        monkeypatch.setitem(globals(), "SCALE", rows / 7)
        sources.add(plan_of(function, (blank(rows, 64),), kernel="shared").source())
    assert len(sources) == 1
