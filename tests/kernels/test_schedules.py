"""Every schedule of the Hopper kernel, and every tile of the others, whether or not the planner would choose it."""

import itertools

import numpy as np
import pytest
from harness import Guarded, assert_exact, integers, normal, plan_of, wide

import tilemm as tm
from tilemm.kernels.sm90.tiling import Tiling
from tilemm.plan.problem import SplitK
from tilemm.plan.sm90.schedules import Multicast, Schedule
from tilemm.plan.sm90.tilings import TILINGS

PAIRS = Multicast.NONE, Multicast.A, Multicast.B


def layer(a, b, rows, columns, full):
    return a @ b * rows[:, None] + columns + full


def check(backend, m, n, k, orders="CFC", batch=(), dtype=tm.float16, **options):
    a, b = integers(*batch, m, k, dtype=dtype, order=orders[0]), integers(*batch, k, n, dtype=dtype, order=orders[1])
    args = a, b, integers(m, dtype=dtype), integers(n, dtype=dtype, seed=1), integers(m, n, dtype=dtype, seed=2)
    assert_exact(backend.run(layer, *args, order=orders[2], **options), layer(*map(wide, args)))


def ragged(backend, tiling):
    """An odd number of partial tiles each way, and enough of them that a block takes several."""
    down, across = (21, 19) if backend.place == "gpu" else (3, 3)
    return tiling.m * down - 24, tiling.n * across - 8


@pytest.mark.on("wgmma")
@pytest.mark.parametrize("tiling", TILINGS, ids=str)
def test_every_tiling(backend, tiling):
    for multicast in Multicast if backend.place == "gpu" else PAIRS:
        backend.force(Schedule(tiling, multicast=multicast))
        check(backend, *ragged(backend, tiling), 328)


@pytest.mark.on("wgmma")
@pytest.mark.parametrize(
    "tiling", [Tiling(128, 256, 2), Tiling(128, 160, 2, ping_pong=True), Tiling(64, 32, 1)], ids=str
)
@pytest.mark.parametrize("orders", ["CCC", "FCC", "FFC"])
@pytest.mark.parametrize("multicast", [*PAIRS, Multicast.A4_AND_B], ids=str)
def test_operands_that_are_not_k_major(backend, tiling, orders, multicast):
    backend.force(Schedule(tiling, multicast=multicast))
    check(backend, *ragged(backend, tiling), 136, orders, dtype=tm.bfloat16)


@pytest.mark.on("wgmma")
@pytest.mark.parametrize("tiling", [Tiling(128, 256, 2), Tiling(128, 208, 2, ping_pong=True)], ids=str)
def test_a_result_with_an_odd_pitch(backend, tiling):
    backend.force(Schedule(tiling, multicast=Multicast.B))
    m, n = ragged(backend, tiling)
    check(backend, m + 1, n + 1, 72)


@pytest.mark.on("wgmma")
@pytest.mark.parametrize("tiling", [tiling for tiling in TILINGS if tiling.splits_in_cluster], ids=str)
@pytest.mark.parametrize(("splits", "swap"), [(2, False), (3, True), (8, False)])
def test_split_k_in_a_cluster(backend, tiling, splits, swap):
    if backend.place != "gpu" and swap and tiling.n not in (16, 64):
        pytest.skip("a swap is a kernel of its own, and the emulator compiles slowly")
    backend.force(Schedule(tiling, swap, split_k=SplitK(splits, in_cluster=True)))
    check(backend, 72, 136, 1000, batch=(2,))


@pytest.mark.on("wgmma")
@pytest.mark.parametrize("tiling", [Tiling(128, 128, 2), Tiling(64, 16, 1)], ids=str)
@pytest.mark.parametrize(("multicast", "swap"), list(itertools.product(PAIRS, (False, True))), ids=str)
def test_split_k_through_the_workspace(backend, tiling, multicast, swap):
    backend.force(Schedule(tiling, swap, multicast, split_k=SplitK(17)))
    check(backend, 70, 137, 2120, batch=(2,))


@pytest.mark.on("wgmma")
@pytest.mark.parametrize("in_cluster", [True, False])
def test_a_split_gives_the_same_bits_every_time(backend, in_cluster):
    backend.force(Schedule(Tiling(64, 64, 1), split_k=SplitK(4, in_cluster)))
    a, b = normal(64, 2048), normal(2048, 128)
    function = backend.fuse(lambda a, b: a @ b, out_dtype=tm.float32)
    assert len({function(a, b).tobytes() for _ in range(20 if backend.place == "gpu" else 2)}) == 1


@pytest.mark.on("wgmma")
def test_many_fetched_inputs_of_different_sizes(backend):
    backend.force(Schedule(Tiling(128, 128, 2, ping_pong=True)))
    a, b = integers(400, 72), integers(72, 272)
    inputs = [
        integers(400, 272, dtype=dtype, seed=seed)
        for seed, dtype in enumerate((np.int8, np.float32, tm.bfloat16, np.int16))
    ]

    def function(a, b, w, x, y, z):
        return a @ b + w + 2 * x + 3 * y * z

    assert_exact(backend.run(function, a, b, *inputs), function(*map(wide, (a, b, *inputs))))


