"""Squares that are only consumed run in windows, and give what they would give whole."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import assert_close, blank, plan_of
from small_room import ROOM, eighths, shrink_room

import tilemm as tm
from tilemm.autodiff.passes import Gradient
from tilemm.backends.cpu.backend import CpuBackend
from tilemm.options import Options
from tilemm.plan.planner import plan
from tilemm.plan.target import TYPICAL
from tilemm.plan.tensors import Layout
from tilemm.runtime.binding import Binder
from tilemm.runtime.lowered import Lowered


def distances(x, y):
    return (x * x).sum(-1)[:, None] + (y * y).sum(-1) - 2 * (x @ y.T)


def pairwise(x, y):
    return ((x[:, None] - y) ** 2).sum(-1)


def twice(x, y, v):
    kernel = torch.exp(-distances(x, y))
    return kernel.T @ (kernel @ v)


def both_ways(x, y, v):
    kernel = torch.exp(-pairwise(x, y))
    return kernel.sum(0)[:50] + kernel.sum(1)[:50]


def nearest(x, y, v):
    scores = x @ y.T
    return (scores == scores.amax(-1, keepdim=True)).to(v.dtype) @ v


def heads(x, y, v):
    q, k, v = (one[:288].reshape(1, 288, -1, 2).transpose(1, 2) for one in (x, y[:, :4], v[:, :4]))
    return F.scaled_dot_product_attention(q[:, :4], k, v, is_causal=True, enable_gqa=True)


# Of x (n, d), y (m, d) and v (m, 6).
FUNCTIONS = {
    "kernel": lambda x, y, v: torch.exp(-distances(x, y)) @ v,
    "vector": lambda x, y, v: torch.exp(-distances(x, y)) @ v[:, 0],
    "few columns": lambda x, y, v: v[:, :3].T @ torch.exp(-distances(x, y)).T,
    "symmetric": lambda x, y, v: torch.tanh(y @ y.T) @ v,
    "softmax": lambda x, y, v: (x @ y.T).softmax(-1) @ v,
    "softmax down": lambda x, y, v: (x @ y.T).softmax(0) @ v,
    "reversed": lambda x, y, v: torch.tanh(x @ y.T).flip(0)[3::2] @ v,
    "joined": lambda x, y, v: torch.cat([torch.tanh(x @ y.T), x[:90] @ y.T]) @ v,
    "flat batch": lambda x, y, v: torch.tanh(x[:300].reshape(3, 100, -1) @ y.T).reshape(300, -1) @ v,
    "gathered rows": lambda x, y, v: torch.tanh(x @ y.T)[(x[:9, 0] * 290).long()] @ v,
    "pairwise": lambda x, y, v: torch.exp(-pairwise(x, y)) @ v,
    "pairwise in 3": lambda x, y, v: (-pairwise(x[:, :3], y[:, :3])).logsumexp(-1),
    "manhattan": lambda x, y, v: torch.tanh((x[:, None] - y).abs().sum(-1) / 9).mean(),
    **{function.__name__: function for function in (twice, both_ways, nearest, heads)},
}


@pytest.fixture
def workspaces(monkeypatch):
    """Of each call that is prepared."""
    shrink_room(monkeypatch)
    found, prepare = [], CpuBackend.prepare

    def noting(*args):
        executable = prepare(*args)
        found.append(executable.workspace_bytes)
        return executable

    monkeypatch.setattr(CpuBackend, "prepare", noting)
    return found


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients_in_windows(name, workspaces):
    function = FUNCTIONS[name]
    arrays = [torch.tensor(eighths(*shape), requires_grad=True) for shape in ((301, 10), (530, 10), (530, 6))]
    results = []
    for own in (tm.fuse(function), function):
        result = own(*arrays)
        upstream = torch.tensor(eighths(*result.shape, seed=1))
        results.append([result, *torch.autograd.grad(result, arrays, upstream, materialize_grads=True)])
    torch.testing.assert_close(*results, rtol=1e-10, atol=1e-10)
    assert workspaces and max(workspaces) < 4 * ROOM  # the square has 20 times the room


@pytest.mark.on("register", "mma80")
def test_a_kernel_in_windows(backend, monkeypatch):
    shrink_room(monkeypatch)
    x, y, v = (eighths(*shape, dtype=np.float16) for shape in ((300, 8), (520, 8), (520, 8)))
    got = backend.fuse(lambda x, y, v: tm.relu(x @ y.T) @ v)(x, y, v)
    assert_close(got, np.maximum(x.astype(float) @ y.T, 0) @ v, 2e-3)


@pytest.mark.on("register")
def test_partials_in_pieces(backend, monkeypatch):
    shrink_room(monkeypatch, 4096)

    def extremes(x, y, bias):
        scores = x @ y.T + bias
        return scores.argmax(1), scores.sum(0)

    arrays = [eighths(*shape, dtype=np.float32) for shape in ((600, 2), (530, 2), (530,))]
    assert len(plan_of(extremes, arrays, kernel="register").launches) > 4
    for got, exact in zip(backend.fuse(extremes)(*arrays), extremes(*arrays), strict=True):
        np.testing.assert_array_equal(got, exact)


def test_a_result_may_overwrite_what_its_square_is_made_from(monkeypatch):
    shrink_room(monkeypatch)
    x, y, v = eighths(400, 6), eighths(400, 6, seed=1), eighths(400, 6, seed=2)
    exact = x + np.tanh(y @ x.T) @ v
    tm.fuse(lambda x, y, v: x + tm.tanh(y @ x.T) @ v)(x, y, v, out=x)
    assert_close(x, exact, 1e-12)


def test_a_square_that_is_needed_whole_stays_whole(monkeypatch):
    shrink_room(monkeypatch)

    def squared(x, v):
        kernel = np.tanh(x @ x.T)
        return np.tanh(kernel @ kernel / 99) @ v

    x = eighths(200, 6)
    assert_close(tm.fuse(squared)(x, x), squared(x, x), 1e-10)


N = 32768
LARGE = {
    "wide": (lambda x, y, v: tm.exp(x @ y.T) @ v, [(N, 64), (N, 64), (N, 512)], tm.float16),
    "float64": (lambda x, y, v: tm.softmax(x @ y.T) @ v, [(N // 2, 64)] * 3, tm.float64),
    "vector": (lambda x, v: tm.exp(-distances(x, x)) @ v, [(500_000, 3), (500_000,)], tm.float32),
    "min-plus": (lambda a, b: (a[:, :, None] + b).min(1), [(1024, 1024)] * 2, tm.float32),
}


@pytest.mark.parametrize("name", LARGE)
def test_the_workspace_of_a_large_square(name):
    function, shapes, dtype = LARGE[name]
    assert plan_of(function, [blank(*shape, dtype=dtype) for shape in shapes]).workspace_bytes <= 256 << 20


def test_neither_pass_holds_a_large_square():
    shapes = [(2, 8192, 64)] * 3
    bound = Binder(lambda q, k, v: tm.softmax(q @ k.mT) @ v).bind([blank(*shape) for shape in shapes], {}, None, None)
    gradient = Gradient(bound.trace.program, shapes, (), range(3))
    forward = Lowered.of(gradient.forward, bound.lowered.arrays)
    assert max(np.prod(layout.shape) for layout in forward.results) <= np.prod(shapes[0])
    arrays = [Layout.contiguous(x.shape, x.dtype) for x in gradient.backward_inputs(forward.layouts)]
    for lowered in (forward, Lowered.of(gradient.backward([True]).program, arrays)):
        assert plan(lowered.chain, lowered.layouts, TYPICAL[80], Options()).workspace_bytes <= 256 << 20
