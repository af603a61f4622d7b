"""Arrays that a NumPy function makes from nothing are formulas, and arrays from outside stay refused."""

import threading
import tracemalloc
from functools import lru_cache
from types import SimpleNamespace

import numpy as np
import pytest
from harness import assert_exact, blank, families, integers
from numpy import arange

import tilemm as tm

X = integers(3, 4, dtype=np.float64)
TABLE = np.eye(4)


def ramp(n):
    return arange(n) + 1


def through_two_helpers(x):
    return x * ramp(x.shape[1])


def filled_by_columns(x):
    out = np.zeros((len(x), 3))
    for column in np.arange(3):
        out[:, column] = x[:, column] * column
    out += x[:, :3]
    return out


def accumulated(x):
    total = np.zeros(4)
    for row in x:
        total += row
    return total, np.sum([x, 2 * x], axis=0), np.max([x.sum(), x[0, 0]])


def read_by_python(x):
    sizes = np.array(x.shape)
    scale = {3: 2.0}.get(sizes[0], 5.0) if (sizes > 1).all() else 0
    return x[: sizes.min() - 1].reshape(np.array([-1, 2])) * scale * float(np.linspace(0, 1, 5)[1]) + np.eye(2)[0]


def changed_by_numpy(x):
    order = np.array([2, 0, 1])
    order.sort()
    return x * int(order[2]) + len(np.array(["a", "b"]))


def longer_than_a_trace(x):
    table = np.zeros(3000)
    for number in range(3000):
        table[number] = number
    return x * table[-1]


def comparing_functions(x, settings=SimpleNamespace(make=np.ones)):  # noqa: B008
    return x + (settings.make is np.ones) + np.ones(1)[0]


def looking_functions_up(x, settings=SimpleNamespace(make=np.ones)):  # noqa: B008
    return x + {np.ones: 1, np.zeros: 2}[settings.make] * np.ones(4) + (np.zeros == settings.make)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: through_two_helpers(x),
        filled_by_columns,
        accumulated,
        read_by_python,
        changed_by_numpy,
        longer_than_a_trace,
        comparing_functions,
        looking_functions_up,
    ],
)
def test_it_gives_what_numpy_gives(function):
    fused = tm.fuse(function)
    for x in (X, integers(5, 4, dtype=np.float64)):
        np.testing.assert_equal(fused(x), function(x))


def test_one_trace_serves_every_size_and_number():
    traces = []

    def function(x, scale):
        traces.append(None)
        n = x.shape[1]
        return x @ (np.eye(n) * scale + np.tri(n)) + np.arange(n) + np.array([scale, 1])[:, None]

    fused = tm.fuse(function)
    for n, scale in ((3, 2.0), (7, -1.0), (2, 0.5)):
        x = integers(2, n, dtype=np.float64)
        assert_exact(fused(x, scale), function(x, scale))
    assert len(traces) == 3 + 1


def test_a_made_array_is_never_stored():
    def function(x, w):
        return np.where(np.tri(len(x), dtype=bool), x @ w.T, 0) + np.ones((len(x), len(w)), x.dtype)

    x = blank(8192, 64, dtype=np.float16)
    families(function, x[:256], x[:256])  # imports what a plan needs
    tracemalloc.start()
    found = families(function, x, x)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert found == ["wgmma"] and peak < 8192**2 / 4


@lru_cache
def remembered():
    return np.ones(4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x @ TABLE + np.ones(4),
        lambda x: x @ np.asarray(TABLE),
        lambda x: x @ np.array(TABLE),
        lambda x: x @ np.add(np.eye(4), TABLE),
        lambda x: x @ (np.eye(4) * TABLE),
        lambda x: x * np.diag(TABLE),
        lambda x: x * np.array([TABLE[0]]),
        lambda x: x * remembered() + np.ones(4),
        lambda x: x * np.add(np.zeros(4), np.random.default_rng().random(4)),
        lambda x: TABLE[x.argmax(1)] + np.ones(4),
        lambda x: np.add(x[0], 1, out=TABLE[0]),
    ],
)
def test_an_array_from_outside_is_refused(function):
    with pytest.raises(tm.TraceError, match=r"captured from outside.*argument"):
        tm.fuse(function)(X)
    assert_exact(TABLE, np.eye(4))


def test_a_list_from_outside_is_watched():
    weights = [1.0, 2.0, 3.0, 4.0]
    fused = tm.fuse(lambda x: x * np.array(weights))
    for weights[0] in (1.0, 5.0):
        assert_exact(fused(X), X * weights)


def test_other_threads_and_later_calls_see_numpy_itself():
    tracing, looked, seen, kept = threading.Event(), threading.Event(), [], []

    def look():
        tracing.wait(10)
        seen.extend([type(np.ones(2)), type(ramp(3))])
        looked.set()

    def function(x):
        tracing.set()
        looked.wait(10)
        kept.append(lambda: np.ones(2))
        return x + ramp(4)

    thread = threading.Thread(target=look)
    thread.start()
    assert_exact(tm.fuse(function)(X), X + ramp(4))
    thread.join()
    assert [*seen, type(kept[0]())] == [np.ndarray] * 3


def test_too_many_listed_numbers_are_refused():
    with pytest.raises(tm.TraceError, match="as an argument"):
        tm.fuse(lambda x: x[:, :1] * np.array([float(n) for n in range(65)]))(X)
