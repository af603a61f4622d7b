"""The kernels that read a quantised operand as it is."""

import numpy as np
import pytest
from harness import assert_close, blank, families, normal, wide
from weights import VARIANTS, assert_product, meaning, quantized, weight

import tilemm as tm
from tilemm.ir.primitives.groups import group_slices
from tilemm.kernels.sm90.tiling import Tiling
from tilemm.plan.problem import SplitK
from tilemm.plan.sm90.schedules import Multicast, Schedule
from tilemm.plan.sm90.tilings import DECODING_TILINGS
from tilemm.plan.target import TYPICAL

BF16, F16 = tm.bfloat16, tm.float16


def dense(x, w):
    return x @ w.mT


def on_a_gpu_unless(is_quick, backend):
    if not is_quick and backend.place != "gpu":
        pytest.skip("the emulator takes only a sample")


# The weight's type, and the other operand's.
TYPES = {"bfloat16": (BF16, BF16), "float16": (F16, F16), "mixed": (F16, BF16), "wide": (tm.float32, F16)}
QUICK = {
    "wgmma": ["int4 bfloat16", "int4-zeros mixed", "mxfp4 bfloat16", "nvfp4 wide", "int8-zeros float16"],
    "mma80": ["nf4 bfloat16", "float8-blocks float16"],
    "mma75": ["int4-zeros float16"],
    "register": ["nvfp4 mixed"],
}


