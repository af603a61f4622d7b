"""Host arrays that are copied to a GPU, whatever their strides. With no GPU, host memory and the CPU stand in."""

import ctypes

import numpy as np
import pytest
from harness import assert_exact, integers, wide

import tilemm as tm
from tilemm.backends.cpu.backend import CpuBackend
from tilemm.backends.cuda import backend
from tilemm.runtime import placement


class HostBuffer:
    def __init__(self, device, size):
        self.size, self._memory = size, np.full(size + 16, 0xFF, np.uint8)
        self.address = self._memory.ctypes.data + -self._memory.ctypes.data % 16

    def upload(self, address, size):
        ctypes.memmove(self.address, address, size)

    def download(self, into):
        assert into.nbytes == self.size
        ctypes.memmove(into.ctypes.data, self.address, into.nbytes)

    def free(self):
        self._memory[:] = 0xFF


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)], autouse=True)
def device(request, monkeypatch):
    if request.param == "stand-in":
        monkeypatch.setattr(placement, "cuda_device", lambda number: None)
        monkeypatch.setattr(backend, "CudaBackend", lambda device: CpuBackend())
        monkeypatch.setattr(backend, "DeviceBuffer", HostBuffer)


def inside(whole):
    """Views of shape (6, 4, 8), by name. In the later ones, other axes can be walked as one than in a packed copy."""
    return {
        "packed": whole[:192].reshape(6, 4, 8),
        "with gaps": whole.reshape(6, 4, -1)[..., 8:16],
        "column-major": whole[:192].reshape(8, 4, 6).T,
        "column-major with gaps": whole.reshape(8, 4, 6, -1)[..., 1].T,
        "backwards": whole[191::-1].reshape(4, 6, 8).swapaxes(0, 1),
    }


LAYOUTS = list(inside(np.empty(768)))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: x @ w,
        lambda x, w: x.swapaxes(0, 1).reshape(24, 8) @ w,
        lambda x, w: x.transpose().reshape(-1)[1:] + 1,
    ],
    ids=["plain", "rows merged", "all merged"],
)
def test_an_input(function, layout):
    x, w = inside(integers(768))[layout], integers(8, 5)
    assert_exact(tm.fuse(function, device="cuda")(x, w), function(wide(x), wide(w)))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "function",
    [lambda a, b: (a @ b).reshape(6, 4, 8), lambda a, b: (a @ b).reshape(4, 6, 8).swapaxes(0, 1),
     lambda a, b: (a @ b).T.reshape(8, 4, 6).transpose(),
     lambda a, b: (a[:4] @ np.tile(b, 6)).reshape(4, 6, 8).swapaxes(0, 1)],
    ids=["plain", "swapped", "transposed", "heads"],
)  # fmt: skip
def test_an_out_and_the_memory_around_it(function, layout):
    a, b = integers(24, 5), integers(5, 8)
    memory, expected = np.full(768, 55, np.float16), np.full(768, 55.0)
    tm.fuse(function, device="cuda")(a, b, out=inside(memory)[layout])
    inside(expected)[layout][...] = function(wide(a), wide(b))
    assert_exact(memory, expected)
