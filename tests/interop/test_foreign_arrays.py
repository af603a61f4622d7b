"""Arrays of libraries that tilemm does not know, through DLPack and the CUDA array interface."""

import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from harness import assert_exact, integers, wide

import tilemm as tm


class Packed:
    """All that it shows of an array is DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class PackedTheOldWay(Packed):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


class Described:
    def __init__(self, array):
        self.array = array

    @property
    def __cuda_array_interface__(self):
        return self.array.__cuda_array_interface__


@pytest.mark.parametrize("device", ["cpu", "emulator"])
def test_results_come_from_the_arrays_namespace(device):
    xp = pytest.importorskip("array_api_strict")
    a, b = integers(20, 16, dtype=np.float32), integers(48, 16, dtype=np.float32)
    z, best = tm.fuse(lambda a, b: ((z := a @ b.T), z.argmax(-1)), device=device)(xp.asarray(a), xp.asarray(b)[::-2, :])
    assert type(z) is type(best) is type(xp.asarray(a))
    assert_exact(np.from_dlpack(z), a @ b[::-2].T)
    assert_exact(np.from_dlpack(best), (a @ b[::-2].T).argmax(-1))


@pytest.mark.parametrize("kind", [Packed, PackedTheOldWay])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.int8], ids=str)
def test_with_no_namespace_out_is_required(kind, dtype):
    a, out = torch.tensor(integers(9, 8)).to(dtype)[1:], torch.empty(8, 8).T
    with pytest.raises(tm.TraceError, match="Pass the result's array as out="):
        tm.matmul(kind(a), kind(a.T))
    tm.matmul(kind(a), kind(a.T), out=kind(out))
    assert torch.equal(out, a.float() @ a.float().T)


def test_refusals():
    a, read_only = np.ones((2, 2)), np.frombuffer(bytes(32)).reshape(2, 2)
    with pytest.raises(tm.ShapeError, match="read-only"):
        tm.matmul(Packed(a), Packed(a), out=Packed(read_only))
    with pytest.raises(tm.DTypeError, match="Packed array and b is a NumPy array"):
        tm.matmul(Packed(a), a)
    with pytest.raises(tm.DTypeError, match="imaginary part"):
        tm.matmul(Packed(a + 0j), Packed(a + 0j), out=Packed(a))
    with pytest.raises(tm.DTypeError, match="mask"):
        tm.matmul(Described(SimpleNamespace(__cuda_array_interface__={"mask": a})), a)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [Packed, PackedTheOldWay, Described])
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_a_producers_side_stream_is_ordered_both_ways(kind, library):
    xp, values = pytest.importorskip(library), integers(257, 131)
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream), xp.cuda.ExternalStream(stream.cuda_stream) if library == "cupy" else stream:
        a, out = (torch.zeros(shape, dtype=torch.float16, device="cuda") for shape in ((257, 131), (257, 257)))
        source, views = torch.tensor(values, device="cuda"), [xp.asarray(one) for one in (a, a.T, out)]
        for _ in range(2):  # the first call compiles, which would hide a race
            a.zero_()
            torch.cuda._sleep(100_000_000)
            a.copy_(source)
            tm.matmul(kind(views[0]), kind(views[1]), out=kind(views[2]))
            assert_exact(out.cpu().numpy(), wide(values) @ wide(values).T)


class Copying(Packed):
    """Each export is a fresh contiguous copy, which is spoiled as soon as its capsule is dropped."""

    def __init__(self, array, copies=True):
        self.array, self.copies = array, copies

    def __dlpack__(self, **options):
        if not self.copies:
            return super().__dlpack__(**options)
        memory = bytearray(self.array.tobytes())
        copy = np.ndarray(self.array.shape, self.array.dtype, memory)
        weakref.finalize(copy, memory.__setitem__, slice(None), b"\xff" * len(memory))
        return copy.__dlpack__(**options)


def test_an_export_that_is_a_copy_lives_through_the_call():
    a, out = integers(32, 32, dtype=np.float32).T, np.empty((32, 32), np.float32)
    for _ in range(2):
        tm.matmul(Copying(a), Copying(a), out=Copying(out, copies=False))
        assert_exact(out, a @ a)
    with pytest.raises(tm.ShapeError, match="only a copy of itself"):
        tm.matmul(Copying(a), Copying(a), out=Copying(out))
