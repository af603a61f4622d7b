"""Gaussian process regression by conjugate gradients. The kernel matrix is never in memory.

python examples/gaussian_process.py [cpu|cuda] [points]

It checks itself against scikit-learn on a few points, and then fits any larger number that is given.
"""

import sys

import torch

import tilemm as tm

LENGTH_SCALE, NOISE = 0.05, 0.25  # the noise is a variance
CHECKED_POINTS, TOLERANCE, MOST_STEPS = 520, 1e-4, 2000


@tm.fuse
def kernel_times(x, y, v):
    squared = ((x[:, None] - y) ** 2).sum(-1)
    return torch.exp(squared * (-0.5 / LENGTH_SCALE**2)) @ v


def fit(x, targets):
    """Solves (K + NOISE I) weights = targets, and counts the steps."""
    weights, residual, direction = torch.zeros_like(targets), targets, targets
    size = residual @ residual
    for step in range(1, MOST_STEPS + 1):
        image = kernel_times(x, x, direction) + NOISE * direction
        length = size / (direction @ image)
        weights, residual, before = weights + length * direction, residual - length * image, size
        size = residual @ residual
        if size <= TOLERANCE**2 * (targets @ targets):
            return weights, step
        direction = residual + size / before * direction
    raise RuntimeError(f"Conjugate gradients did not converge in {MOST_STEPS} steps.")


def truth(x):
    return torch.sin(9 * x[:, 0]) * torch.cos(7 * x[:, 1])


def sample(points, device):
    generator = torch.Generator().manual_seed(points)
    x = torch.rand(points, 2, generator=generator)
    return x.to(device), (truth(x) + NOISE**0.5 * torch.randn(points, generator=generator)).to(device)


def main(device="cpu", points=None):
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import RBF

    (x, targets), (unseen, _) = sample(CHECKED_POINTS, device), sample(100, device)
    ours = kernel_times(unseen, x, fit(x, targets)[0])
    theirs = GaussianProcessRegressor(RBF(LENGTH_SCALE), alpha=NOISE, optimizer=None)
    theirs = theirs.fit(x.cpu().double(), targets.cpu().double()).predict(unseen.cpu().double())
    torch.testing.assert_close(ours.cpu().double(), torch.tensor(theirs), rtol=0, atol=2e-3)
    print("It matches scikit-learn's GaussianProcessRegressor.")
    if points:
        x, targets = sample(int(points), device)
        weights, steps = fit(x, targets)
        error = (kernel_times(unseen, x, weights) - truth(unseen)).square().mean().sqrt()
        print(f"{points} points took {steps} steps. Predictions are {error:.3f} from the truth, in root mean square.")


if __name__ == "__main__":
    main(*sys.argv[1:])
