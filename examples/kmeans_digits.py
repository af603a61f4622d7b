"""k-means on scikit-learn's digits. The distances from points to centres never reach memory.

The digits are the Optical Recognition of Handwritten Digits data of E. Alpaydin and C. Kaynak.

python examples/kmeans_digits.py [cpu|cuda|emulator]
"""

import sys

import numpy as np

import tilemm as tm


@tm.fuse
def nearest(points, centres):
    # |p - c|^2 less |p|^2, which is the same for every centre.
    return tm.argmin(tm.square(centres).sum(axis=1) - 2 * points @ centres.T, axis=1)


@tm.fuse
def moved(points, labels, centres):
    """The mean of each centre's points. A centre with none stays."""
    members = (tm.row_index(centres)[:, :1] == labels).astype(points.dtype)
    counts = members.sum(axis=1, keepdims=True)
    return tm.where(counts > 0, members @ points / counts, centres)


def kmeans(points, centres, device):
    assign, move = nearest.with_options(device=device), moved.with_options(device=device)
    labels = None
    while not np.array_equal(labels, labels := assign(points, centres)):
        centres = move(points, labels, centres)
    return labels, centres


def main(device="cpu"):
    from sklearn.cluster import KMeans
    from sklearn.datasets import load_digits

    points = load_digits().data
    start = points[:10] + np.random.default_rng(0).normal(0, 0.01, (10, 64))  # whole numbers would tie
    labels, centres = kmeans(points, start, device)
    theirs = KMeans(10, init=start, n_init=1, tol=0).fit(points)
    np.testing.assert_array_equal(labels, theirs.labels_)
    np.testing.assert_allclose(centres, theirs.cluster_centers_, atol=1e-9)
    print(f"Clusters of {np.bincount(labels).tolist()} digits. It matches scikit-learn's KMeans.")


if __name__ == "__main__":
    main(*sys.argv[1:])
