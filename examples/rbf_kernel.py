"""An RBF kernel matrix, from a function that was written for NumPy and needs only the decorator.

python examples/rbf_kernel.py [cpu|cuda|emulator]
"""

import sys

import numpy as np

import tilemm as tm


@tm.fuse
def rbf(x, y, gamma):
    squared = np.sum(x * x, axis=1)[:, None] + np.sum(y * y, axis=1) - 2 * x @ y.T
    return np.exp(-gamma * np.maximum(squared, 0))  # cancellation can leave a distance just below zero


def main(device="cpu"):
    from sklearn.metrics.pairwise import rbf_kernel

    x = np.random.default_rng(0).standard_normal((500, 32), np.float32)
    ours = rbf.with_options(device=device)(x, x[:300], 0.02)
    np.testing.assert_allclose(ours, rbf_kernel(x.astype(np.float64), x[:300], gamma=0.02), rtol=1e-5)
    print("It matches scikit-learn's rbf_kernel.")


if __name__ == "__main__":
    main(*sys.argv[1:])
