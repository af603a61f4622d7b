"""The compiled reader finds a warm torch call's plan. Whatever changes, the call gives what a first call would."""

import sys
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import tilemm as tm
from tilemm.interop import torch_tensors
from tilemm.native.loading import tensor_reader_class
from tilemm.runtime import dispatch

SCALE, SETTINGS = 2.0, {"shift": 1.0}


@pytest.fixture(autouse=True, params=["by DLPack", "by attributes"])
def reader(request, monkeypatch):
    exchange = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None) if request.param == "by DLPack" else None
    made = tensor_reader_class()((torch.Tensor, torch.nn.Parameter), exchange)
    monkeypatch.setattr(torch_tensors, "_tensor_reader", lambda: made)
    return made


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def python_reads(monkeypatch):
    """The tensors that are read the general way."""
    tensors, read = [], torch_tensors.TorchAdapter.read
    monkeypatch.setattr(torch_tensors.TorchAdapter, "read", lambda self, x: tensors.append(x) or read(self, x))
    return tensors


def whole(*shape, device="cpu"):
    return torch.randint(-4, 5, shape, device=device).float()


def test_no_kind_of_warm_call_reads_its_tensors_in_python(device, python_reads):
    a, b, out = (whole(8, 8, device=device) for _ in range(3))
    weight = torch.nn.Parameter(b.clone())
    plain, pair = tm.fuse(lambda a, b: a @ b), tm.fuse(lambda a, b: (z := a @ b, z + 1))
    nested = tm.fuse(lambda a, layer, mode, scale: a @ layer["w"][0] * (scale if mode == "scaled" else 1))
    for step in range(3):
        python_reads.clear()
        a, scale = whole(8, 8, device=device), step + 0.5
        assert torch.equal(plain(a, b), a @ b)
        assert plain(a, b, out=out) is out and torch.equal(out, a @ b)
        torch.testing.assert_close(pair(a, b), (a @ b, a @ b + 1), rtol=0, atol=0)
        assert torch.equal(nested(a, {"w": [b]}, mode="scaled", scale=scale), a @ b * scale)
        assert torch.equal(torch.autograd.grad(plain(a, weight), weight, b)[0], a.T @ b)
        assert bool(python_reads) == (step == 0)


def test_each_property_of_a_tensor_is_in_the_key(reader):
    memory = torch.ones(80)
    base = memory[:16].view(4, 4)
    others = [
        *(memory[:16].view(2, 8), memory[:16].view(1, 4, 4), base.T, memory[1:17].view(4, 4)),
        *(base.view(torch.int32), base.clone().requires_grad_(), torch.nn.Parameter(base, requires_grad=False)),
    ]
    assert len({reader.read(tensor)[0] for tensor in (base, *others)}) == 1 + len(others)
    moved = memory[16:32].view(4, 4)
    key, (tensor,), addresses, numbers = reader.read((moved, 1.5, 7))
    assert (key, addresses, numbers) == (reader.read((base, 2.5, 8))[0], [moved.data_ptr()], [1.5, 7])
    assert tensor is moved


def test_each_form_of_the_arguments_has_its_own_key(reader):
    forms = [1, 1.0, True, False, None, "", "a", "a\0", "abcdefghi", "abcdefghj", (), [], {}, (1,), [1], ((1,), 1)]
    forms += [((1, 1),), {"a": 1}, {"b": 1}, {"a": 1, "b": 1}, {"b": 1, "a": 1}, ("a", "b"), ("ab", "")]
    assert len({reader.read(form)[0] for form in forms}) == len(forms)


