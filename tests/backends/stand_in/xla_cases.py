"""The XLA handler's GPU path, between a stand-in for XLA and the stand-in driver. test_native.py runs these."""

import ctypes
import importlib.util
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from harness import blank, plan_of
from launch_cases import ILLEGAL_ADDRESS, SECOND_DEVICE, addresses, dense, without_compiling  # noqa: F401
from recording import recording, recording_of

import tilemm as tm
from tilemm.backends.cuda import driver, launcher, tuning
from tilemm.frameworks.xla import handler
from tilemm.frameworks.xla.custom_call import PORTABLE_TARGET, RESERVING_TARGET, CustomCall
from tilemm.ir.dtypes import BFLOAT16, FLOAT32, UINT8
from tilemm.options import Options
from tilemm.runtime.binding import Binder

STREAM, ALLOCATED, ON_SECOND_DEVICE = 0x5000, 0x7E00_0000_0000, 1 << 47
CODES = {dtype: code for code, dtype in handler.TYPES.items()}
DEEP, SMALL = (128, 128, 65536), (64, 64, 64)  # the first needs a workspace


class Buffer(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_int),
        ("data", ctypes.c_void_p),
        ("rank", ctypes.c_int64),
        ("sizes", ctypes.c_int64 * 8),
    )


class Xla:
    def __init__(self, path):
        self.library, self._holding_the_gil = ctypes.CDLL(path), ctypes.PyDLL(path)

    def variable(self, name, kind=ctypes.c_size_t):
        return kind.in_dll(self.library, name)

    def run(self, target, text, operands, results, at, holds_the_gil=False):
        """The handler's message, or None. `operands` and `results` have each buffer's type and shape."""
        forms = zip((*operands, *results), at, strict=False)
        buffers = [Buffer(CODES.get(dtype, dtype), address, len(shape), shape) for (dtype, shape), address in forms]
        status = (self._holding_the_gil if holds_the_gil else self.library).execute(
            ctypes.c_void_p(handler.entry_points()[target, True]),
            *(text.encode(), ctypes.c_size_t(len(text))),
            *((Buffer * len(buffers))(*buffers), len(operands), len(results)),
        )
        if status == 2:
            os._exit(status)  # its thread still uses the frame
        return self.variable("message", ctypes.c_char * 4096).value.decode() if status else None


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not (jaxlib := importlib.util.find_spec("jaxlib")):
        pytest.skip("needs the header of XLA's that jaxlib brings")
    path, source = tmp_path_factory.mktemp("xla") / "xla.so", Path(__file__).with_name("xla.c")
    include = f"-I{jaxlib.submodule_search_locations[0]}/include"
    environment = os.environ | {"LD_PRELOAD": ""}
    subprocess.run(["gcc", "-shared", "-fPIC", "-pthread", include, source, "-o", path], check=True, env=environment)
    return str(path)


@pytest.fixture
def xla(library):
    xla = Xla(library)
    for name, value in {"stream": STREAM, "next_allocation": ALLOCATED, "allocated_bytes": 0, "freed_bytes": 0}.items():
        xla.variable(name).value = value
    xla.variable("ordinal", ctypes.c_int).value = 0
    return xla


def layer(m, n, k, alpha=0.5, device=0, **options):
    """Its stored text and buffers, and what a direct call of it launches."""
    args = blank(m, k, dtype=tm.bfloat16), blank(n, k, dtype=tm.bfloat16), blank(n, dtype=tm.bfloat16), alpha
    program = Binder(dense).bind(args, {}, None, None).trace.program
    plan = plan_of(dense, args, target=driver.device(device).target)
    direct = launcher.CudaExecutable(driver.device(device), plan)

    def launches(at):
        with recording_of(plan, device=device) as seen:
            direct.run(at, [np.float32(alpha)], STREAM)
        return seen

    text = CustomCall(program, Options(**options), (alpha,)).text
    operands, results = [(BFLOAT16, array.shape) for array in args[:3]], [(BFLOAT16, (m, n))]
    workspace = UINT8, (max(1, plan.workspace_bytes),)
    portable, reserving = (
        (PORTABLE_TARGET, text, operands, results),
        (RESERVING_TARGET, text, operands, [*results, workspace]),
    )
    return SimpleNamespace(plan=plan, launches=launches, portable=portable, reserving=reserving)


@pytest.mark.parametrize(("version", "claimed"), [((0, 1), (0, 1)), ((0, 9), (0, 9)), ((1, 5), (0, 1))], ids=str)
def test_only_a_call_with_a_reserved_workspace_may_be_replayed(xla, version, claimed):
    for (target, on_gpu), address in handler.entry_points().items():
        xla.library.query(ctypes.c_void_p(address), *version, answer := (ctypes.c_int * 3)())
        assert tuple(answer) == (*claimed, on_gpu and target == RESERVING_TARGET)


