"""Kernels 0 to 3 side by side in float32, with their errors. Kernel 0 is the vendor's library. Needs torch.

python examples/classic_four_kernels.py    # on the GPU, or small and on the emulator
"""

from functools import partial

import torch
from timing import milliseconds

import tilemm as tm


def main():
    on_gpu = torch.cuda.is_available()
    device, size = ("cuda", 2048) if on_gpu else ("emulator", 96)
    # Relative errors mean something only where the terms do not cancel.
    a, b = torch.rand(2, size, size, device="cuda" if on_gpu else "cpu")
    exact = a.double() @ b.double()
    kernels = {"torch": torch.matmul}
    kernels |= {name: partial(tm.matmul, kernel=name, device=device) for name in ("naive", "shared", "register")}

    print(f"{size}x{size}x{size} on {device}\nkernel      max error  mean error" + "        ms" * on_gpu)
    for number, (name, kernel) in enumerate(kernels.items()):
        errors = (kernel(a, b) / exact - 1).abs()
        time = f"{milliseconds(partial(kernel, a, b)):10.3f}" if on_gpu else ""
        print(f"{number} {name:<10}{errors.max():9.1e}{errors.mean():12.1e}{time}")
        assert errors.max() < 1e-5
    print("Each matches float64.")


if __name__ == "__main__":
    main()
