"""Reshapes, joins and gathers among other views, products and reductions: their values, and what they cost."""

import math
import random

import numpy as np
import pytest
import torch
from differential import assert_as_plain
from harness import assert_exact, blank, families, integers, wide

from tilemm.tracing import gathering, joining


def reshape(x, *sizes):
    return x.reshaped(sizes) if hasattr(x, "scope") else x.reshape(sizes)


def concatenate(parts, axis):
    return (joining.concatenate if hasattr(parts[0], "scope") else torch.cat)(parts, axis)


def factors(rng, count):
    sizes = []
    while count > 1 and len(sizes) < 3:
        sizes.append(rng.choice([size for size in range(1, count + 1) if count % size == 0]))
        count //= sizes[-1]
    return (*sizes, count)


def random_step(rng, shape):
    """A function of the value so far and a supply of arrays, and the shapes of those that it takes."""
    axis, kind = rng.randrange(len(shape)), rng.choice("rrrrttsabppmcgf")
    before = (slice(None),) * axis
    if kind == "r":
        sizes = factors(rng, math.prod(shape))
        return lambda z: reshape(z, *sizes), []
    if kind == "t":
        order = rng.sample(range(len(shape)), len(shape))
        return lambda z: z.permute(order), []
    if kind == "s":
        cut = slice(rng.randrange(shape[axis]) // 2, None, rng.choice((1, 2)))
        return lambda z: z[(*before, cut)], []
    if kind in "ab":
        return lambda z, y: z + y, [tuple(rng.choice((1, size)) for size in shape)]
    if kind == "p":
        return lambda z, w: z @ w, [(shape[-1], rng.choice((2, 6, 8)))]
    if kind == "m":
        return lambda z: z - z.sum(axis, keepdim=True), []
    if kind == "c":
        return lambda z: concatenate([-z, z * 2], axis), []
    if kind == "g":
        chosen = [rng.randrange(-shape[axis], shape[axis]) for _ in range(rng.choice((1, 4)))]
        return lambda z: z[(*before, chosen)], []
    return lambda z: z + z.argmax(axis, keepdim=True), []


@pytest.mark.parametrize("seed", range(120))
def test_random_chains(seed):
    rng, steps = random.Random(seed), []

    def array(shape):
        values = torch.tensor(integers(*shape[::-1], dtype=np.float64, seed=rng.randrange(99)))
        turned = values.permute(list(range(len(shape)))[::-1])
        return (turned if rng.random() < 0.3 else turned.contiguous()).requires_grad_()

    arrays = [z := array(factors(rng, rng.choice((24, 48, 72))))]
    for _ in range(rng.randrange(2, 8)):
        step, shapes = random_step(rng, tuple(z.shape))
        steps.append((step, slice(len(arrays), len(arrays) + len(shapes)), rng.random() < 0.2))
        arrays += map(array, shapes)
        z = step(z, *arrays[steps[-1][1]])

    def function(*arrays):
        z, results = arrays[0], []
        for step, own, is_returned in steps:
            z = step(z, *arrays[own])
            results += [z] * is_returned
        return *results, z * 2

    assert_as_plain(function, *arrays, tolerance=0)


def heads(x, w):
    return reshape(x @ w, 2, 128, 4, 64).permute(0, 2, 1, 3)


def merged_heads(p, v, w):
    return reshape((p @ v).permute(0, 2, 1, 3), 256, -1) @ w


def flattened_rows(x, w, bias):
    z = x @ w + bias
    return z, reshape(z, -1, 256).sum(-1)


def sums_of_heads(x, w):
    z = x @ w
    return z, reshape(z, 2, 128, 4, 64).sum(-1)


X, W = blank(2, 128, 64), blank(64, 256)


@pytest.mark.parametrize(
    ("function", "args", "launches"),
    [
        (heads, (X, W), ["wgmma"]),
        (merged_heads, (blank(2, 4, 128, 128), blank(2, 4, 128, 16), W), ["wgmma", "wgmma"]),
        (flattened_rows, (X, W, blank(2, 1, 256)), ["wgmma", "finish"]),
        (sums_of_heads, (X, W), ["wgmma", "finish"]),
    ],
)
def test_a_reshape_costs_no_launch(function, args, launches):
    assert families(function, *args) == launches


def test_heads_on_every_backend(backend):
    x, w = integers(2, 128, 24), integers(24, 256)
    assert_exact(backend.run(heads, x, w), (wide(x) @ wide(w)).reshape(2, 128, 4, 64).transpose(0, 2, 1, 3))


def test_gathers_and_scatters_on_every_backend(backend):
    x, w, table = integers(70, 24), integers(24, 136), integers(37, 136, seed=1)
    ids = np.random.default_rng(0).integers(-40, 40, 300)

    def function(x, w, table, ids):
        z = x @ w + table[ids[:70]]
        return z, gathering.add_along_axis(table, ids[:, None], table[ids % 37], 0)

    got, inside = backend.run(function, x, w, table, ids), (ids >= -37) & (ids < 37)
    assert_exact(got[0], np.where(inside[:70, None], wide(x) @ wide(w) + table[ids[:70] % 37], np.nan))
    expected = wide(table)
    np.add.at(expected, ids[inside], table[ids[inside]])
    assert_exact(got[1], expected)
