"""Entropic optimal transport between two clouds of points. Neither the costs nor the plan are ever in memory.

python examples/sinkhorn.py [cpu|cuda]
"""

import math
import sys

import numpy as np
import torch

import tilemm as tm

BLUR, STEPS = 0.5, 30  # the weight of the entropy


def costs(x, y):
    return ((x * x).sum(-1)[:, None] + (y * y).sum(-1) - 2 * (x @ y.T)).clamp(min=0)


@tm.fuse
def soft_minimum(x, y, potential):
    return -BLUR * (((potential - costs(x, y)) / BLUR).logsumexp(-1) - math.log(len(y)))


@tm.fuse
def destinations(x, y, potential):
    """The mean of where the plan sends each x."""
    return ((potential - costs(x, y)) / BLUR).softmax(-1) @ y


def transport(x, y):
    of_y = y.new_zeros(len(y))
    for _ in range(STEPS):
        of_y = soft_minimum(y, x, soft_minimum(x, y, of_y))
    return destinations(x, y, of_y)


def with_scipy(x, y):
    """The classic scaling of a stored matrix."""
    from scipy.spatial.distance import cdist

    kernel, columns = np.exp(-cdist(x, y, "sqeuclidean") / BLUR), np.ones(len(y))
    for _ in range(STEPS):
        columns = len(x) / (kernel.T @ (len(y) / (kernel @ columns)))
    return (kernel * columns) @ y / (kernel @ columns)[:, None]


def main(device="cpu"):
    random = np.random.default_rng(0)
    x, y = random.standard_normal((700, 8)) / 2, random.random((900, 8)) + 0.5
    ours = transport(*(torch.tensor(points, dtype=torch.float32, device=device) for points in (x, y)))
    np.testing.assert_allclose(ours.cpu(), with_scipy(x, y), atol=1e-4)
    print("It matches Sinkhorn's scaling on SciPy's distances.")


if __name__ == "__main__":
    main(*sys.argv[1:])
