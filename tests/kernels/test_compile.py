"""Compiles kernels with NVRTC, which needs no GPU, and reads the assembler's report."""

import re
from dataclasses import replace

import numpy as np
import pytest
from harness import blank, plan_of

import tilemm as tm
from tilemm.backends.cuda import nvrtc
from tilemm.kernels.kernel import GPU_WRAPPERS, KERNEL_HEADERS
from tilemm.kernels.sm90.tiling import Tiling
from tilemm.plan.sm90.schedules import Schedule
from tilemm.plan.sm90.tilings import TILINGS
from tilemm.plan.target import TYPICAL


@pytest.fixture(autouse=True)
def _needs_nvrtc():
    pytest.importorskip("cuda.bindings")


def lost_speed(log, spare=0):
    assert re.search(r"Used \d+ registers", log), "the report is missing, so it could hide anything"
    spills = [f"{count} bytes spilled" for count in re.findall(r"(\d+) bytes spill", log) if int(count) > spare]
    return spills + re.findall(r"\(C75\d\d\).*|warning.*", log)


def assert_clean(plan, parked=96):
    assert plan.launches
    for launch in plan.launches:
        assert launch.shared_bytes <= plan.target.shared_bytes
        # These two run at their register limit, and the assembler parks a few values around their epilogue.
        spare = parked if launch.kernel.config.family in ("register", "mma") else 0
        log = nvrtc.compile_source(launch.kernel.source(), plan.target.arch).log
        assert not lost_speed(log, spare), launch.description


def check_tiling(
    tiling,
    function,
    args,
    wanted=lambda schedule: not schedule.swap and not schedule.split_k.through_workspace,
    **options,
):
    def choose(problem, ranked):
        found = [schedule for schedule in ranked if schedule.tiling == tiling and wanted(schedule)]
        return (found or ranked)[0], "offered" if found else ""

    plan = plan_of(function, args, choose=choose, **options)
    if offered := "offered" in str(plan):
        assert_clean(plan)
    return offered


A, VECTOR = blank(1024, 1024), blank(1024)
CALLS = {
    "NT": (lambda a, b: a @ b.T, (blank(1024, 1024, dtype=tm.float16),) * 2),
    "TN": (lambda a, b: a.T @ b, (A, A)),
    "gelu": (lambda a, b, bias: tm.gelu(a @ b.T + bias), (A, A, VECTOR)),
    "residual": (lambda a, b, bias, scale, r: (a @ b + bias) * scale[:, None] + r, (A, A, VECTOR, VECTOR, A)),
    "odd pitch": (lambda a, b: a @ b.T, (A, blank(1021, 1024))),
    "float32 result": (lambda a, b: (a.T @ b.T).astype(tm.float32), (A, A)),
}


@pytest.mark.parametrize("tiling", TILINGS, ids=str)
def test_every_hopper_tiling(tiling):
    """Those with the most sums take every call, and the others one of them in turn."""
    calls, first = list(CALLS.values()), TILINGS.index(tiling) % len(CALLS)
    offered = (check_tiling(tiling, *call) for call in calls[first:] + calls[:first])
    assert sum(offered) if tiling.accumulators >= 192 else any(offered)


@pytest.mark.parametrize("tiling", [Tiling(64, 16, 1), Tiling(64, 64, 1), Tiling(128, 96, 2)], ids=str)
@pytest.mark.parametrize("through_workspace", [False, True])
def test_swapped_and_split(tiling, through_workspace):
    args = blank(tiling.n, 8192), blank(1024, 8192), VECTOR
    assert check_tiling(
        tiling,
        CALLS["gelu"][0],
        args,
        lambda schedule: schedule.swap and schedule.split_k.through_workspace == through_workspace,
    )


@pytest.mark.parametrize("tiling", [Tiling(256, 192, 2), Tiling(128, 256, 2), Tiling(128, 208, 2, True)], ids=str)
def test_a_shared_last_wave(tiling):
    args = blank(1024, 8192), blank(1024, 8192), VECTOR
    plan = plan_of(CALLS["gelu"][0], args, choose=lambda *_: (Schedule(tiling, shares_last_wave=True), ""))
    assert "last wave" in str(plan)
    assert_clean(plan)


@pytest.mark.parametrize("tiling", [Tiling(256, 192, 2), Tiling(192, 192, 3), Tiling(64, 128, 1)], ids=str)
def test_the_loops_of_a_trimmed_tile_are_not_serialised(tiling):
    assert check_tiling(tiling, *CALLS["gelu"], lambda schedule: schedule.width)


@pytest.mark.parametrize(("dtype", "precision"), [(tm.int8, "ieee"), (tm.float32, "tf32")], ids=["int8", "tf32"])
def test_sums_that_are_stored_unchanged_fit_the_largest_tile(dtype, precision):
    args = (blank(1024, 1024, dtype=dtype),) * 2
    assert check_tiling(Tiling(128, 208, 2, True), CALLS["NT"][0], args, precision=precision)


LARGE = blank(4096, 4096)


def causal(a, b):
    z = a @ b.T
    return tm.where(tm.col_index(z) <= tm.row_index(z), z, -np.inf)


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (causal, ()),
        (lambda a, b: tm.sin(a @ b) ** 1.5 + tm.log(a @ b), ()),
        (lambda a, b: tm.gelu(a @ b).astype(tm.float32), ()),
        (lambda a, b, r: a @ b + r.T, (LARGE,)),
        (lambda a, b, r: a @ b * r, (blank(4096, 4096, dtype=tm.float64),)),
        (lambda a, b, *vectors: sum(vectors, a @ b), (blank(4096, dtype=tm.float32),) * 12),
    ],
    ids=["causal", "heavy", "exact gelu", "transposed input", "float64", "12 vectors"],
)
def test_the_planner_leaves_registers_for_the_epilogue(function, inputs):
    assert_clean(plan_of(function, (LARGE, LARGE, *inputs)))


