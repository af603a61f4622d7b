"""Statistics, kernels, graphs, signals and iterative solvers, in the names that NumPy and jax.numpy share."""

from .cases import Cases, Indices, Mask, Normal, Positive, Weight


def written_in(np):
    cases = Cases()

    @cases.register(Normal(40, 5))
    def robust_scores(x):
        centre = np.median(x, axis=0)
        low, high = np.percentile(x, np.array([25, 75]), axis=0)
        return (x - centre) / (high - low)

    @cases.register(Normal(30, 4))
    def spearman_correlations(x):
        ranks = np.argsort(np.argsort(x, axis=0), axis=0)
        return np.corrcoef(ranks, rowvar=False)

    @cases.register(Normal(50, 3), Normal(50))
    def ridge_by_a_solve(x, y):
        return np.linalg.solve(x.T @ x + 0.1 * np.eye(3), x.T @ y)

    @cases.register(Normal(20, 3), Normal(25, 3))
    def mean_discrepancy_with_the_median_width(x, y):
        both = np.concatenate([x, y])
        squares = ((both[:, None] - both) ** 2).sum(-1)
        kernel = np.exp(-squares / np.median(squares[np.triu_indices(len(both), 1)]))
        return kernel[:20, :20].mean() + kernel[20:, 20:].mean() - 2 * kernel[:20, 20:].mean()

    @cases.register(Normal(60), Normal(9))
    def density_and_histogram(samples, grid):
        width = 1.06 * samples.std() * len(samples) ** -0.2
        density = np.exp(-0.5 * ((grid[:, None] - samples) / width) ** 2).mean(1) / (width * np.sqrt(2 * np.pi))
        return density, np.histogram(samples, bins=8, range=(-2, 2))[0]

    @cases.register(Mask(12, 12))
    def triangles_and_reach(links):
        adjacency = (links & links.T) & ~np.eye(12, dtype=bool)
        counts = adjacency.astype(np.int32)
        reach = adjacency | np.eye(12, dtype=bool)
        return np.trace(counts @ counts @ counts) // 6, reach @ reach @ reach

    @cases.register(Positive(10, 10), 0.85)
    def page_rank(weights, damping):
        steps = weights / weights.sum(axis=1, keepdims=True)
        ranks = np.full(10, 0.1)
        for _ in range(20):
            ranks = damping * ranks @ steps + (1 - damping) / len(ranks)
        return ranks

    @cases.register(Positive(7, 7))
    def shortest_paths(lengths):
        for k in range(len(lengths)):
            lengths = np.minimum(lengths, lengths[:, k, None] + lengths[k])
        return lengths

    @cases.register(Normal(15, 3), Indices((15,), 4))
    def nearest_neighbour_votes(points, labels):
        distances = np.linalg.norm(points[:, None] - points, axis=-1)
        nearest = np.argsort(distances, axis=1)[:, 1:4]
        return np.eye(4)[labels[nearest]].sum(1), np.sort(distances, axis=1)[:, 3]

    @cases.register(Normal(4, 48), 100.0)
    def welch_spectrum(segments, rate):
        window = np.hanning(segments.shape[1])
        power = np.abs(np.fft.rfft(segments * window)) ** 2
        return np.fft.rfftfreq(segments.shape[1], 1 / rate), power.mean(0) / (rate * (window**2).sum())

    @cases.register(Normal(8, 30), Normal(8, 30), Normal(11))
    def beamformer(real, imag, angles):
        snapshots = real + 1j * imag
        covariance = snapshots @ snapshots.conj().T / snapshots.shape[1]
        steering = np.exp(-1j * np.pi * np.outer(np.arange(8), np.sin(angles)))
        return 10 * np.log10(np.einsum("ia,ij,ja->a", steering.conj(), covariance, steering).real)

    @cases.register(Normal(37), Normal(5))
    def filtered_twice(signal, taps):
        size = len(signal) + len(taps) - 1
        by_fft = np.fft.irfft(np.fft.rfft(signal, size) * np.fft.rfft(taps, size), size)
        return by_fft, np.convolve(signal, taps, "same"), np.correlate(signal, signal, "full")

    @cases.register(Normal(12, 10))
    def spectral_poisson_solve(source):
        rows, columns = np.meshgrid(np.fft.fftfreq(12), np.fft.fftfreq(10), indexing="ij")
        squares = (2 * np.pi) ** 2 * (rows**2 + columns**2)
        spectrum = np.fft.fft2(source) / np.where(squares == 0, 1, -squares)
        return np.fft.ifft2(spectrum).real, np.fft.fftshift(np.abs(spectrum))

    @cases.register(Normal(32))
    def instantaneous_phase(signal):
        frequencies = np.fft.fftfreq(len(signal))
        analytic = np.fft.ifft(np.fft.fft(signal) * (1 + np.sign(frequencies)))
        return np.abs(analytic), np.unwrap(np.angle(analytic))

    @cases.register(Weight(16, 16), Normal(16))
    def conjugate_gradients(root, b):
        a = root @ root.T + np.eye(16)
        x, residual, direction = np.zeros_like(b), b, b
        for _ in range(6):
            image = a @ direction
            step = (residual @ residual) / (direction @ image)
            x, following = x + step * direction, residual - step * image
            direction = following + (following @ following) / (residual @ residual) * direction
            residual = following
        return x, np.linalg.norm(residual)

    @cases.register(Positive(9, 11), 0.5)
    def sinkhorn(cost, blur):
        kernel, v = np.exp(-cost / blur), np.ones(cost.shape[1])
        for _ in range(10):
            u = 1 / (len(cost) * (kernel @ v))
            v = 1 / (cost.shape[1] * (kernel.T @ u))
        return np.diag(u) @ kernel @ np.diag(v)

    return cases
