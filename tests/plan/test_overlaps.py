"""A launch starts beside the one before it only where neither can see the other's writes."""

import numpy as np
import pytest
from harness import assert_exact, blank, integers, plan_of, wide

X, Q, K, V = blank(512, 256), blank(512, 256), blank(128, 256), blank(64, 256)


def projections(x, q, k, v):
    return x @ q.T, x @ k.T + 1, x @ v.T


@pytest.mark.parametrize(
    ("function", "overlaps"),
    [
        (projections, [False, True, True]),
        (lambda x, q, k, v: (z := x @ q.T, z @ q), [False, False]),
        (lambda x, q, k, v: (x @ k.T @ k, x @ v.T), [False, False, True]),
        (lambda x, q, k, v: (z := x @ k.T, x @ v.T, z @ k), [False, True, False]),
        (lambda x, q, k, v: ((x @ q.T).sum(-1), x @ v.T), [False, False, False]),
        (lambda x, q, k, v: (x @ v.T, q @ x[:256] + x), [False, False]),  # its `out` could be x
    ],
)
def test_which_launches_overlap(function, overlaps):
    assert [launch.overlaps_previous for launch in plan_of(function, (X, Q, K, V)).launches] == overlaps


@pytest.mark.on("wgmma")
def test_the_launch_after_those_that_overlap_sees_all_their_results(backend):
    def layer(x, *weights):
        q, k, v = projections(x, *weights)
        return q, k, v, q[:, :64] + k[:, :64] + np.flip(v, 0)

    rows = 8192 if backend.place == "gpu" else 136
    args = integers(rows, 64), *(integers(n, 64) for n in (rows // 2 + 4, 128, 64))
    for got, exact in zip(backend.run(layer, *args), layer(*map(wide, args)), strict=True):
        assert_exact(got, exact)