def gated(a, gate, up):
    return tm.silu(a @ gate) * (a @ up)


LAYERS = {
    "stacked": lambda a, b, c, v: gated(a, b.T, c.T),
    "interleaved": lambda a, b, c, v: gated(a, b[:, ::2], b[:, 1::2]),
    "in turn": lambda a, b, c, v: a @ b + c @ b.T,
    "two results": lambda a, b, c, v: (z := a @ b.T + v, tm.gelu(z)),
    "argmin": lambda a, b, c, v: tm.argmin(v - 2 * (a @ b.T), -1),
    "softmax": lambda a, b, c, v: tm.softmax(a @ b.T),
    "column sums": lambda a, b, c, v: (z := a @ b * c, z.sum(0)),
    "many reductions": lambda a, b, c, v: ((z := a @ b).argmax(0), z.logsumexp(1), z.min(), z.mean(1)),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("generation", [80, 90])
def test_layers(name, generation):
    assert_clean(plan_of(LAYERS[name], (LARGE, LARGE, LARGE, blank(4096)), TYPICAL[generation]))


@pytest.mark.parametrize("generation", [80, 90])
def test_a_sum_in_spans(generation):
    assert_clean(plan_of(lambda a: a @ a.T, (blank(4096, 40000),), TYPICAL[generation]))


# Type, precision, and the generations on which it has no tensor cores.
TYPES = {
    "float16": (tm.float16, "ieee", ()),
    "bfloat16": (tm.bfloat16, "ieee", (75,)),
    "float32": (tm.float32, "ieee", tuple(TYPICAL)),
    "split": (tm.float32, "split", ()),
    "tf32": (tm.float32, "tf32", (75,)),
    "float64": (tm.float64, "ieee", (75, 86, 89, 120)),
    "float8": (tm.float8_e5m2, "ieee", ()),
    "int8": (tm.int8, "ieee", ()),
    "int32": (tm.int32, "ieee", ()),
    "int64": (tm.int64, "ieee", ()),
}


@pytest.mark.parametrize("name", TYPES)
def test_each_architectures_choice(name):
    """Turing, Ampere and Hopper differ the most. The other cards take turns."""
    dtype, precision, without = TYPES[name]
    a, number = blank(4096, 4096, dtype=dtype), list(TYPES).index(name)
    for generation, target in TYPICAL.items():
        plan = plan_of(lambda a, b, bias: tm.relu(a @ b + bias), (a, a, a[0]), target, precision=precision)
        expected = "register" if generation in without else "wgmma" if generation == 90 and name != "float64" else "mma"
        assert plan.launches[-1].kernel.config.family == expected
        if generation in (75, 80, 90, (100, 86, 89, 120)[number % 4]):
            compiled = plan if generation == 90 else replace(plan, launches=plan.launches[-1:])
            assert_clean(compiled, parked=128 if name == "int8" else 96)


@pytest.mark.parametrize("dtype", [tm.float16, tm.float64], ids=str)
def test_small_problems(dtype):
    a = blank(99, 99, dtype=dtype)
    assert_clean(plan_of(lambda a, b: a @ b, (a, a), TYPICAL[75]))


def test_the_check_sees_a_serialised_wgmma():
    source = plan_of(*CALLS["NT"]).launches[0].kernel.source()
    broken = source.replace("ptx::wgmma_wait<0>();", "")
    assert broken != source
    assert any("C75" in note for note in lost_speed(nvrtc.compile_source(broken, "sm_90a").log))


def test_source_is_what_would_be_compiled():
    secret = tm.fuse(lambda my_own_name, b, mode: tm.relu(my_own_name @ b))
    source = secret.source(A, A, "my own string")
    assert "my_own" not in source
    assert "my own" not in source
    assert nvrtc.compile_source(source, "sm_90a").cubin.startswith(b"\x7fELF")
    assert "MmaGemm<Cfg, Epilogue," in secret.source(A, A, "", arch="sm_80")


def test_only_the_wrapper_layer_knows_the_gpu():
    for header in set(KERNEL_HEADERS.rglob("*.cuh")) - set(GPU_WRAPPERS.iterdir()):
        assert not re.search(r"\basm\b|threadIdx|blockIdx|__shared__|#include <|#if", header.read_text()), header.name


def quantized(format, **options):
    return tm.quantize(np.ones((1024, 1024), tm.bfloat16), format, **options)


@pytest.mark.parametrize(
    ("format", "rows", "generation"), [("int4", 4096, 90), ("nvfp4", 1, 90), ("mxfp4", 16, 89), ("int8", 512, 80)]
)
def test_decoding(format, rows, generation):
    assert_clean(plan_of(CALLS["gelu"][0], (blank(rows, 1024), quantized(format), VECTOR), TYPICAL[generation]))


def test_block_scales_and_a_triangle():
    operands = quantized("float8", block=(1, 128)), quantized("float8", block=(128, 128))
    assert check_tiling(Tiling(256, 128, 2), CALLS["NT"][0], operands)
    assert check_tiling(Tiling(128, 256, 2), lambda x: x @ x.T, (A,), lambda schedule: schedule.triangular)
