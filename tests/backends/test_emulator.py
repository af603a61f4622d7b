"""Plants faults in the kernels' source, and shows that the emulator catches each."""

import numpy as np
import pytest
from harness import assert_exact, integers, wide

import tilemm as tm
from tilemm.backends.emulator import backend as emulator
from tilemm.kernels.kernel import Kernel

A, B = integers(200, 328), integers(328, 136, order="F")
EXACT = wide(A) @ wide(B)


def product(kernel, device="emulator"):
    return tm.fuse(lambda a, b: a @ b, device=device, kernel=kernel)(A, B)


@pytest.fixture
def plant(monkeypatch):
    def replace(old, new):
        source = Kernel.source

        def faulty(kernel, *args):
            assert old in source(kernel, *args)
            return source(kernel, *args).replace(old, new)

        monkeypatch.setattr(Kernel, "source", faulty)
        monkeypatch.setattr(emulator, "entry_point", emulator.entry_point.__wrapped__)

    return replace


@pytest.mark.parametrize("kernel", ["naive", "shared", "register", "mma", "wgmma"])
def test_with_no_fault_it_is_right(kernel):
    assert_exact(product(kernel), EXACT)


@pytest.mark.parametrize(
    ("kernel", "old", "new"),
    [
        ("wgmma", "    pipeline.wait_full();\n", "\n"),
        ("wgmma", "ptx::wgmma_wait<1>();", ""),
        ("mma", "ptx::wait_copies<Cfg::stages - 2>();", ""),
        ("shared", "ptx::sync_block();  // the tiles are complete", ""),
        ("wgmma", "Layout::line_bytes == 128 ? 1 : 2", "Layout::line_bytes == 128 ? 2 : 1"),
        ("wgmma", "% (line_bytes / 16)) * 16", "% 4) * 16"),
    ],
    ids=[
        "no wait for TMA",
        "no wait for wgmma",
        "no wait for cp.async",
        "no barrier",
        "descriptor swizzle",
        "panel swizzle",
    ],
)
def test_a_dropped_wait_or_a_wrong_swizzle_shows(plant, kernel, old, new):
    plant(old, new)
    try:
        noticed = not np.array_equal(
            product(tm.Config(kernel, (128, 128, 64), 2) if kernel == "wgmma" else kernel), EXACT
        )
    except tm.DeviceError as error:
        noticed = "The emulator stopped" in str(error)
    assert noticed


@pytest.mark.parametrize(
    ("kernel", "old", "new", "message"),
    [
        (
            "wgmma",
            "Shared::arrays * boxes.rows * kRowBytes)",
            "Shared::arrays * boxes.rows * kRowBytes + 16)",
            r"(?si)deadlock.*pipeline\.cuh:\d+",
        ),
        (
            "naive",
            "k < operands.k;",
            "k <= operands.k;",
            r"arrays\.cuh:\d+, thread \d+ of block \d+: global read.*out of bounds",
        ),
        (
            "naive",
            "if (row < sizes.m && column < sizes.n) {",
            "if (column < sizes.n) { const u32 row = sizes.m;",
            "global write.*out of bounds",
        ),
        (
            "mma",
            "line(0) * pitch() + position()",
            "line(0) * pitch() + position() + 1",
            r"loader\.cuh:\d+.*misaligned",
        ),
        (
            "register",
            "&from.b[k][column + run * kColumnGap]",
            "&from.b[k + 99][column]",
            "shared access.*out of bounds",
        ),
    ],
    ids=["byte count", "read past the end", "write past the end", "misaligned", "shared memory"],
)
def test_a_fault_becomes_an_error_that_says_where(plant, kernel, old, new, message):
    plant(old, new)
    with pytest.raises(tm.DeviceError, match=message):
        product(kernel)
