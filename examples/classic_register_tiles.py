"""Register-tiled float32 at 4096x8192x4096, layout NT, with 16 of K at a time. Needs torch.

python examples/classic_register_tiles.py    # on the GPU, or small and on the emulator
"""

import torch
from timing import milliseconds

import tilemm as tm


def main():
    on_gpu = torch.cuda.is_available()
    m, n, k = (4096, 8192, 4096) if on_gpu else (128, 256, 128)
    a, b = (torch.randn(rows, k, device="cuda" if on_gpu else "cpu") for rows in (m, n))
    options = {"kernel": tm.Config("register", tile=(128, 128, 16)), "device": "cuda" if on_gpu else "emulator"}

    torch.testing.assert_close(tm.matmul(a, b.T, **options).double(), a.double() @ b.double().T, rtol=0, atol=5e-3)
    time = milliseconds(lambda: tm.matmul(a, b.T, **options))
    place = torch.cuda.get_device_name() if on_gpu else "the emulator, which tells nothing of a GPU's speed"
    print(f"{m}x{n}x{k} matches float64: {time:.3f} ms, {2e-6 * m * n * k / time:.1f} GFLOP/s on {place}.")


if __name__ == "__main__":
    main()
