"""Every operand type and precision, on every backend."""

import numpy as np
import pytest
from harness import assert_exact, assert_right, blank, cut_from_nan, families, integers, normal, plan_of, wide

import tilemm as tm
from tilemm.kernels.sm90.tiling import Tiling
from tilemm.plan.problem import SplitK
from tilemm.plan.sm90.schedules import Multicast, Schedule
from tilemm.plan.target import TYPICAL

E4M3, E5M2 = tm.float8_e4m3fn, tm.float8_e5m2
KINDS = {
    "int8": (tm.int8, "ieee"),
    "e4m3": (E4M3, "ieee"),
    "int32": (tm.int32, "ieee"),
    "int64": (tm.int64, "ieee"),
    "split": (tm.float32, "split"),
    "tf32": (tm.float32, "tf32"),
    "float64": (tm.float64, "ieee"),
}
ON_WGMMA = [kind for kind in KINDS if kind != "float64"]
ONE_OF_EACH = ("cpu", "gpu", "emulator-mma80", "emulator-wgmma")  # the emulator's builds are what takes time


def product(a, b):
    return a @ b


def full_range(*shape, dtype, seed=0):
    limits = np.iinfo(dtype)
    values = np.random.default_rng([seed, *shape]).integers(limits.min, limits.max, shape, dtype, endpoint=True)
    values.flat[:3] = limits.min, limits.max, limits.max
    return values


