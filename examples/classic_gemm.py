"""float16 alpha * a @ b + beta * c in place, with B and C column-major, on the 128x128x32 tile of the mma kernel.

python examples/classic_gemm.py    # on the GPU, or small and on the emulator
"""

import numpy as np
from where import has_gpu

import tilemm as tm


def main():
    device, (m, n, k) = ("cuda", (2048, 1024, 512)) if has_gpu() else ("emulator:sm_80", (256, 128, 96))
    rng = np.random.default_rng(0)
    a = rng.standard_normal((m, k)).astype(np.float16)
    b, c = (rng.standard_normal(shape).astype(np.float16, order="F") for shape in ((k, n), (m, n)))
    exact = 1.5 * a.astype(np.float64) @ b.astype(np.float64) - 0.5 * c.astype(np.float64)

    tm.gemm(a, b, c, alpha=1.5, beta=-0.5, out=c, kernel=tm.Config("mma", tile=(128, 128, 32)), device=device)
    np.testing.assert_allclose(c, exact, rtol=1e-3, atol=1e-3)
    print(f"{m}x{n}x{k} on {device} matches float64.")


if __name__ == "__main__":
    main()