@pytest.mark.on("mma", "register")
@pytest.mark.parametrize("types", TYPES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_each_element_has_the_bits_that_dequantising_gives(backend, variant, types):
    on_a_gpu_unless(f"{variant} {types}" in QUICK[backend.name.partition("-")[2]], backend)
    original, dtype = TYPES[types]
    backend.needs(dtype)
    w, chosen = weight(variant, 70, 352, dtype=original), np.arange(0, 352, 23)
    got = backend.fuse(dense)(np.eye(352, dtype=dtype)[chosen], w)
    np.testing.assert_array_equal(got, meaning(w).astype(dtype).T[chosen])


@pytest.mark.on("mma80", "wgmma")
@pytest.mark.parametrize("variant", ["int4-zeros", "mxfp4", "int4"])
def test_a_rows_nan_stays_in_that_row(backend, variant):
    on_a_gpu_unless(variant == "mxfp4", backend)
    values, x = normal(9, 201, dtype=BF16), normal(3, 201, dtype=BF16)
    values[4, 0] = np.nan
    got = backend.fuse(dense)(x, w := quantized(values, variant))
    assert np.isnan(got[:, 4]).all()
    assert_product(np.delete(got, 4, 1), x, np.delete(meaning(w), 4, 0).T)


SCHEDULES = [
    *(Schedule(tiling, True) for tiling in DECODING_TILINGS),
    Schedule(Tiling(128, 16, 2), True, split_k=SplitK(2, in_cluster=True)),
    Schedule(Tiling(64, 32, 1), True, split_k=SplitK(4, in_cluster=True)),
    Schedule(Tiling(128, 128, 2), True, Multicast.B),
]


@pytest.mark.on("wgmma")
@pytest.mark.parametrize("schedule", SCHEDULES, ids=lambda s: f"{s.tiling}, {s.cluster_size} blocks")
def test_every_schedule(backend, schedule):
    on_a_gpu_unless(schedule.cluster_size == 2, backend)
    backend.force(schedule)
    x, w = normal(schedule.tiling.n + 3, 1184, dtype=BF16), weight("int4-zeros", 270, 1184)
    assert_product(backend.fuse(dense)(x, w), x, meaning(w).T)


def gated(x, w, bias):
    gate, up = (x @ w.T + bias).chunk(2, -1)
    return tm.silu(gate) * up


FUNCTIONS = {
    "gated": gated,
    "alternating": lambda x, w, bias: (z := x @ w.T)[:, ::2] * z[:, 1::2],
    "on the left": lambda x, w, bias: tm.relu(w @ x.T + bias[:, None]),
    "reduced": lambda x, w, bias: tm.logsumexp(x @ w.T / 16, -1) + (x @ w.T).sum(0)[:5],
    "heads": lambda x, w, bias: (x @ w.T).reshape(5, 4, 18).swapaxes(0, 1),
    "backwards": lambda x, w, bias: (x @ w.T)[:, 60:3:-1],
    "a vector": lambda x, w, bias: w @ x[0] + bias,
    "with LoRA": lambda x, w, bias: x @ w.T + x[:, :8] @ (bias * bias[:8, None]),
}


@pytest.mark.on("cpu", "mma80", "wgmma")
@pytest.mark.parametrize("variant", ["int4", "float8-blocks"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_goes_with_any_epilogue(backend, name, variant):
    on_a_gpu_unless(backend.place == "cpu" or (name, variant) == ("gated", "float8-blocks"), backend)
    x, w, bias = normal(5, 640, dtype=BF16), weight(variant, 72, 640), normal(72, dtype=BF16)
    assert "expand" not in families(FUNCTIONS[name], x, w, bias)
    got = backend.fuse(FUNCTIONS[name], out_dtype="float32")(x, w, bias)
    assert_close(got, tm.fuse(FUNCTIONS[name])(wide(x), wide(meaning(w)), wide(bias)), 1e-2 if "LoRA" in name else 1e-4)


@pytest.mark.on("cpu", "mma80", "wgmma")
@pytest.mark.parametrize("variant", ["mxfp4", "float8-blocks"])
def test_groups(backend, variant):
    on_a_gpu_unless(backend.place == "cpu", backend)
    x, w, sizes = normal(90, 288, dtype=BF16), weight(variant, 4, 40, 288), np.int32([3, 0, 70, 9])
    got = backend.fuse(lambda x, w, sizes: tm.grouped_matmul(x, w.mT, sizes))(x, w, sizes)
    for rows, matrix in zip(group_slices(sizes, 90), meaning(w), strict=True):
        assert_product(got[rows], x[rows], matrix.T)
    assert not got[82:].any()


def layer(x, ids, weights, gate_up, down):
    return tm.mixture(lambda x, gate_up, down: gated(x, gate_up, 0) @ down.T, x, ids, weights, gate_up, down)


@pytest.mark.on("cpu", "mma80", "wgmma")
def test_a_mixture_reads_its_experts_as_they_are(backend):
    routed = normal(11, 96, dtype=BF16) / 8, np.arange(22).reshape(11, 2) * 7 % 5, normal(11, 2, dtype=BF16)
    params = weight("mxfp4", 4, 128, 96), weight("mxfp4", 4, 96, 64)
    assert "expand" not in families(layer, *routed, *params)
    assert_close(backend.fuse(layer)(*routed, *params), tm.fuse(layer)(*routed, *map(meaning, params)), 1e-2)


@pytest.mark.on("cpu", "mma80", "wgmma")
@pytest.mark.parametrize(
    "blocks", [((1, 128), (128, 128)), ((128, 128), (1, 128)), ((1, 256), (16, 128))], ids=["usual", "mirrored", "odd"]
)
@pytest.mark.parametrize("rows", [5, 150])
def test_float8_with_block_scales_on_both_operands(backend, blocks, rows):
    """Powers of two and small integers, so that every way of multiplying them is exact."""
    on_a_gpu_unless(
        backend.place == "cpu" or (rows == 150 and blocks[0][0] == 1 and backend.kernel == "wgmma"), backend
    )
    random = np.random.default_rng(0)

    def operand(rows, block):
        sizes = 2.0 ** random.integers(-2, 3, (-(-rows // block[0]), -(-400 // block[1])))
        values = random.integers(-2, 3, (rows, 400)) * 224.0
        values[:, :: block[1]] = 448
        return tm.quantize((values * np.kron(sizes, np.ones(block))[:rows, :400]).astype(BF16), "float8", block=block)

    x, w = operand(rows, blocks[0]), operand(300, blocks[1])
    assert families(dense, x, w) in (["wgmma"], ["wgmma", "pointwise"])
    got = backend.fuse(dense, out_dtype="float32")(x, w)
    np.testing.assert_array_equal(got, wide(meaning(x)) @ wide(meaning(w)).T)


@pytest.mark.parametrize("generation", [75, 80, 86, 90, 120])
@pytest.mark.parametrize("rows", [1, 16, 64, 256])
def test_a_layer_is_never_written_out(generation, rows):
    w = weight("int4", 32, 256, dtype=F16)._with_parts(
        [blank(14336, 2048, dtype=tm.uint8), blank(14336, 32, dtype=F16)]
    )
    launched = families(dense, blank(rows, 4096, dtype=F16), w, target=TYPICAL[generation])
    assert launched in (["wgmma"], ["mma"], ["mma", "pointwise"])
