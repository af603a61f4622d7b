"""Statistics, kernels, graphs, signals and iterative solvers, as they are written for torch."""

import math

import torch
import torch.nn.functional as F

from .cases import Cases, Indices, Normal, Positive, Weight

CASES = Cases()


@CASES.register(Normal(30, 4))
def moments_and_quartiles(x):
    z = (x - x.mean(0)) / x.std(0)
    return z.pow(3).mean(0), z.pow(4).mean(0) - 3, torch.quantile(x, 0.75, dim=0), torch.corrcoef(x.T)


@CASES.register(Normal(20), Normal(15))
def kolmogorov_smirnov_distance(a, b):
    points = torch.cat([a, b])
    below = [torch.searchsorted(x.sort().values, points, right=True).to(x.dtype) / len(x) for x in (a, b)]
    return (below[0] - below[1]).abs().max()


@CASES.register(Normal(20, 3), Normal(4, 3), Positive(4, 3), Normal(4))
def gaussian_mixture_step(x, means, variances, logits):
    logs = -0.5 * (((x[:, None] - means) ** 2 / variances).sum(-1) + (2 * math.pi * variances).log().sum(-1))
    shares = (logs + logits.log_softmax(0)).softmax(1)
    return shares.T @ x / shares.sum(0).unsqueeze(1)


@CASES.register(Normal(12, 2), Normal(12))
def gaussian_process_likelihood(x, y):
    factor = torch.linalg.cholesky(torch.exp(-0.5 * torch.cdist(x, x) ** 2) + 0.1 * torch.eye(12, dtype=x.dtype))
    return -0.5 * y @ torch.cholesky_solve(y[:, None], factor)[:, 0] - factor.diagonal().log().sum()


@CASES.register(Normal(14, 3), Normal(14, 2))
def independence_criterion(x, y):
    n = x.shape[0]
    centring = torch.eye(n, dtype=x.dtype) - 1 / n
    k, other = torch.exp(-torch.cdist(x, x, p=1)), (1 + y @ y.T) ** 3
    return torch.trace(k @ centring @ other @ centring) / (n - 1) ** 2


@CASES.register(Normal(10, 4), Normal(4, 16))
def random_fourier_features(x, frequencies):
    features = torch.exp(1j * (x @ frequencies)) / math.sqrt(frequencies.shape[1])
    return (features @ features.mH).real


@CASES.register(Normal(9, 4), Indices((2, 25), 9), Weight(4, 4))
def graph_convolution(x, edges, weight):
    source, target = edges
    degrees = torch.ones(len(x), dtype=x.dtype).index_add(0, target, torch.ones_like(target, dtype=x.dtype))
    messages = x[source] * (degrees[source] * degrees[target]).rsqrt().unsqueeze(-1)
    return torch.relu(torch.zeros_like(x).index_add_(0, target, messages) @ weight)


@CASES.register(Positive(8, 8), Normal(8, 2), Normal(4))
def chebyshev_graph_filter(affinity, signal, coefficients):
    scale = affinity.sum(1).pow(-0.5)
    shifted = -scale[:, None] * affinity * scale
    terms = [signal, shifted @ signal]
    while len(terms) < len(coefficients):
        terms.append(2 * shifted @ terms[-1] - terms[-2])
    return torch.einsum("k,knd->nd", coefficients, torch.stack(terms))


@CASES.register(Normal(96))
def spectrogram(signal):
    window = torch.hann_window(16, dtype=signal.dtype)
    return torch.stft(signal, 16, hop_length=8, window=window, return_complex=True).abs().log1p()


@CASES.register(Normal(2, 3, 20), Normal(3, 4, 5, 2))
def fourier_layer(x, weight):
    spectrum = torch.fft.rfft(x, norm="ortho")
    mixed = torch.einsum("bik,iok->bok", spectrum[..., :5], torch.view_as_complex(weight))
    return F.gelu(torch.fft.irfft(mixed, n=x.size(-1), norm="ortho"))


@CASES.register(Normal(8, 6), Normal(8, 6))
def phase_correlation(first, second):
    cross = torch.fft.fft2(first) * torch.fft.fft2(second).conj()
    return torch.fft.fftshift(torch.fft.ifft2(cross / cross.abs()).real)


@CASES.register(Normal(4, 6, 2), Normal(6, 2), 0.1)
def matched_filter(channel, received, noise):
    h, y = torch.complex(channel[..., 0], channel[..., 1]), torch.view_as_complex(received)
    estimate = h.conj() @ y / (torch.linalg.vector_norm(h, dim=1) ** 2 + noise)
    return estimate.abs(), estimate.angle()


@CASES.register(Normal(6, 10))
def newton_schulz_orthogonalisation(gradient):
    x = gradient / (gradient.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x


@CASES.register(Weight(12, 20), Normal(12), 0.05)
def soft_thresholding_for_the_lasso(a, b, penalty):
    step, x = 1 / torch.linalg.matrix_norm(a) ** 2, a.new_zeros(a.shape[1])
    for _ in range(8):
        moved = x - step * a.t().mv(a @ x - b)
        x = moved.sign() * (moved.abs() - step * penalty).clamp(min=0)
    return x


@CASES.register(Weight(10, 10), Normal(10))
def lanczos(root, start):
    a, basis, diagonal = root + root.T, [F.normalize(start, dim=0)], []
    for _ in range(4):
        w, known = a @ basis[-1], torch.stack(basis)
        diagonal.append(torch.dot(w, basis[-1]))
        basis.append(F.normalize(w - known.T @ (known @ w), dim=0))
    return torch.stack(diagonal)
