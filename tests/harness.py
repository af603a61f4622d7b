"""Runs a test's NumPy arrays on any backend, with their strides, offsets and overlaps intact."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import tilemm as tm
from tilemm import api
from tilemm.backends.cuda import driver
from tilemm.backends.cuda.graphs import Stream
from tilemm.backends.cuda.memory import DeviceBuffer
from tilemm.backends.emulator import backend as emulator
from tilemm.bench import device_arrays
from tilemm.interop.numpy_arrays import layout_from_bytes
from tilemm.ir.dtypes import PRODUCT_TYPES, resolve
from tilemm.kernels.common.methods import Method, method_for
from tilemm.options import Options
from tilemm.plan import planner
from tilemm.plan.sm90 import ranking
from tilemm.plan.target import TYPICAL
from tilemm.runtime.binding import Binder
from tilemm.testing import accuracy
from tilemm.tracing.pytree import Packed, filled, leaves, substituted

# Name: kernel, and the generation whose instructions it is held to.
_RUNGS = {
    "naive": ("naive", None),
    "shared": ("shared", None),
    "register": ("register", None),
    "mma75": ("mma", 75),
    "mma80": ("mma", 80),
    "wgmma": ("wgmma", None),
}
# These differ from mma80 in float8 and in float64 only, and so serve only the tests that name them.
_LATER_MMA = {"mma89": ("mma", 89), "mma90": ("mma", 90)}
BACKENDS = ["cpu", *(f"{place}-{rung}" for place in ("emulator", "gpu") for rung in _RUNGS)]
LATER_BACKENDS = [f"{place}-{rung}" for place in ("emulator", "gpu") for rung in _LATER_MMA]
GUARD = 0xA5
ROOT = Path(__file__).parents[1]


@cache
def gpu_stream():
    stream = Stream(driver.device(0))
    device_arrays.use_stream(stream)
    return stream


class Backend:
    def __init__(self, name, monkeypatch):
        self.name, self._monkeypatch = name, monkeypatch
        self.place, _, rung = name.partition("-")
        self.kernel, self.generation = (_RUNGS | _LATER_MMA).get(rung, ("auto", None))
        self.options = {"kernel": self.kernel}
        if self.place == "emulator":
            self.options["device"] = f"emulator:sm_{self.generation}" if self.generation in (75, 80) else "emulator"
        if self.name == "emulator-mma89":
            ada = emulator.emulated_target(89)
            monkeypatch.setattr(emulator, "emulated_target", lambda generation: ada)
            self._forget_plans()
        if self.place == "gpu":
            self._hold_gpu_to_generation()

    def _hold_gpu_to_generation(self):
        """An older card's variant, built for the card at hand."""
        device = driver.device(0)
        if (self.generation or 0) > device.target.generation or (
            self.kernel == "wgmma" and device.target.generation != 90
        ):
            pytest.skip(f"{device.target.name} cannot run it")
        if self.generation:
            room = min(TYPICAL[self.generation].shared_bytes, device.target.shared_bytes)
            self._monkeypatch.setattr(
                device, "target", replace(device.target, generation=self.generation, shared_bytes=room)
            )
        self._forget_plans()

    def _forget_plans(self):
        for built_in in api._BUILT_IN.values():
            self._monkeypatch.setattr(built_in, "_variants", {})

    @property
    def target(self):
        """The card at hand, or the emulator's Hopper."""
        return driver.device(0).target if self.place == "gpu" else emulator.emulated_target(90)

    def multiplies(self, dtype, precision="ieee"):
        if self.kernel not in ("mma", "wgmma"):
            return True
        dtype = resolve(dtype, "")
        found = method_for(self.kernel, self.generation or 90, dtype, dtype, PRODUCT_TYPES[dtype].compute, precision)
        return isinstance(found, Method)

    def needs(self, dtype, precision="ieee"):
        if not self.multiplies(dtype, precision):
            pytest.skip(f"{self.kernel} does not multiply {dtype}")

    def force(self, schedule):
        """Makes the planner take this Hopper schedule."""
        self._monkeypatch.setattr(ranking, "ranked", lambda *args: [schedule])

    def fuse(self, function, **options):
        """A fused function that takes and returns NumPy arrays."""
        fused = tm.fuse(function, **self.options | options)
        return lambda *args, **kwargs: self.call(fused, *args, **kwargs)

    def run(self, function, *args, dtype=None, order="C", **options):
        """One call, with each result in an `out` of NaN with guards around it."""
        sample = tm.fuse(function, out_dtype=dtype)(*args)
        outs = [Guarded(result.shape, result.dtype, order=order) for result in leaves(sample)]
        self.fuse(function, out_dtype=dtype, **options)(*args, out=tuple(out.array for out in outs))
        return filled(sample, (out.checked() for out in outs))

    def matmul(self, a, b, **kwargs):
        return self.call(tm.matmul, a, b, **self.options | kwargs)

    def gemm(self, *args, **kwargs):
        return self.call(tm.gemm, *args, **self.options | kwargs)

    def call(self, function, *args, **kwargs):
        if self.place != "gpu":
            return function(*args, **kwargs)
        stream, mirrors = gpu_stream(), {}

        def mirrored(value):
            if isinstance(value, tuple):
                return tuple(map(mirrored, value))
            if isinstance(value, Packed):
                return substituted(value, mirrored)
            if not isinstance(value, np.ndarray):
                return value
            root = value
            while isinstance(getattr(root, "base", None), np.ndarray) or hasattr(getattr(root, "base", None), "base"):
                root = root.base
            if id(root) not in mirrors:
                mirrors[id(root)] = root, DeviceBuffer(stream.device, root.nbytes)
                mirrors[id(root)][1].upload(root.ctypes.data, root.nbytes)
            offset = value.ctypes.data - root.ctypes.data
            return device_arrays.DeviceArray(mirrors[id(root)][1], offset, layout_from_bytes(value, 0, "an array"))

        result = function(*map(mirrored, args), **{name: mirrored(value) for name, value in kwargs.items()})
        stream.synchronize()
        for root, buffer in mirrors.values():
            buffer.download(root)
        if kwargs.get("out") is not None:
            return filled(result, iter(leaves(kwargs["out"])))
        return filled(result, (array.on_host() for array in leaves(result)))


