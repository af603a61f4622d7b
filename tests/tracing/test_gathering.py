"""Reading and writing at indices, against NumPy, torch and JAX, and the rules for indices out of range."""

import random

import jax
import numpy as np
import pytest
import torch
from differential import assert_as_plain, tensor
from harness import assert_exact, integers, normal

import tilemm as tm

X = integers(4, 5, 4, 6, dtype=np.float64)
INDICES = {"i": [3, -1, 0], "j": [[1], [-4]], "k": [2, 2, 0], "row": [3, 1, 0, 2]}


def random_key(rng, arrays=("i", "j", "k", "i[:1]", "[0, 2, -3]")):
    entries = [rng.choice([*arrays, ":", ":", "1:", "::2", "1", "-2"]) for _ in range(rng.randint(1, 4))]
    entries[rng.randrange(len(entries))] = rng.choice(arrays)
    for extra in ("None", "..."):
        if rng.random() < 0.3:
            entries.insert(rng.randint(0, len(entries)), extra)
    return ", ".join(entries) + ","


def compiled(body):
    names = {"np": np}
    exec(f"def function(x, i, j, k, row):\n {body}", names)
    return names["function"]


def arguments(library, grad=False):
    if library is np:
        return X, *map(np.array, INDICES.values())
    return torch.tensor(X, requires_grad=grad), *map(torch.tensor, INDICES.values())


def check(body, library):
    try:
        assert_as_plain(compiled(body), *arguments(library, grad=True), tolerance=0)
    except Exception as error:
        error.add_note(body)
        raise


@pytest.mark.parametrize("library", [np, torch], ids=["numpy", "torch"])
def test_random_subscripts(library):
    rng = random.Random(0)
    for _ in range(120):
        check(f"return (x * 2)[{random_key(rng)}] if {rng.random() < 0.3} else x[{random_key(rng)}]", library)


@pytest.mark.parametrize("library", [np, torch], ids=["numpy", "torch"])
def test_random_assignments(library):
    """Which of several writes to one place wins is left open in torch, so there the indices are distinct."""
    rng = random.Random(1)
    for _ in range(80):
        key = random_key(rng) if library is np else random_key(rng, ("row", "row[:, None]"))
        statement = rng.choice([f"y[{key}] = 7", f"y[{key}] = -x[{key}]", f"y[{key}] += 1", f"y[{key}] *= x[{key}]"])
        check(f"y = x * 2; {statement}; return y", library)


def test_random_sums_at_indices():
    rng = random.Random(2)
    for _ in range(40):
        key = random_key(rng)
        check(f"y = x * 2; np.add.at(y, np.s_[{key}], x[{key}]); return y", np)


@pytest.mark.parametrize("library", [np, torch], ids=["numpy", "torch"])
@pytest.mark.parametrize(
    "statement",
    [
        "y[y > 0] = 1",
        "y[y[:, 0, 0, 0] > 0] = x[0, 0, 0, 0]",
        "y[1:, ::2] = x[0, :1]",
        "y[0, 1, 2, 3] = 5",
        "y[..., 0] = y[..., 1]",
        "y[1:] = x[:-1]; y[0] += y[2]",
        "y[k[0]] = 3",
        "y[:, k[0]] = y[:, i[1]] + 1",
    ],
)
def test_other_assignments(library, statement):
    check(f"y = x * 2; {statement}; return y", library)


def test_an_argument_is_assigned_into_and_the_last_write_wins():
    check("x[k] = x[:3] + np.arange(3)[:, None, None, None]", np)


def test_one_label_a_row():
    check("z = x[:, :, 0, 0] + 0; z[np.arange(len(z)), row] -= 1; return z, z[np.arange(4), k[0] - row]", np)


def test_a_write_to_a_slice_at_a_computed_index_is_never_lost():
    function = compiled("y = x * 2; view = y[k[0]]; view += 1; return y")
    with pytest.raises(tm.TraceError, match="cannot tell"):
        tm.fuse(function)(*arguments(np))


@pytest.mark.on("cpu", "naive")
@pytest.mark.parametrize("index_type", [np.int8, np.int64, np.uint64])
def test_an_index_out_of_range_reads_nan_or_zero_and_writes_nothing(backend, index_type):
    limits = np.iinfo(index_type)
    indices = np.array(
        [0, 2, 3, limits.max, limits.min or 4, -3 if limits.min else 0, -4 if limits.min else 9], index_type
    )

    def function(x, whole, indices):
        written, added = x.copy(), x.copy()
        written[indices] = 9
        np.add.at(added, indices, 1)
        return x[indices], tm.take_along_axis(whole, indices, 0), x[None][indices * 0, indices], written, added

    read, whole, pairs, written, added = backend.fuse(function)(np.float32([1, 2, 3]), np.int32([1, 2, 3]), indices)
    assert_exact(read, [1, 3, np.nan, np.nan, np.nan, 1, np.nan])
    assert_exact(pairs, read)
    assert (whole.tolist(), written.tolist(), added.tolist()) == ([1, 3, 0, 0, 0, 1, 0], [9, 2, 9], [3, 2, 4])


def test_narrow_indices_reach_into_a_long_axis():
    x, indices = np.arange(300.0), np.int8([-1, 127, -128])
    assert_as_plain(lambda x, i: (x[i], x.reshape(1, -1)[i * 0, i], np.take(x, i.astype(np.uint8))), x, indices)


def test_an_index_out_of_range_sends_no_gradient():
    x = tensor([[1.0, 2.0], [3.0, 4.0]], grad=True)
    for read in (tm.fuse(lambda x, i: x[i]), lambda x, i: tm.take_along_axis(x, i[:, None], 0)):
        result = read(x, torch.tensor([5, -1, -1, -3]))
        assert torch.autograd.grad(result, x, torch.ones_like(result))[0].tolist() == [[0, 0], [2, 2]]


def test_nothing_to_read_and_nowhere_to_read_it():
    assert tm.fuse(lambda x, i: x[i])(np.ones((3, 2)), np.zeros(0, int)).shape == (0, 2)
    assert np.isnan(tm.fuse(lambda x, i: x[i])(np.ones((0, 2)), np.zeros(1, int))).all()


def test_gradients_against_jax():
    def function(table, ids, w):
        return (table[ids] @ w)[:, ids[0] % 3].at[ids[1] % 2].add(table[ids[0], 1]).var()

    args = normal(6, 4, dtype=np.float32), np.int32([[5, 0, 5], [1, 1, -2]]), normal(4, 3, dtype=np.float32)
    args = list(map(jax.numpy.asarray, args))
    for found, wanted in zip(*(jax.grad(f, (0, 2))(*args) for f in (tm.fuse(function), function)), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ("return x[x > 0]", tm.TraceError, "tm.where"),
        ("x[x > 0] = x[0, 0, 0]", tm.TraceError, "the same values"),
        ("x[x[:1] > 0] = 0", tm.ShapeError, "mask of shape.*does not fit"),
        ("return x[:, np.arange(4) > 1]", tm.ShapeError, "mask of shape.*does not fit"),
        ("return x[x[0, 0, 0]]", tm.DTypeError, "must be integers"),
        ("return x[[0.5]]", tm.DTypeError, "must hold ints"),
        ("return x[i, row]", tm.ShapeError, "cannot broadcast"),
        ("return np.take_along_axis(x, i, 0)", tm.ShapeError, "as many axes"),
    ],
)
def test_what_is_refused(body, error, message):
    with pytest.raises(error, match=message):
        tm.fuse(compiled(body))(*arguments(np))