def exact_operands(kind, *shapes):
    """Operands whose product has one right answer, and copies in which NumPy finds it."""
    dtype = KINDS[kind][0]
    if dtype.kind == "i":
        found = [full_range(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]
        return found, [array.astype(np.promote_types(dtype, np.int32)) for array in found]
    found = [integers(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]
    return found, list(map(wide, found))


@pytest.mark.on("cpu", "emulator", "gpu", "mma89", "mma90")
@pytest.mark.parametrize("kind", KINDS)
def test_a_ragged_product_with_an_epilogue(backend, kind):
    dtype, precision = KINDS[kind]
    backend.needs(dtype, precision)
    (a, b), (exact_a, exact_b) = exact_operands(kind, (70, 272), (272, 76))
    bias = integers(76, dtype=np.int8)
    got = backend.run(lambda a, b, bias: tm.relu(a @ b + bias), a, b, bias, precision=precision)
    assert_exact(got, np.maximum(exact_a @ exact_b + bias, 0))


@pytest.mark.on(*ONE_OF_EACH)
@pytest.mark.parametrize("kind", KINDS)
def test_layouts_batches_and_tails(backend, kind):
    dtype, precision = KINDS[kind]
    backend.needs(dtype, precision)
    cases = [(131, "FF", 1, 1), (7, "CC", 3, 0), (64, "FF", 0, 0), (1, "CF", 0, 0)]
    for k, orders, padding, offset in cases[: 2 if backend.place == "emulator" else None]:
        (a, b), (exact_a, exact_b) = exact_operands(kind, (2, 1, 36, k), (3, k, 40))
        a, b = (cut_from_nan(x, order, padding, offset) for x, order in zip((a, b), orders, strict=True))
        assert_exact(backend.run(product, a, b, precision=precision), exact_a @ exact_b)
        assert_exact(backend.run(product, a[..., ::-1], b[:, ::-1], precision=precision), exact_a @ exact_b)


@pytest.mark.on("cpu", "gpu", "emulator-wgmma")
@pytest.mark.parametrize("kind", KINDS)
def test_two_products_and_a_reduction(backend, kind):
    dtype, precision = KINDS[kind]
    backend.needs(dtype, precision)
    arrays, exact = exact_operands(kind, (72, 160), (80, 160), (80, 160), (72, 32), (80, 32))

    def sharing_a(a, b, c, d, e):
        return (a @ b.T - a @ c.T * 2).max(axis=1)

    def in_turn(a, b, c, d, e):
        return a @ b.T - d @ e.T * 2

    for function in (sharing_a, in_turn):
        assert_exact(backend.run(function, *arrays, precision=precision), function(*exact))


@pytest.mark.on("wgmma")
@pytest.mark.parametrize("kind", ON_WGMMA)
@pytest.mark.parametrize(
    "schedule",
    [
        Schedule(Tiling(128, 128, 2), multicast=Multicast.B),
        Schedule(Tiling(64, 32, 1), swap=True, split_k=SplitK(3, in_cluster=True)),
        Schedule(Tiling(64, 64, 1), False, Multicast.A, SplitK(2)),
    ],
    ids=["multicast", "swapped and split in a cluster", "split"],
)
def test_schedules(backend, kind, schedule):
    backend.force(schedule)
    (a, b), (exact_a, exact_b) = exact_operands(kind, (30 if schedule.swap else 136, 656), (72, 656))
    assert_exact(backend.run(lambda a, b: a @ b.T, a, b, precision=KINDS[kind][1]), exact_a @ exact_b.T)


@pytest.mark.on("wgmma")
@pytest.mark.parametrize("kind", ["e4m3", "split"])
def test_strips_that_share_their_partial_sums(backend, kind):
    backend.force(Schedule(Tiling(256, 128, 2)))
    (a, b), (exact_a, exact_b) = exact_operands(kind, (300, 272), (136, 272))
    assert_exact(backend.run(lambda a, b: a @ b.T, a, b, precision=KINDS[kind][1]), exact_a @ exact_b.T)


def test_integers_never_pass_through_floats(backend):
    a = np.full((4, 3), 2**24 + 1, np.int32)
    assert_exact(backend.matmul(a, np.ones((3, 2), np.int32)), np.full((4, 2), 50331651))
    a = np.full((16, 2049), 127, np.int8)
    assert_exact(backend.matmul(a, a.T), np.full((16, 16), 33048321))
    assert_exact(backend.matmul(np.array([[2**53 + 1]]), np.array([[1]])), np.array([[2**53 + 1]]))


@pytest.mark.on("cpu", "gpu", "emulator-register", "emulator-mma75", "emulator-wgmma")
def test_int32_can_sum_in_int64(backend):
    a, b = full_range(40, 40, dtype=np.int32), full_range(40, 40, dtype=np.int32, seed=1)
    assert_exact(backend.matmul(a, b, out_dtype=tm.int64), a.astype(np.int64) @ b.astype(np.int64))
    a, b = a >> 4, b >> 4
    got = backend.run(lambda a, b, p: tm.matmul(a, b, out_dtype=tm.int64) % p, a, b, 1_000_003)
    assert_exact(got, (a.astype(object) @ b.astype(object) % 1_000_003).astype(np.int64))


@pytest.mark.on(*ONE_OF_EACH)
@pytest.mark.parametrize(
    ("dtype", "result"), [(np.uint8, np.int32), (np.uint8, np.int64), (np.int32, np.int64), (np.int64, np.int64)]
)
def test_partial_sums_of_bytes_do_not_overflow(backend, dtype, result):
    """Every byte is 255, and 33,026 such products pass 2^31."""
    depth = 2200 if backend.place == "emulator" and dtype != np.uint8 else 70016
    a = np.full((8, depth), -1).astype(dtype)
    got = backend.matmul(a, a.T, out_dtype=result, batch_invariant=True)
    assert_exact(got, a.astype(result) @ a.T.astype(result))


@pytest.mark.on("cpu", "emulator", "gpu", "mma89")
def test_mixed_operands_of_one_byte(backend):
    a, b = full_range(40, 48, dtype=np.int8), full_range(44, 48, dtype=np.uint8)
    assert_exact(backend.matmul(a, b.T), a.astype(np.int32) @ b.T.astype(np.int32))
    a, b = normal(8, 48, dtype=E4M3), normal(200, 48, dtype=E5M2)  # few rows, so that the operands may be swapped
    got = backend.matmul(a, b.T)
    assert got.dtype == tm.bfloat16
    assert_right(got, a, b.T)


@pytest.mark.on(*ONE_OF_EACH, "mma89")
@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_every_float8_value_is_read_exactly(backend, dtype):
    a = np.zeros((256, 16), dtype)
    a[:, 5] = np.arange(256, dtype=np.uint8).view(dtype)
    assert_exact(backend.matmul(a, np.ones((8, 16), dtype).T, out_dtype=tm.float32), wide(a[:, [5] * 8]))


@pytest.mark.on("cpu", "gpu", "emulator-wgmma", "mma89")
def test_the_error_of_float8_sums_does_not_grow_with_k(backend):
    rows, depth = (8, 16384) if backend.place == "emulator" else (128, 65536)
    options = {"out_dtype": tm.float32, "batch_invariant": True}
    ones = np.ones((rows, depth), E4M3)
    assert_exact(backend.matmul(ones, ones.T, **options), np.full((rows, rows), depth))
    a, b = np.random.default_rng(0).random((2, rows, depth), np.float32).astype(E4M3)
    errors = []
    for k in (256, depth):
        got = backend.matmul(a[:, :k], b[:, :k].T, **options)
        assert_right(got, a[:, :k], b[:, :k].T)
        errors.append(np.abs(got / (wide(a[:, :k]) @ wide(b[:, :k]).T) - 1).max())
    assert errors[1] <= max(errors[0], 2e-5)


@pytest.mark.on("gpu", "emulator-wgmma")
def test_the_float8_bound_holds_where_one_term_hides_the_rest(backend):
    a = np.repeat(np.arange(1, 120, dtype=np.uint8).view(E4M3)[:, None], 256, axis=1)
    a[:, ::128] = 256
    assert_right(backend.matmul(a, a.T, out_dtype=tm.float32), a, a.T)


@pytest.mark.on("mma80", "gpu-mma75", "gpu-wgmma")
@pytest.mark.parametrize("kind", ["float32", "float16", "int32", "split", "float64"])
def test_the_planner_splits_a_deep_k_on_the_lower_rungs_too(backend, kind):
    dtype, precision = KINDS.get(kind) or (np.dtype(kind), "ieee")
    for m, k, orders in ((70, 2100, "CF"), (3, 1003, "FC"))[: 1 if backend.place == "emulator" else 2]:
        a, b = integers(m, k, dtype=dtype, order=orders[0]), integers(k, 40, dtype=dtype, order=orders[1])
        options = {"kernel": "auto", "precision": precision}
        assert "split-K" in str(plan_of(product, (a, b), TYPICAL[80], **options))
        assert_exact(backend.run(lambda a, b: tm.relu(a @ b), a, b, **options), np.maximum(wide(a) @ wide(b), 0))


@pytest.mark.on(*ONE_OF_EACH)
def test_quantised_layers_with_scales(backend):
    x, w = full_range(72, 96, dtype=np.int8), full_range(80, 96, dtype=np.int8, seed=1)
    rows, columns = (2.0 ** -(np.arange(size) % 3 + 3).astype(np.float32) for size in (72, 80))

    def scaled(x, w, rows, columns, scale):
        return x @ w.T * rows[:, None] * columns * scale

    got = backend.run(lambda *args: tm.round(scaled(*args)).astype(tm.int8), x, w, rows, columns, 0.5)
    assert_exact(got, np.clip(np.rint(scaled(wide(x), wide(w), rows, columns, 0.5)), -128, 127))
    x, w = integers(72, 96, dtype=E4M3), integers(80, 96, dtype=E4M3)
    exact = scaled(wide(x), wide(w), rows, columns, 1024.0)
    assert exact.max() > 448
    assert_exact(backend.run(scaled, x, w, rows, columns, 1024.0, dtype=E4M3), np.clip(exact, -448, 448))


@pytest.mark.on(*ONE_OF_EACH)
def test_split_keeps_any_finite_magnitude(backend):
    a, b = normal(40, 100, dtype=np.float32), normal(100, 48, dtype=np.float32)
    a = np.ldexp(a, np.resize([0, 124, -124, -140, 60, -60, 20], 40)[:, None])
    b = np.ldexp(b, np.resize([0, -124, 124, -140, 60], 48))
    a[9], b[:, 11], a[10], a[14, ::2] = 0, 0, np.finfo(np.float32).max, a[14, ::2] * np.float32(2**-30)
    got = backend.run(product, a, b, precision="split")
    with np.errstate(over="ignore"):
        in_range = np.abs(wide(a)) @ np.abs(wide(b)) < 3e38
    # Plain float32 rounds each term that is subnormal, and can overflow on the way.
    compared = True if backend.kernel in ("mma", "wgmma") else in_range & (np.abs(wide(a)) @ np.abs(wide(b)) > 1e-36)
    assert_right(np.where(compared, got, 0), a, b, lambda z: np.where(compared, z, 0), "split")
    assert not got[9].any()
    assert not got[:, 11].any()


@pytest.mark.on(*ONE_OF_EACH)
@pytest.mark.parametrize("precision", ["split", "tf32"])
def test_infinity_and_nan_travel_as_in_numpy(backend, precision):
    backend.needs(tm.float32, precision)
    a, b = integers(40, 100, dtype=np.float32), integers(100, 48, dtype=np.float32)
    a[1, 3], a[2, 3], a[3, 99], a[4, :2], a[5], b[3, 7], b[50, 9] = (
        np.inf,
        -np.inf,
        np.nan,
        np.inf,
        np.inf,
        np.inf,
        np.nan,
    )
    a.view(np.uint32)[6, 0] = 0x7F800001  # a NaN that is all in the bits that tf32 drops
    with np.errstate(invalid="ignore"):
        exact = (wide(a)[:, :, None] * wide(b)).sum(axis=1)
    assert_exact(backend.run(product, a, b, precision=precision), exact)


@pytest.mark.on("cpu", "emulator", "gpu")
def test_tf32_rounds_to_nearest_even(backend):
    backend.needs(tm.float32, "tf32")
    given = 1 + np.array([1, 2, 3, 4, 5, 6, 7, 4095]) * 2.0**-12
    rounded = 1 + np.array([0, 0, 4, 4, 4, 8, 8, 4096]) * 2.0**-12
    a, eye = (np.array([[1], [-(2.0**100)]]) * given).astype(np.float32), np.eye(8, dtype=np.float32)
    exact = np.array([[1], [-(2.0**100)]]) * rounded
    assert_exact(backend.matmul(a, eye, precision="tf32"), exact)
    assert_exact(backend.matmul(eye, a.T, precision="tf32"), exact.T)


@pytest.mark.on(*ONE_OF_EACH)
@pytest.mark.parametrize("precision", ["split", "tf32"])
def test_random_float32_is_within_its_bound(backend, precision):
    backend.needs(tm.float32, precision)
    for depth in (4, 100):
        a, b = np.exp(2 * normal(40, depth, dtype=np.float32)), np.exp(2 * normal(depth, 48, dtype=np.float32))
        assert_right(backend.run(product, a, b, precision=precision), a, b, precision=precision)


@pytest.mark.on("gpu-wgmma", "emulator-wgmma")
def test_split_has_the_same_bits_when_its_operands_are_swapped(backend):
    a, b = normal(32, 512, dtype=np.float32), normal(512, 128, dtype=np.float32)
    results = set()
    for swap in (False, True):
        backend.force(Schedule(Tiling(64, 32, 1), swap))
        results.add(backend.run(product, a, b, precision="split").tobytes())
    assert len(results) == 1


def test_a_product_inside_a_function_can_have_its_own_precision():
    a, eye = np.full((8, 8), 1 + 2.0**-12, np.float32), np.eye(8, dtype=np.float32)

    def three(a, eye):
        return tm.matmul(a, eye, precision="tf32"), tm.matmul(a, eye, precision="ieee"), tm.matmul(a, eye)

    for precision, expected in ((None, [1, a[0, 0], a[0, 0]]), ("tf32", [1, a[0, 0], 1])):
        assert [result[0, 0] for result in tm.fuse(three, precision=precision)(a, eye)] == expected


def test_gradients_have_their_products_precision():
    torch = pytest.importorskip("torch")
    a, b = torch.ones(1, 1, requires_grad=True), torch.full((1, 1), 1 + 2.0**-12)
    for function in (tm.fuse(product, precision="tf32"), tm.fuse(lambda a, b: tm.matmul(a, b, precision="tf32"))):
        assert torch.autograd.grad(function(a, b), a)[0] == 1


@pytest.mark.parametrize("kind", ["int32", "int64", "split"])
@pytest.mark.parametrize("order", ["NT", "TN"])
def test_split_operands_take_their_own_size_again_and_small_ones_are_not_split(kind, order):
    dtype, precision = KINDS[kind]
    a, b = blank(4096, 4096, dtype=dtype), blank(4096, 4096, dtype=dtype)
    plan = plan_of(product, (a, b.T) if order == "NT" else (a.T, b), precision=precision)
    assert plan.launches[-1].kernel.config.family == "wgmma"
    assert plan.workspace_bytes <= 1.001 * (a.nbytes + b.nbytes)
    for small in (blank(16, 16, dtype=dtype), blank(70001, 4, 4, dtype=dtype)):
        assert families(product, small, small, precision=precision) in (["shared"], ["register"])


@pytest.mark.parametrize("dtype", [np.clongdouble, np.longdouble, "U1", object], ids=str)
def test_other_types_get_the_list_of_those_that_work(dtype):
    a = np.zeros((4, 4), dtype)
    with pytest.raises(tm.DTypeError, match=r"float16, bfloat16, float32, float64.*int8"):
        tm.matmul(a, a)