class Guarded:
    """An array of all-one bytes, which is NaN in every float type, inside a buffer of guard bytes."""

    def __init__(self, shape, dtype, order="C", padding=0, offset=0):
        dtype = np.dtype(dtype)
        stored = list(shape)
        if order == "F" and len(shape) > 1:
            stored[-2:] = stored[-1], stored[-2]
        padded = [*stored[:-1], stored[-1] + padding] if stored else []
        start = 256 + offset * dtype.itemsize
        self._bytes = np.full(start + int(np.prod(padded)) * dtype.itemsize + 256, GUARD, np.uint8)
        whole = np.ndarray(padded, dtype, self._bytes, start)
        inner = whole[..., : stored[-1]] if stored else whole
        self.array = inner.mT if order == "F" and len(shape) > 1 else inner
        self._fill(0xFF)

    def _fill(self, byte):
        self.array.view(f"u{self.array.itemsize}")[...] = int.from_bytes(bytes([byte]) * self.array.itemsize)

    def checked(self):
        result = self.array.copy()
        self._fill(GUARD)
        assert (self._bytes == GUARD).all(), "memory around the result was written"
        return result


def cut_from_nan(values, order="C", padding=0, offset=0):
    """The values in the given layout, with NaN all around them."""
    guarded = Guarded(values.shape, values.dtype, order, padding, offset)
    guarded._bytes[:] = 0xFF
    guarded.array[...] = values
    return guarded.array


def integers(*shape, dtype=tm.float16, seed=0, order="C"):
    """Whole numbers in [-4, 4], whose products sum exactly."""
    values = np.random.default_rng([seed, *shape]).integers(-4, 5, shape, np.int8).astype(dtype)
    return np.ascontiguousarray(values.mT).mT if order == "F" else values


def normal(*shape, dtype=tm.float16, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def wide(array):
    return array.astype(np.float64)


def assert_exact(got, exact):
    """`exact` is in float64 or integers, and small enough for a cast to round it once."""
    assert got.shape == np.shape(exact)
    with np.errstate(over="ignore"):
        expected = np.asarray(exact).astype(got.dtype)
    if got.dtype.kind not in "biu":
        got, expected = wide(got), wide(expected)
    np.testing.assert_array_equal(got, expected)


def assert_close(got, exact, tolerance):
    """Element by element, relative to the element or, where terms cancel, to the typical one."""
    assert got.shape == np.shape(exact)
    finite = np.abs(exact[np.isfinite(exact)])
    np.testing.assert_allclose(wide(got), exact, rtol=tolerance, atol=tolerance * finite.sum() / max(1, finite.size))


def plan_of(function, args, target=TYPICAL[90], choose=planner.trust_the_model, **options):
    checked = Options().updated(options)
    bound = Binder(function).bind(args, {}, None, checked.out_dtype)
    return planner.plan(bound.chain, bound.layouts, target, checked, choose)


def families(function, *args, **options):
    """The kernels that the call launches on an H100."""
    return [launch.kernel.config.family for launch in plan_of(function, args, **options).launches]


def blank(*shape, dtype=tm.bfloat16):
    """For plans: its memory is never touched."""
    return np.empty(shape, dtype)


def python(*arguments, timeout=300, cwd=None, **environment):
    """Runs another interpreter on the same tilemm."""
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src")} | environment
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, cwd=cwd, env=environment)


def assert_right(got, a, b, epilogue=lambda z: z, precision=None):
    found = accuracy.check(got, a, b, epilogue, precision=precision)
    assert found.right, found
