"""float16 relu(a @ b), on the shared-memory kernel and on the planner's own choice.

python examples/classic_relu.py    # on the GPU, or small and on the emulator
"""

import numpy as np
from where import has_gpu

import tilemm as tm


@tm.fuse
def layer(a, b):
    return tm.relu(a @ b)


def main():
    device, size = ("cuda", 1024) if has_gpu() else ("emulator", 128)
    a, b = np.random.default_rng(0).standard_normal((2, size, size)).astype(np.float16)
    exact = np.maximum(a.astype(np.float64) @ b.astype(np.float64), 0)
    for kernel in ("shared", "auto"):
        function = layer.with_options(device=device, kernel=kernel)
        print(function.explain(a, b))
        np.testing.assert_allclose(function(a, b), exact, rtol=1e-3, atol=1e-3)
        print(f"kernel={kernel!r} matches float64.\n")


if __name__ == "__main__":
    main()
