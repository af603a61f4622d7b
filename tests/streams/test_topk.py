"""Top-k and sorts, against a plain sort of each row in Python."""

import numpy as np
import pytest
import torch
from harness import blank, integers, normal, wide
from small_room import eighths, shrink_room

import tilemm as tm
from tilemm.fusion.rewrites import ranks


def in_order(x, k, largest=True):
    """Along the last axis."""

    def first(row):
        keys = [(value != value, 0 if value != value else value) for value in row.tolist()]
        return sorted(range(len(keys)), key=keys.__getitem__, reverse=largest)[:k]

    rows = x.astype(np.float64) if x.dtype.kind not in "biu" else x
    indices = np.array([first(row) for row in rows.reshape(-1, x.shape[-1])]).reshape(*x.shape[:-1], k)
    return np.take_along_axis(x, indices, -1), indices


def assert_same(got, exact):
    for own, theirs in zip(got, exact, strict=True):
        assert own.dtype == theirs.dtype and own.shape == theirs.shape
        np.testing.assert_array_equal(*(x if x.dtype.kind in "biu" else wide(x) for x in (own, theirs)))


@pytest.fixture
def short_segments(monkeypatch):
    monkeypatch.setattr(ranks, "SHORTEST_SEGMENT", 128)
    monkeypatch.setattr(ranks, "_SEGMENT_FOR_EACH", 4)


QUICK = {("float16", 1000, 10), ("float32", 2400, 300), ("int64", 333, 333)}


@pytest.mark.on("cpu", "register")
@pytest.mark.parametrize(("length", "k"), [(1, 1), (333, 333), (1000, 10), (2400, 300), (4096, 4096), (70001, 1024)])
@pytest.mark.parametrize(
    "dtype", ["float16", "bfloat16", "float8_e4m3fn", "float32", "float64", "int8", "uint8", "int32", "int64"]
)
def test_it_is_exact_and_sorted(backend, dtype, length, k):
    if backend.place != "gpu" and (dtype, length, k) not in QUICK and (backend.place != "cpu" or length != 333):
        pytest.skip("only a GPU takes them all")
    x = np.random.default_rng(length).integers(-120, 120, (3, length)).astype(getattr(tm, dtype))
    x[1] = np.sort(x[1])  # so that every element beats those before it
    if "float" in dtype:
        x[2, ::7] = np.resize([np.nan, np.inf, -0.0, 0.0, -np.inf, -np.nan], x[2, ::7].shape)
    for largest in (True, False):
        found, exact = backend.call(tm.topk, x, k, largest=largest, **backend.options), in_order(x, k, largest)
        assert_same(found, exact)
        assert (np.signbit(wide(found[0])) == np.signbit(wide(exact[0])))[exact[0] == 0].all()


@pytest.mark.on("cpu", "register")
def test_bad_rows(backend):
    top = backend.fuse(lambda x: tm.topk(x, 3))
    assert top(np.zeros(5000, np.float16)).indices.tolist() == [0, 1, 2]
    values, indices = top(np.float16([1, np.nan, np.inf, 1, -np.inf, 1, 0, 0]))
    np.testing.assert_array_equal(values, [np.nan, np.inf, 1])
    assert indices.tolist() == [1, 2, 0]


def test_any_axis_and_none_at_all():
    x = integers(5, 9, 4)
    for axis in range(3):
        assert_same(tm.topk(x, 3, axis), [np.moveaxis(one, -1, axis) for one in in_order(np.moveaxis(x, axis, -1), 3)])
    assert tm.topk(x, 0).values.shape == (5, 9, 0) and tm.topk(x[:0], 2).indices.shape == (0, 9, 2)


@pytest.mark.parametrize(
    ("x", "k", "message"),
    [
        (blank(4, 6), 7, "k is 7, and that axis of z has 6"),
        (blank(4, 6), -1, "k is -1"),
        (blank(4, 6), 1.5, "Give an int"),
        (blank(4, 6, dtype=np.complex64), 2, "no order"),
        (blank(4, 6000), 3000, "the limit is 2048"),
    ],
)
def test_what_is_refused(x, k, message):
    with pytest.raises((tm.ShapeError, tm.DTypeError, tm.TraceError), match=message):
        tm.topk(x, k)


SLICES = {
    "first": lambda z: np.argsort(z, kind="stable")[:, :5],
    "last": lambda z: np.argsort(z, kind="stable")[:, -5:],
    "reversed": lambda z: np.argsort(z, kind="stable")[:, ::-1][:, 1:5],
    "backwards": lambda z: np.argsort(z, kind="stable")[:, :-6:-2],
    "one value": lambda z: np.sort(z)[:, -2],
    "partition": lambda z: np.sort(np.take_along_axis(z, np.argpartition(-z, 5)[:, :5], 1)),
}


@pytest.mark.parametrize("name", SLICES)
def test_a_slice_of_a_long_sort_is_a_top_k(name, short_segments):
    def function(x, y):
        return SLICES[name](x @ y.T)

    x, y = eighths(3, 4), eighths(5000, 4)
    np.testing.assert_array_equal(tm.fuse(function)(x, y), function(x, y))


@pytest.mark.parametrize("columns", [512, 1030])
def test_neighbours_and_their_gradients_in_windows(columns, short_segments, monkeypatch):
    shrink_room(monkeypatch)

    def neighbours(x, y, bias):
        values, indices = torch.sort(torch.tanh(x @ y.T) + bias, descending=True, stable=True)
        return values[:, :5], indices[:, :5]

    generator = torch.Generator().manual_seed(0)
    arrays = [torch.randn(shape, generator=generator).double() for shape in ((150, 4), (columns, 4), (columns,))]
    arrays, upstream, results = [x.requires_grad_() for x in arrays], torch.tensor(eighths(150, 5)), []
    for function in (tm.fuse(neighbours), neighbours):
        values, indices = function(*arrays)
        results.append([values, indices, *torch.autograd.grad(values, arrays, upstream)])
    torch.testing.assert_close(*results, rtol=1e-10, atol=1e-10)


@pytest.mark.on("cpu", "gpu-wgmma", "gpu-mma80")
def test_ties_across_segments_and_windows(backend, short_segments, monkeypatch):
    shrink_room(monkeypatch)
    x, y = integers(300, 8), integers(700, 8)
    assert_same(backend.fuse(lambda x, y: tm.topk(x @ y.T, 9))(x, y), in_order(x @ y.T, 9))


@pytest.mark.parametrize("room", [96 << 20, 16 << 10])
def test_a_threshold_from_unrounded_scores_keeps_just_k(room, monkeypatch):
    shrink_room(monkeypatch, room)

    @tm.fuse
    def kept(x, y):
        scores = x @ y.T
        values, indices = tm.topk(scores, 7)
        return (scores >= values[:, -1:]).sum(-1), indices

    x, y = normal(40, 8, dtype=tm.bfloat16), normal(300, 8, dtype=tm.bfloat16)
    counts, indices = kept(x, y)
    assert (counts == 7).all()
    np.testing.assert_array_equal(indices, in_order(wide(x) @ wide(y).T, 7)[1])
