"""Threads, interruptions, hostile names, and functions near the limits."""

import cProfile
import pstats
import runpy
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from harness import ROOT, assert_exact, blank, integers, plan_of, python, wide

import tilemm as tm
from tilemm.testing.reference import Reference


@pytest.mark.parametrize("device", ["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_many_threads_share_a_function_from_its_first_call(device):
    function = tm.fuse(lambda a, b, scale: tm.relu(a @ b) * scale, device=device, kernel="auto")
    b = integers(32, 24, dtype=np.float32)

    def work(number):
        a = integers(8 + number % 5, 32, dtype=np.float32, seed=number)
        assert_exact(function(a, b, number), np.maximum(wide(a) @ wide(b), 0) * number)

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(work, range(200)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_short_soak(device):
    pytest.importorskip("torch")
    found = runpy.run_path(str(ROOT / "tools/soak.py"))["soak"](calls=800, job_count=12, device=device)
    assert (found["calls"], found["wrong"]) == (800, [])


@pytest.mark.parametrize("device", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_ctrl_c_during_a_compile(device, tmp_path):
    script = f"""if True:
        import os, signal, threading
        import numpy as np, pytest, tilemm as tm
        from tilemm.backends import cache

        def interrupted(key, build, built=cache.built):
            cache.built = built
            threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGINT)).start()
            return built(key, build)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        cache.built = interrupted
        a, out = np.ones((64, 64), np.float16), np.zeros((64, 64), np.float16)
        with pytest.raises(KeyboardInterrupt):
            tm.matmul(a, a, out=out, device="{device}")
        assert not out.any()
        assert (tm.matmul(a, a, out=out, device="{device}") == 64).all()
    """
    done = python("-c", script, TILEMM_CACHE_DIR=str(tmp_path))
    assert done.returncode == 0, done.stderr
    assert not list(tmp_path.rglob("*.partial"))


def test_ctrl_c_inside_nvrtc_reaches_python():
    script = """if True:
        import os, signal, threading
        import numpy as np, pytest, tilemm as tm
        from tilemm.backends.cuda import nvrtc

        a = np.ones((64, 64), np.float16)
        source = tm.fuse(lambda a: a @ a).source(a)
        nvrtc.version()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGINT)).start()
            nvrtc.compile_source(source, "sm_90a")
        assert nvrtc.compile_source(source, "sm_90a").cubin
    """
    done = python("-c", script)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_emulator_names_a_full_disk(tmp_path):
    script = """if True:
        import resource, numpy as np, pytest, tilemm as tm
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))
        with pytest.raises(tm.DeviceError, match="Free some space"):
            tm.matmul(np.ones(2), np.ones(2), device="emulator")
    """
    done = python("-c", script, TILEMM_CACHE_DIR=str(tmp_path))
    assert done.returncode == 0, done.stderr


def test_nothing_that_a_user_names_reaches_the_source():
    hostile = '*/ "); asm("trap;"); //\n#error'

    def function(arrays, mode, **more):
        return {mode: tm.relu(arrays[hostile] @ more[hostile]) * len(mode)}

    function.__name__ = function.__doc__ = hostile
    a = blank(64, 64)
    source = tm.fuse(function).source({hostile: a}, hostile, **{hostile: a})
    assert source == tm.fuse(lambda a, b: tm.relu(a @ b) * len(hostile)).source(a, a)


def repeated(step):
    def function(count, a, w):
        z = a @ w
        for number in range(count):
            z = step(z, a, w, number)
        return z

    return function


GROWING = {
    "pointwise": lambda z, a, w, i: z * z + a,
    "layers": lambda z, a, w, i: np.maximum(z @ w, 0),
    "a sum of products": lambda z, a, w, i: z + a[:, 8 * i : 8 * i + 8] @ w[:8],
    "a recurrence with products": lambda z, a, w, i: np.tanh(z) * (a[:, 8 * i : 8 * i + 8] @ w[:8]) + z,
    "transposes between products": lambda z, a, w, i: z.T + a[:, 8 * i : 8 * i + 8] @ w[:8],
    "reductions in a row": lambda z, a, w, i: z - z.max(axis=1, keepdims=True),
    "reductions side by side": lambda z, a, w, i: z + (a * i).sum(axis=1, keepdims=True),
}


def tree_of_products(count, a, w, first=0):
    if count == 1:
        return a[:, 8 * first : 8 * first + 8] @ w[:8]
    return tree_of_products(count // 2, a, w, first) + tree_of_products(count - count // 2, a, w, first + count // 2)


FUNCTIONS = {name: repeated(step) for name, step in GROWING.items()} | {"a tree of products": tree_of_products}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_long_function_is_cut_rightly(name):
    a, w = (integers(56, 56, dtype=np.float64, seed=seed) / 16 for seed in (0, 1))
    function = partial(FUNCTIONS[name], 7)
    assert Reference(function, function, (a, w)).check([tm.fuse(function)(a, w)]).right


@pytest.mark.parametrize("name", FUNCTIONS)
def test_tracing_and_planning_grow_linearly(name):
    """In calls that Python makes, which unlike time do not depend on the machine."""
    function, a = FUNCTIONS[name], blank(4096, 4096, dtype=tm.float32)

    def work(count):
        with cProfile.Profile() as profile:
            plan_of(partial(function, count), (a, a))
        return pstats.Stats(profile).total_calls

    first, second, third = map(work, (64, 128, 256))
    assert third - second < 2.8 * (second - first)  # linear growth gives 2, and quadratic 4