PINNED = {
    "naive": [((3, 5, 1), None)],
    "shared": [((16, 16, 16), 1), ((8, 32, 5), None)],
    "register": [((128, 128, 8), 2), ((128, 128, 16), None), ((32, 64, 16), None), ((96, 256, 8), None)],
    "mma": [((128, 128, 32), None), ((128, 256, 32), 2), ((32, 32, 64), 2), ((64, 128, 64), None)],
    "wgmma": [((128, 256, 64), 2), ((64, 96, 64), 7), ((192, 128, 64), 3), ((256, 64, 64), None)],
}


@pytest.mark.on("emulator", "gpu")
@pytest.mark.parametrize("orders", ["CFC", "FCF"])
def test_pinned_tiles(backend, orders):
    for tile, stages in PINNED[backend.kernel]:
        check(backend, 264, 280, 300, orders, kernel=tm.Config(backend.kernel, tile, stages))


@pytest.mark.on("wgmma")
@pytest.mark.parametrize("dtype", [tm.int32, tm.int64, tm.float16])
@pytest.mark.parametrize("splits", [1, 2, 4])
def test_two_products_in_turn_swapped_and_split(backend, dtype, splits):
    backend.force(Schedule(Tiling(64, 16, 1), swap=True, split_k=SplitK(splits, in_cluster=splits > 1)))
    size = 1 if dtype == tm.float16 else 300
    a, b, d = np.full((5, 512), size, dtype), np.full((512, 64), size, dtype), np.full((512, 64), size, dtype)
    assert_exact(backend.run(lambda a, b, d: a @ b + a @ d, a, b, d), np.full((5, 64), 1024 * size**2))


def stored_by_heads(x, w, bias, full, rows):
    z = (x @ w).reshape(x.shape[0], *bias.shape)
    return ((z + bias) * rows[:, None, None] + full).transpose(1, 0, 2)


def rotated(x, w, bias, full, rows):
    z = (x @ w).reshape(x.shape[0], *bias.shape)
    half = z.shape[-1] // 2
    return z * full[:, :1] + np.concatenate([-z[..., half:], z[..., :half]], -1) * full[:, 1:2] + bias


@pytest.mark.on("wgmma")
@pytest.mark.parametrize(
    ("function", "width", "order", "tiling", "multicast"),
    [
        (stored_by_heads, 32, "F", Tiling(128, 160, 2, ping_pong=True), Multicast.B),
        (stored_by_heads, 64, "C", Tiling(128, 256, 2), Multicast.A),
        (stored_by_heads, 96, "F", Tiling(256, 192, 2), Multicast.A),
        (stored_by_heads, 128, "F", Tiling(128, 192, 2), Multicast.B),
        (rotated, 64, "F", Tiling(128, 256, 2), Multicast.B),
        (rotated, 128, "F", Tiling(128, 256, 2), Multicast.A),
        (rotated, 128, "C", Tiling(256, 128, 2), Multicast.NONE),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_a_tile_spans_heads(backend, function, width, order, tiling, multicast):
    backend.force(Schedule(tiling, multicast=multicast))
    m, heads = ragged(backend, tiling)[0], 27 if backend.place == "gpu" else 7
    x, w = integers(m, 72), integers(72, heads * width, order=order)
    args = x, w, integers(heads, width), integers(m, heads, width, seed=1), integers(m, seed=2)
    assert "across heads" in str(plan_of(function, args, choose=lambda *_: (Schedule(tiling), "")))
    assert_exact(backend.run(function, *args), function(*map(wide, args)))


def _masked_pair(a, b, c, d, mask):
    both = tm.where(mask, a @ b, c @ d)
    return both, both > 0


@pytest.mark.parametrize("tile", [(64, 16, 64), (128, 208, 64)])
def test_no_box_of_single_bytes_starts_off_a_vector(tile):
    a, b, mask = integers(128, 64), integers(64, 416, order="F"), np.ones((128, 416), bool)
    with pytest.raises(tm.OptionError, match="multiple of 32 where TMA moves single bytes"):
        plan_of(_masked_pair, (a, b, a + 1, b + 1, mask), kernel=tm.Config("wgmma", tile=tile))


@pytest.mark.on("wgmma")
def test_one_result_leaves_by_tma_and_another_by_rows(backend):
    backend.force(Schedule(Tiling(128, 128, 2, ping_pong=True)))
    a, b = integers(300, 72), integers(72, 200)
    outs = Guarded((300, 200), tm.float16), Guarded((300, 200), tm.float16, padding=1)
    backend.fuse(lambda a, b: (a @ b, a @ b + 1))(a, b, out=tuple(out.array for out in outs))
    for number, out in enumerate(outs):
        assert_exact(out.checked(), wide(a) @ wide(b) + number)


@pytest.mark.on("wgmma")
@pytest.mark.parametrize("columns", [1, 5, 134])
def test_a_last_run_that_its_row_cuts_short_adds_nothing(backend, columns):
    x = integers(37, 136)
    x[:, columns:] = np.nan
    for got, axis in zip(backend.run(lambda x: (x[:, :columns].sum(0), x[:, :columns].sum(1)), x), (0, 1), strict=True):
        assert_exact(got, wide(x[:, :columns]).sum(axis))