@pytest.mark.filterwarnings("ignore")
def test_all_that_is_unusual_is_left_to_python(reader):
    class Subclass(torch.Tensor):
        pass

    dense, freed, endless = torch.ones(4, 4), torch.ones(8, 4), []
    view = freed[4:]
    freed.untyped_storage().resize_(0)
    endless.append(endless)
    for value in [
        *(dense._neg_view(), dense.to_sparse(), dense.to_sparse_csr(), dense.to("meta"), dense.as_subclass(Subclass)),
        *(torch._efficientzerotensor(4, 4), torch.nested.nested_tensor([dense, dense[:2]]), torch.ones(0, 4)),
        *(torch._to_functional_tensor(dense), dense.to_mkldnn(), freed, view),
        *(np.ones(4), np.float64(1), 1j, "\ud800", "long" * 4000, {1: 2}, namedtuple("Pair", "a b")(1, 2)),
        *(endless, [dense] * 1000, [1] * 2000),
    ]:
        assert reader.read((dense, value)) is None
    inside = []
    torch.func.vmap(lambda row: inside.append(reader.read(row)) or row)(dense)
    torch.func.grad(lambda x: inside.append(reader.read(x)) or x.sum())(dense)
    assert inside == [None, None]


def test_reading_keeps_no_reference(reader):
    tensor, number = torch.ones(4, 4)[1:], 1234.5
    watched = tensor, number, tensor.dtype
    before = list(map(sys.getrefcount, watched))
    for _ in range(100):
        assert reader.read((tensor, {"a": number}))
        assert reader.read((tensor, {"a": number}, object())) is None
    assert list(map(sys.getrefcount, watched)) == before


def test_layouts_and_lazy_negation_after_a_warm_call(device):
    function, memory = tm.fuse(lambda a, b: a @ b), whole(200, device=device)
    b = whole(8, 8, device=device)
    for a in [memory[:64].view(8, 8), memory[1:65].view(8, 8), b.T, b._neg_view(), b[:1].expand(8, 8), b[:0]] * 2:
        assert torch.equal(function(a, b), a @ b)


def test_modes_after_a_warm_call(device):
    function, a = tm.fuse(lambda a: a @ a), whole(8, 8, device=device).requires_grad_()
    for _ in range(2):
        assert function(a).requires_grad
        with torch.no_grad():
            assert not function(a).requires_grad
        with torch.inference_mode():
            assert function(a).is_inference()
        for dtype in (torch.bfloat16, torch.float16):
            with torch.autocast(device, dtype):
                assert function(a).dtype == dtype
        with forward_ad.dual_level():
            assert forward_ad.unpack_dual(function(forward_ad.make_dual(a, a))).tangent is not None


def test_numbers_and_watched_values_after_a_warm_call(device, monkeypatch):
    a = torch.ones(4, 4, device=device)
    outside, watched = tm.fuse(lambda a: a @ a * SCALE), tm.fuse(lambda a: a @ a + SETTINGS["shift"])
    for value in (2.0, 2.0, 5.0, 3):
        monkeypatch.setitem(globals(), "SCALE", value)
        monkeypatch.setitem(SETTINGS, "shift", value)
        assert (outside(a)[0, 0], watched(a)[0, 0]) == (4 * value, 4 + value)
    steered, signed = tm.fuse(lambda a, n: a @ a if n > 0 else a + n), tm.fuse(lambda a, zero: 1 / (a * zero))
    assert [steered(a, n)[0, 0] for n in (1, 2, -3, 1, -3, -4)] == [4, 4, -2, 4, -2, -3]
    assert [signed(a, zero)[0, 0] > 0 for zero in (0.0, -0.0, 0.0)] == [True, False, True]


def test_an_out_is_checked_at_every_call(device):
    function, (a, b, out) = tm.fuse(lambda a, b: a @ b), (whole(64, 64, device=device) for _ in range(3))
    function(a, b, out=out)
    expected, version = a @ b, a._version
    assert torch.equal(function(a, b, out=a), expected)
    assert a._version > version
    with torch.inference_mode():
        frozen = out.clone()
    with pytest.raises(tm.ShapeError, match="read-only"):
        function(a, b, out=frozen)


def test_the_plans_that_are_kept_are_bounded(monkeypatch):
    monkeypatch.setattr(dispatch, "_MAX_SIGNATURES", 4)
    dispatcher = dispatch.Dispatcher(dispatch.Binder(lambda a: a + 1), dispatch.Options())
    for size in range(1, 20):
        assert dispatcher.call((torch.ones(size),), {}, None).sum() == 2 * size
        assert 1 <= len(dispatcher._quickly_ready) <= 4
