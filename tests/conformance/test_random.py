"""Seeded property tests over shapes, strides, offsets, batches, types and epilogues, on every backend."""

import numpy as np
from harness import BACKENDS, Guarded, assert_exact, cut_from_nan, integers, wide
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import tilemm as tm

TYPES = [tm.float16, tm.bfloat16, tm.float32, tm.float64, tm.int32, tm.int64, tm.int8, tm.float8_e4m3fn]
SIZES = st.sampled_from([1, 2, 3, 8, 17, 32, 63, 64, 65, 72, 128, 136, 200, 264])
LAYOUTS = st.fixed_dictionaries(
    {"order": st.sampled_from("CCF"), "padding": st.sampled_from([0, 0, 1, 8]), "offset": st.sampled_from([0, 0, 1, 8])}
)
# Each keeps small whole numbers exact, so that the right bits are known. `xp` is tilemm or NumPy.
STEPS = [
    lambda xp, z, v: z + v,
    lambda xp, z, v: v - z,
    lambda xp, z, v: z * v,
    lambda xp, z, v: xp.maximum(z, v),
    lambda xp, z, v: xp.where(z > v, z, -v),
    lambda xp, z, v: xp.abs(z) // (xp.abs(v) + 1),
    lambda xp, z, v: z % 7 + xp.sign(v),
    lambda xp, z, v: xp.clip(z, -9, 9) * xp.square(v),
]


@st.composite
def calls(draw, types):
    dtype = draw(st.sampled_from(types))
    m, n, k = draw(SIZES), draw(SIZES), draw(SIZES)
    a_batch, b_batch = draw(st.sampled_from([((), ()), ((), ()), ((2,), ()), ((), (2,)), ((3,), (3,)), ((2, 1), (2,))]))
    batch = np.broadcast_shapes(a_batch, b_batch)

    def array(shape, dtype, number):
        laid_out = cut_from_nan(integers(*shape, dtype=dtype, seed=number), **draw(LAYOUTS))
        return laid_out[..., ::-1] if shape and draw(st.integers(0, 9)) == 9 else laid_out

    shapes = st.sampled_from([(n,), (m, 1), (m, n), (*batch, m, n), (*batch, 1, 1), ()])
    steps = draw(st.lists(st.sampled_from(STEPS), max_size=3))
    input_types = st.sampled_from([dtype, tm.float32, tm.int8])
    inputs = [array(draw(shapes), draw(input_types), 2 + number) for number in range(len(steps))]
    out = Guarded(
        (*batch, m, n),
        draw(st.sampled_from([dtype, dtype, tm.float32] if dtype.itemsize > 1 else [tm.float32])),
        **draw(LAYOUTS),
    )
    return array((*a_batch, m, k), dtype, 0), array((*b_batch, k, n), dtype, 1), steps, inputs, out


def test_random_calls(backend):
    @given(calls([dtype for dtype in TYPES if backend.multiplies(dtype, "split")]))
    @settings(max_examples=12 if backend.place == "emulator" else 30)  # there, each one is a build
    @seed(BACKENDS.index(backend.name))
    def check(call):
        check_call(backend, *call)

    check()


def check_call(backend, a, b, steps, inputs, out):
    def function(xp, a, b, inputs):
        z = a @ b
        for step, value in zip(steps, inputs, strict=True):
            z = step(xp, z, value)
        return z

    backend.fuse(lambda a, b, *inputs: function(tm, a, b, inputs), precision="split")(a, b, *inputs, out=out.array)
    assert_exact(out.checked(), function(np, wide(a), wide(b), list(map(wide, inputs))))
