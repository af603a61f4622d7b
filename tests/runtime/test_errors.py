"""Bad input gets an error that names the values and the remedy, before anything is written."""

import numpy as np
import pytest
import torch
from harness import blank, python

import tilemm as tm
from tilemm.backends.cuda import driver

X, W = np.ones((4, 8), np.float16), np.ones((6, 8), np.float16)


def too_long(x, w):
    for _ in range(2001):
        x = x + 1
    return x


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x, w: x @ w, tm.ShapeError, r"test_errors.py:\d+: x @ w .*\(4, 8\).*\(6, 8\).\n.*write x @ w.T"),
        (lambda x, w: x @ w.T + x, tm.ShapeError, r"cannot broadcast.*\(4, 6\).*x is \(4, 8\)"),
        (lambda x, w: x[None].T, tm.ShapeError, r"\.mT"),
        (lambda x, w: x[9], tm.ShapeError, "index 9 is outside x"),
        (lambda x, w: x.sum(axis=2), tm.ShapeError, "x has 2 axes"),
        (lambda x, w: x << 1, tm.DTypeError, "needs integers"),
        (lambda x, w: x @ W.T, tm.TraceError, r"test_errors.py:\d+.*captured.*Pass it as an argument"),
        (lambda x, w: x if x.sum() > 0 else w, tm.TraceError, r"test_errors.py:\d+.*tm.where"),
        (lambda x, w: x[x > 0], tm.TraceError, "tm.where"),
        (lambda x, w: None, tm.TraceError, "returns NoneType"),
        (lambda x, w: (x, w), tm.OptionError, "2 arrays.*a tuple"),
        (too_long, tm.TraceError, "2000 operations"),
    ],
)
def test_in_the_function(function, error, message):
    out = np.full((4, 6), 7, np.float16)
    with pytest.raises(error, match=message):
        tm.fuse(function)(X, W, out=out)
    assert (out == 7).all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tm.matmul(X, W.T, out=np.empty((4, 7), np.float16)), tm.ShapeError, r"out is \(4, 7\).*\(4, 6\)"),
        (lambda: tm.matmul(X, W.T, out=np.frombuffer(bytes(48), np.float16).reshape(4, 6)), tm.ShapeError, "read-only"),
        (lambda: tm.matmul(X, W.T, out=np.empty((4, 6)), out_dtype="float16"), tm.DTypeError, "out is float64"),
        (lambda: tm.matmul(X, W.T, out=3), tm.DTypeError, "out is a int"),
        (lambda: tm.matmul(X, torch.ones(8, 2).half()), tm.DTypeError, "a is a NumPy array and b is a torch array"),
        (lambda: tm.matmul(X.astype("m8[s]"), W.T), tm.DTypeError, "timedelta64.*not supported"),
        (lambda: tm.matmul(np.ma.masked_array(X), W.T), tm.DTypeError, "mask would be lost"),
        (lambda: tm.matmul([[1]], [[1]]), tm.TraceError, "None of the arguments is an array"),
        (lambda: tm.matmul(X, object()), tm.TraceError, "builtins.object"),
        (lambda: tm.matmul(np.broadcast_to(X[0], (2**31, 8)), W.T), tm.ShapeError, r"under 2\^31"),
        (lambda: tm.matmul(torch.ones(2, device="meta"), torch.ones(2)), tm.DeviceError, "on cpu and meta"),
        (lambda: tm.fuse(lambda *xs: xs[0])(*[X] * 33), tm.TraceError, "32 arrays"),
        (lambda: tm.fuse(lambda a, out: a), tm.TraceError, "named `out`"),
        (lambda: tm.relu(X), tm.TraceError, "Put @tm.fuse"),
        (lambda: tm.fuse(kernal="mma"), tm.OptionError, "no option 'kernal'.*kernel"),
        (lambda: tm.fuse(device="gpu"), tm.OptionError, "'cuda'"),
        (lambda: tm.Config("fast"), tm.OptionError, "naive, shared, register, mma, wgmma"),
        (lambda: tm.Config(tile=(1, 2)), tm.OptionError, "three positive ints"),
        (lambda: tm.matmul(X, W.T, kernel="mma"), tm.OptionError, "runs on the CPU"),
    ],
)
def test_in_the_call(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("config", "arch", "dtype", "limit"),
    [
        (tm.Config("naive", (64, 64, 1)), "sm_90", tm.float32, "4096 threads a block, and the limit is 1024"),
        (tm.Config("shared", (32, 32, 4096)), "sm_75", tm.float32, "shared memory, and the limit is 65536"),
        (tm.Config("register", (128, 128, 4)), "sm_80", tm.float32, "8 or 16"),
        (tm.Config("mma", (128, 128, 64), 8), "sm_86", tm.float16, "shared memory"),
        (tm.Config("mma"), "sm_75", tm.bfloat16, "from sm_80"),
        (tm.Config("mma"), "sm_80", tm.float32, "precision=.split."),
        (tm.Config("wgmma"), "sm_80", tm.float16, "only Hopper"),
        (tm.Config("wgmma", (256, 256, 64)), "sm_90", tm.float16, "256 registers"),
        (tm.Config("wgmma", (128, 256, 64), 9), "sm_90", tm.float16, "shared memory"),
    ],
)
def test_a_config_that_cannot_run_is_refused_with_its_limit(config, arch, dtype, limit):
    a = blank(512, 512, dtype=dtype)
    with pytest.raises(tm.OptionError, match=limit):
        tm.fuse(lambda a: a @ a.T, kernel=config).source(a, arch=arch)


def test_a_reduction_needs_whole_warps():
    with pytest.raises(tm.OptionError, match="whole warps"):
        tm.fuse(lambda a: (a @ a.T).sum(), kernel=tm.Config("naive", (3, 5, 1))).source(X)


def test_a_missing_driver():
    if driver.device_count():
        pytest.skip("there is one")
    with pytest.raises(tm.DeviceError, match=r"driver|usable GPU"):
        tm.matmul(X, W.T, device="cuda")


def test_a_missing_nvrtc_or_compiler():
    script = """if True:
        import numpy as np, pytest, tilemm as tm
        from unittest.mock import Mock
        from tilemm.backends.cuda import driver, nvrtc
        driver.device_count, driver.bindings = lambda: 0, lambda name: Mock(nvrtcVersion=Mock(side_effect=RuntimeError))
        with pytest.raises(tm.DeviceError, match="NVRTC.*not found.*cu13"):
            nvrtc.version()
        with pytest.raises(tm.DeviceError, match="Install g"):
            tm.matmul(np.ones(2), np.ones(2), device="emulator")
    """
    done = python("-c", script, CXX="no-such-compiler")
    assert done.returncode == 0, done.stderr


def test_a_float_goes_into_an_integer_out_only_if_that_type_is_named():
    a, out = np.full((2, 2), 0.9), np.full((2, 2), 7, np.int32)
    with pytest.raises(tm.DTypeError, match="would truncate"):
        tm.matmul(a, a, out=out)
    assert (out == 7).all()
    assert (tm.matmul(a, a, out=out, out_dtype=tm.int32) == 1).all()
    assert (tm.fuse(lambda a: (2 * a @ a).astype(tm.int32))(a, out=out) == 3).all()