def test_it_launches_what_a_direct_call_does(xla):
    """The calls differ in one thing each, and the second round finds them all known."""
    calls = [layer(*DEEP), layer(*SMALL), layer(*SMALL, alpha=0.0), layer(*SMALL, alpha=-0.0), layer(72, 64, 64)]
    for seed in range(2):
        for call in calls:
            with recording_of(call.plan) as seen:
                assert xla.run(*call.reserving, addresses(seed)) is None
            assert seen == call.launches(addresses(seed)) != []
    assert xla.variable("allocated_bytes").value == 0


def test_a_known_call_runs_while_another_thread_holds_the_gil(xla):
    call = layer(*DEEP)
    for form in (call.reserving, call.portable):
        assert xla.run(*form, addresses(0)) is None
        assert xla.run(*form, addresses(1), holds_the_gil=True) is None


def test_a_stored_call_takes_its_workspace_from_xla_and_gives_it_back(xla):
    call, at = layer(*DEEP), addresses(0)
    for status in (0, 0, ILLEGAL_ADDRESS):
        with recording_of(call.plan, lambda seen, status=status: status) as seen:
            message = xla.run(*call.portable, at)
        assert "CUDA_ERROR_ILLEGAL_ADDRESS while launching" in message if status else message is None
        assert status or seen == call.launches([*at[:4], ALLOCATED])
    assert (
        xla.variable("allocated_bytes").value == xla.variable("freed_bytes").value == 3 * call.plan.workspace_bytes > 0
    )
    assert xla.variable("freed").value == ALLOCATED
    xla.variable("next_allocation").value = 0
    with recording_of(call.plan) as seen:
        assert (xla.run(*call.portable, at), seen) == ("out of memory", [])


def test_the_device_is_the_one_that_has_the_buffers(xla):
    assert xla.run(*layer(*SMALL).portable, addresses(0)) is None
    xla.variable("ordinal", ctypes.c_int).value = 5  # as TensorFlow can number it
    call, at = layer(*SMALL, device=1), [address + ON_SECOND_DEVICE for address in addresses(0)]
    with recording_of(call.plan, device=1) as seen:
        assert xla.run(*call.portable, at) is None
    assert seen == call.launches(at) and seen[0].context == SECOND_DEVICE


def test_a_misaligned_buffer_gets_a_plan_of_its_own(xla):
    call, at = layer(*SMALL), addresses(0)
    with recording(lambda function: 0) as aligned:
        assert xla.run(*call.portable, at) is None
    with recording(lambda function: 0) as misaligned:
        assert xla.run(*call.portable, [at[0] + 2, *at[1:]]) is None
    assert len(misaligned) > len(aligned)


def test_a_call_is_tuned_in_its_first_run_and_then_needs_no_python(xla, monkeypatch, tmp_path):
    races = []

    def race(self, trials, at, scalars, stream):
        races.append((at[:5], stream))
        return list(trials)[-1]

    monkeypatch.setenv("TILEMM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "is_capturing", lambda device, stream: False)
    monkeypatch.setattr(tuning.TunedExecutable, "_race", race)
    call = layer(*DEEP, tune=True)
    for holds_the_gil in (False, False, True):
        assert xla.run(*call.portable, addresses(0), holds_the_gil) is None
    assert races == [([*addresses(0)[:4], ALLOCATED], STREAM)]
    assert xla.variable("allocated_bytes").value == xla.variable("freed_bytes").value


def test_threads_share_calls_while_the_table_of_them_is_emptied(xla):
    target, text, operands, results = layer(*SMALL).reserving

    def run(size):  # a workspace of another size makes another call, with the same plan
        return xla.run(target, text, operands, [results[0], (UINT8, (size if size % 8 else 1,))], addresses(0))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(run, range(1, 4800))) == {None}


def test_what_does_not_fit_is_refused_before_any_launch(xla):
    target, text, operands, results = layer(*DEEP).reserving
    x, w, bias = operands
    y, workspace = results
    assert xla.run(target, text, operands, results, addresses(0)) is None
    with recording(lambda function: 0) as seen:
        for changed, expected in [
            ((text[:-9], operands, results), "is damaged"),
            ((text.replace("0.5", "0.6"), operands, results), "its checksum is wrong"),
            ((text.replace('{"version":1', '{"version":2', 1), operands, results), "Upgrade tilemm"),
            (("", [], []), "is damaged"),
            ((text, [], []), "needs 3 of them"),
            ((text, [x, w, (BFLOAT16, ())], results), "needs 1 dimensions"),
            ((text, [x, w, (FLOAT32, (128,))], results), "operands are"),
            ((text, [x, w, (21, (128,))], results), "XLA's type 21"),
            ((text, [x, (BFLOAT16, (128, 64)), bias], results), "ShapeError"),
            ((text, operands, [(BFLOAT16, (64, 128)), workspace]), "results are"),
            ((text, operands, [y]), "results are"),
            ((text, operands, [y, (UINT8, (1024,))]), "compiled for another device"),
        ]:
            assert expected in xla.run(target, *changed, addresses(0))
        for name in ("attribute_type", "operand_type"):
            xla.variable(name, ctypes.c_int).value -= 1
            assert "holds no tilemm program" in xla.run(target, text, operands, results, addresses(0))
            xla.variable(name, ctypes.c_int).value += 1
    assert seen == []
