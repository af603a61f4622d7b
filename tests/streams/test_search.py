"""Top-k in chunks of columns, where the product stores only what passes the bar."""

import numpy as np
import pytest
from harness import blank, integers, normal, plan_of, wide
from small_room import shrink_room
from test_topk import assert_same, in_order

import tilemm as tm
from tilemm.fusion import searches
from tilemm.kernels.sm90.tiling import Tiling
from tilemm.plan.sm90.schedules import Schedule

ROWS, COLUMNS = 20, 1100


@pytest.fixture
def small_chunks(monkeypatch):
    """Of 20 rows and 256 float32 scores."""
    shrink_room(monkeypatch, ROWS * 256 * 4)
    monkeypatch.setattr(searches, "FEWEST_ROWS", ROWS)


def searched(backend, function, *arrays):
    assert "winners so far" in tm.fuse(function).explain(*arrays, arch="sm_90a")
    return backend.fuse(function)(*arrays)


@pytest.mark.on("cpu", "register", "mma80", "wgmma")
def test_few_scores_pass(backend, small_chunks):
    x, y = integers(2 * ROWS - 3, 32), integers(COLUMNS, 32)
    assert_same(searched(backend, lambda x, y: tm.topk(x @ y.T, 3), x, y), in_order(x @ y.T, 3))


@pytest.mark.on("cpu", "wgmma")
@pytest.mark.parametrize("largest", [True, False])
def test_rows_that_rise_tie_or_are_not_finite(backend, small_chunks, largest):
    def nearest(x, y, bias):
        return tm.topk(x @ y.T + bias, 40, largest=largest)

    x, y, bias = integers(ROWS, 8), integers(COLUMNS, 8), np.zeros((ROWS, COLUMNS), np.float32)
    x[:8] = 0
    bias[1], bias[2], bias[3], bias[4] = np.arange(COLUMNS), -np.arange(COLUMNS), np.nan, -np.inf
    bias[5, 3::97], bias[6, :-7], bias[7, ::2] = np.nan, np.nan, np.inf
    assert_same(searched(backend, nearest, x, y, bias), in_order(x @ y.T + bias, 40, largest))


FORMS = {
    "from the end of a sort": lambda x, y: np.argsort(x @ y.T, kind="stable")[:, -5:],
    "down the columns": lambda x, y: np.argsort(y @ x.T, 0, kind="stable")[:5],
    "in batches": lambda x, y: np.argsort(x.reshape(2, -1, 8) @ np.reshape(y, (2, -1, 8)).mT, kind="stable")[..., :5],
    "rounded": lambda x, y: np.argsort((x @ y.T * 37).astype(np.float16) * 1, kind="stable")[:, :5],
    "integers": lambda x, y: np.argsort((x @ y.T).astype(np.int32) % 41, kind="stable")[:, :5],
}


@pytest.mark.on("cpu", "gpu")
@pytest.mark.parametrize("name", FORMS)
def test_other_forms(backend, small_chunks, name):
    x, y = integers(3 * ROWS, 8), integers(4 * COLUMNS + 2, 8)
    np.testing.assert_array_equal(searched(backend, FORMS[name], x, y), FORMS[name](x, y))


@pytest.mark.on("wgmma")
@pytest.mark.parametrize(
    "schedule", [Schedule(Tiling(64, 96, 1)), Schedule(Tiling(128, 32, 2), swap=True)], ids=["96", "swapped"]
)
def test_tiles_whose_panels_are_not_groups(backend, small_chunks, schedule):
    backend.force(schedule)
    x, y = integers(ROWS, 32), integers(COLUMNS + 1, 32)
    found = backend.fuse(lambda x, y: np.argsort(x @ y.T, kind="stable")[:, -5:])(x, y)
    np.testing.assert_array_equal(found, np.argsort(x @ y.T, kind="stable")[:, -5:])


@pytest.mark.on("gpu-wgmma", "gpu-mma80")
@pytest.mark.parametrize(("rows", "k"), [(3000, 10), (700, 500)])
def test_at_full_size(backend, rows, k):
    x, y = normal(rows, 64), np.tile(normal(150_001, 64), (2, 1))
    values, indices = searched(backend, lambda x, y: tm.topk(x @ y.T, k), x, y)
    assert (indices[:, 1::2] == indices[:, ::2] + 150_001).mean() > 0.999  # a vector ties with its copy
    scores = wide(x[::37]) @ wide(y).T
    np.testing.assert_allclose(np.take_along_axis(scores, indices[::37], 1), -np.sort(-scores)[:, :k], atol=1e-4)
    np.testing.assert_allclose(wide(values[::37]), -np.sort(-scores)[:, :k], rtol=1e-3)


def test_the_workspace_is_one_chunk():
    plan = plan_of(lambda x, y: tm.topk(x @ y.T, 100), [blank(1024, 768), blank(1 << 20, 768)])
    assert plan.workspace_bytes < 100 << 20
