"""A TensorFlow op for int32 and float32 matrices, on the shared-memory kernel.

python examples/classic_tensorflow_op.py    # on the GPU, or on the emulator
"""

import numpy as np
import tensorflow as tf
from where import has_gpu

import tilemm as tm


def main():
    device = "cuda" if has_gpu() else "emulator"  # TensorFlow keeps int32 tensors on the host, so it must be named

    @tf.function
    def op(a, b):
        return tm.matmul(a, b, kernel="shared", device=device)

    rng = np.random.default_rng(0)
    for dtype in (np.int32, np.float32):
        a, b = (tf.constant(rng.integers(-9, 10, shape).astype(dtype)) for shape in ((70, 45), (45, 33)))
        np.testing.assert_array_equal(op(a, b), tf.matmul(a, b))
        print(f"{dtype.__name__} on {device} matches tf.matmul.")


if __name__ == "__main__":
    main()
