"""Statistics, geometry and numerical methods in NumPy."""

import numpy as np

from .cases import Cases, Indices, Normal, Positive, Uniform, Weight

CASES = Cases()
case = CASES.register

SAMPLES = Normal(20, 6)  # observations, features


@case(SAMPLES)
def standardise(x):
    return (x - x.mean(axis=0)) / np.std(x, axis=0, ddof=1)


@case(Normal(14, 6), Normal(9, 6, mean=0.5))
def welch_t_statistic(a, b):
    return (np.mean(a, 0) - np.mean(b, 0)) / np.sqrt(np.var(a, 0, ddof=1) / len(a) + b.var(0, ddof=1) / len(b))


@case(SAMPLES, 0.1)
def shrunk_covariance(x, shrinkage):
    covariance = np.cov(x, rowvar=False)
    n = covariance.shape[0]
    return (1 - shrinkage) * covariance + shrinkage * np.trace(covariance) / n * np.eye(n)


@case(Normal(5, 24))
def fisher_transformed_correlations(series):
    r = np.corrcoef(series)
    return np.arctanh(r - np.diag(np.diag(r)))


@case(SAMPLES, Normal(6), 4)
def leading_component_and_deflation(x, v, iterations):
    x = x - x.mean(axis=0, keepdims=True)
    covariance = x.T @ x / (x.shape[0] - 1)
    for _ in range(iterations):
        v = covariance.dot(v)
        v /= np.linalg.norm(v)
    return x @ v, covariance - (v @ covariance @ v) * np.outer(v, v)


@case(SAMPLES, Weight(3, 6), Positive(3))
def whitened_projection_and_error(x, components, variances):
    centred = x - np.mean(x, axis=0)
    scores = np.dot(centred, components.T)
    error = np.linalg.norm(centred - scores @ components, "fro") / np.linalg.norm(centred)
    return scores @ np.diag(variances**-0.5), error


@case(Normal(9, 4), Normal(7, 4), 1.5)
def rbf_kernel(x, y, length_scale):
    squared = np.einsum("ij,ij->i", x, x)[:, np.newaxis] + np.einsum("ij,ij->i", y, y) - 2 * x @ y.T
    return np.exp(-0.5 * np.maximum(squared, 0) / length_scale**2)


@case(Normal(9, 4), Normal(7, 4), Positive(4))
def matern_kernel(x, y, length_scales):
    r = np.sqrt(5) * np.linalg.norm((x[:, None, :] - y[None, :, :]) / length_scales, axis=-1)
    return (1 + r + r**2 / 3) * np.exp(-r)


@case(Normal(9, 6), Normal(7, 6))
def arc_cosine_kernel(x, y):
    norms = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(y, axis=1))
    angle = np.arccos(np.clip(np.inner(x, y) / norms, -1, 1))
    return norms * (np.sin(angle) + (np.pi - angle) * np.cos(angle)) / (2 * np.pi)


@case(Normal(10, 4), Normal(10, 7))
def centred_kernel_alignment(x, y):
    n = len(x)
    centring = np.identity(n) - np.ones((n, n)) / n
    a, b = centring @ x @ x.T @ centring, centring @ y @ y.T @ centring
    return np.trace(a @ b) / np.sqrt(np.sum(a * a) * np.sum(b * b))


@case(SAMPLES, Normal(3, 6), Weight(3, 6, 6))
def mahalanobis_distances(x, means, factors):
    precisions = factors @ np.swapaxes(factors, -1, -2)
    delta = np.expand_dims(x, 1) - means
    return np.sqrt(np.einsum("nki,kij,nkj->nk", delta, precisions, delta, optimize=True))


@case(Uniform(8, 2, low=-60.0, high=60.0), Uniform(5, 2, low=-60.0, high=60.0))
def haversine_angles(origins, destinations):
    lat1, lon1 = np.radians(origins).T[:, :, None]
    lat2, lon2 = np.deg2rad(destinations).T
    h = np.sin((lat2 - lat1) / 2) ** 2 + np.cos(lat1) * np.cos(lat2) * np.sin((lon2 - lon1) / 2) ** 2
    return 2 * np.arcsin(np.sqrt(h))


@case(Normal(11, 3))
def cartesian_to_spherical(points):
    x, y, z = points[:, 0], points[:, 1], points[:, 2]
    return np.stack([np.linalg.norm(points, axis=1), np.arctan(z / np.hypot(x, y)), np.arctan2(y, x)], axis=-1)


@case(Normal(12, 5), Indices((12,), below=5))
def log_loss_and_accuracy(logits, labels):
    shifted = logits - logits.max(axis=1, keepdims=True)
    log_probs = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return -np.take_along_axis(log_probs, labels[:, None], axis=1).mean(), np.mean(logits.argmax(1) == labels)


@case(SAMPLES, Indices((20,), below=4), Weight(7, 4), 0.5)
def softmax_regression_step(x, labels, weights, rate):
    x = np.concatenate([x, np.ones((x.shape[0], 1), dtype=x.dtype)], axis=1)
    p = np.exp(x @ weights)
    p /= p.sum(axis=1, keepdims=True)
    p[np.arange(len(labels)), labels] -= 1
    return weights - rate * x.T @ p / len(labels)


@case(SAMPLES, Normal(4, 6))
def k_means_step(x, centres):
    nearest = np.argmin(((x[:, None] - centres) ** 2).sum(-1), axis=1)
    members = np.eye(len(centres), dtype=x.dtype)[nearest]
    return members.T @ x / np.maximum(members.sum(axis=0), 1)[:, None]


@case(Uniform(13), Normal(8, scale=0.5), Normal(3, scale=0.5))
def seasonal_trend_model(t, coefficients, levels):
    phases = 2 * np.pi * np.outer(t, np.arange(1, len(coefficients) // 2 + 1))
    return np.hstack([np.cos(phases), np.sin(phases)]) @ coefficients + np.tile(levels, 5)[: t.size]


@case(Positive(7, 7))
def normalised_graph_laplacian(affinity):
    adjacency = np.triu(affinity, k=1)
    adjacency = adjacency + adjacency.T
    scaling = np.diag(1 / np.sqrt(adjacency.sum(axis=1)))
    return np.eye(*adjacency.shape) - scaling @ adjacency @ scaling


@case(Normal(8, 11), 0.2)
def heat_equation_step(u, rate):
    new = u.copy()
    new[1:-1, 1:-1] += rate * (np.diff(u, n=2, axis=0)[:, 1:-1] + u[1:-1, 2:] - 2 * u[1:-1, 1:-1] + u[1:-1, :-2])
    return new


@case(Normal(9, 3), Normal(9, 3), Positive(9), 0.1)
def gravity_and_angular_momentum(position, velocity, mass, softening):
    offset = position[None] - np.tile(position[:, None], (1, len(position), 1))
    inverse_cubes = np.power(np.square(offset).sum(axis=-1) + softening, -1.5)
    acceleration = np.einsum("ijk,ij,j->ik", offset, inverse_cubes, mass)
    return acceleration, np.tensordot(mass, np.cross(position, velocity), axes=1)
