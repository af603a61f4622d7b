"""Muon's Newton-Schulz step, and a covariance. Each `x @ x.T` in them is computed as one triangle.

python examples/muon.py [cpu|cuda]
"""

import sys

import numpy as np

import tilemm as tm

A, B, C = 3.4445, -4.7750, 2.0315  # of Muon (Jordan and others, 2024)


def newton_schulz_step(x):
    gram = x @ x.T
    return A * x + (B * gram + C * (gram @ gram.T)) @ x  # `gram.T` equals `gram`, and tells tilemm so


def covariance(samples):
    centred = (samples - samples.mean(0)).astype(samples.dtype)
    return centred.T @ centred / (len(samples) - 1)


def main(device="cpu"):
    random = np.random.default_rng(0)
    x = random.standard_normal((256, 512), np.float32)
    x /= np.linalg.norm(x)
    expected, step = x.astype(np.float64), tm.fuse(newton_schulz_step, device=device)
    for _ in range(5):
        x, expected = step(x), newton_schulz_step(expected)
    np.testing.assert_allclose(x, expected, atol=1e-4)
    print("Its singular values are from {1:.2f} to {0:.2f}.".format(*np.linalg.svd(x, compute_uv=False)[[0, -1]]))

    samples = random.standard_normal((1000, 200)) + 100
    np.testing.assert_allclose(tm.fuse(covariance, device=device)(samples), np.cov(samples.T), atol=1e-12)
    print("It matches NumPy.")

    for function, shape, triangles in (newton_schulz_step, (4096, 8192), 2), (covariance, (16384, 8192), 1):
        plan = tm.fuse(function).explain(np.empty(shape, tm.bfloat16), arch="sm_90a")
        assert plan.count("one triangle") == triangles
        print(f"\n{function.__name__} at {shape}: {plan}")


if __name__ == "__main__":
    main(*sys.argv[1:])
