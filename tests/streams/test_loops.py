"""A long loop of chunks is planned from a few samples, and gets the plan that it would get chunk by chunk."""

from unittest import mock

import numpy as np
import pytest
from harness import blank
from small_room import eighths, shrink_room

import tilemm as tm
from tilemm.autodiff.passes import Gradient
from tilemm.fusion import loops, searches
from tilemm.options import Options
from tilemm.plan import planner
from tilemm.plan.target import TYPICAL
from tilemm.runtime.binding import Binder
from tilemm.runtime.lowered import Lowered


def lowered(function, *shapes):
    return Binder(function).bind([blank(*shape) for shape in shapes], {}, None, None).lowered


def backward_of(function, *shapes):
    bound = Binder(function).bind([blank(*shape) for shape in shapes], {}, None, None)
    gradient = Gradient(bound.trace.program, shapes, (), range(len(shapes)))
    forward = Lowered.of(gradient.forward, bound.lowered.arrays)
    return Lowered.of(gradient.backward([True]).program, gradient.backward_inputs(forward.layouts))


def planned(one, loop):
    """It comes with the number of problems that were planned for it."""
    with mock.patch.object(planner, "_add", wraps=planner._add) as adding:
        return planner.plan(one.chain, one.layouts, TYPICAL[90], Options(), loop=loop), adding.call_count


def in_float32(x, y, v):
    return tm.tanh(x @ y.T).astype(np.float32) @ v.astype(np.float32)


def three_bands(x, y, v):
    """The first and the last rows lie as those of one product would."""
    return np.concatenate([tm.tanh(x[:1024] @ y.T), tm.relu(x[1024:2048] @ y.T), tm.tanh(x[2048:] @ y.T)]) @ v


REGULAR = {
    "search": lambda: lowered(lambda x, y: tm.topk(x @ y.T, 3), (130, 16), (9001, 16)),
    "search of many rows": lambda: lowered(lambda x, y: tm.topk(x @ y.T, 3), (2000, 16), (800, 16)),
    "reversed rows": lambda: lowered(lambda x, y, v: tm.tanh(x[::-1] @ y.T) @ v, (1500, 24), (400, 24), (400, 24)),
    "unaligned rows": lambda: lowered(in_float32, (130, 3), (8200, 3), (8200, 5)),
    "partials": lambda: lowered(lambda x, y: (x @ y.T).argmax(1), (3000, 8), (40_000, 8)),
    "gradients": lambda: backward_of(lambda q, k, v: tm.softmax(q @ k.mT) @ v, *[(1, 700, 16)] * 3),
}


@pytest.fixture(autouse=True)
def short_loops(monkeypatch):
    shrink_room(monkeypatch)
    monkeypatch.setattr(searches, "FEWEST_ROWS", 64)
    monkeypatch.setattr(loops, "FEWEST_SAMPLED", 7)


@pytest.mark.parametrize("name", REGULAR)
def test_samples_give_the_whole_plan(name):
    one = REGULAR[name]()
    (sampled, few), (whole, many) = planned(one, loops.sampled_windows), planned(one, loops.every_window)
    assert sampled == whole
    assert few < many


def test_a_square_of_unlike_bands_is_planned_in_full():
    one = lowered(three_bands, (3072, 16), (400, 16), (400, 16))
    assert planned(one, loops.sampled_windows) == planned(one, loops.every_window)


def test_samples_that_disagree_are_planned_in_full():
    def unsteady(problem, ranked):
        return ranked[0], f"at {problem.a.offset}"

    one = REGULAR["reversed rows"]()
    arguments = one.chain, one.layouts, TYPICAL[90], Options(), unsteady
    assert planner.plan(*arguments) == planner.plan(*arguments, loops.every_window)


@pytest.mark.on("register")
def test_the_launches_that_are_filled_in_run(backend):
    x, y = eighths(64, 8, dtype=np.float32), eighths(2600, 8, dtype=np.float32)
    _, indices = backend.fuse(lambda x, y: tm.topk(x @ y.T, 2))(x, y)
    np.testing.assert_array_equal(indices, np.argsort(-(x.astype(float) @ y.T), kind="stable")[:, :2])


def test_the_windows_of_a_scatter_share_their_kernels():
    def kernels(rows):
        one = backward_of(lambda x, y: tm.tanh(x @ y.T)[x[:8, 0].astype(int)].sum(), (rows, 8), (400, 8))
        return {launch.kernel for launch in planned(one, loops.every_window)[0].launches}

    assert len(kernels(1024)) == len(kernels(512))
