"""The compiled extension: against a stand-in driver, under the sanitizers, and where it is missing."""

import re
import shutil
import subprocess
import sys
from importlib.resources import files

import pytest
from harness import ROOT, python

from tilemm.backends.cuda.launcher import ENTRY_POINTS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in driver is a Linux library")
STAND_IN = ROOT / "tests/backends/stand_in"
CASES = STAND_IN / "launch_cases.py", STAND_IN / "xla_cases.py"
SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer"


def stand_in_driver(folder, flags=""):
    library = folder / "libcuda.so.1"
    options = ["-O1", "-shared", "-fPIC", "-pthread", "-Wl,-soname,libcuda.so.1,-Bsymbolic-functions", *flags.split()]
    subprocess.run(["gcc", *options, STAND_IN / "driver.c", "-o", library], check=True)
    return str(library)


def library_of_gcc(name):
    return subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()


@pytest.fixture
def sources(tmp_path):
    """A copy of the package with nothing built."""
    shutil.copytree(ROOT / "src", tmp_path / "src", ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    return str(tmp_path / "src")


def assert_tests_pass(source, *paths, **environment):
    folders = f"pythonpath={source} {ROOT / 'tests'}"
    options = "-q", "--tb=short", "--capture=sys", "-p", "no:cacheprovider", "-m", "not gpu", "-o", folders
    done = python("-m", "pytest", *options, *paths, timeout=900, cwd=ROOT, PYTHONPATH=source, **environment)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]


def test_against_the_stand_in_driver(tmp_path):
    assert_tests_pass(str(ROOT / "src"), *CASES, LD_PRELOAD=stand_in_driver(tmp_path))


def test_under_the_sanitizers(sources, tmp_path):
    done = python("-m", "tilemm.native.build", PYTHONPATH=sources, CFLAGS=f"{SANITIZERS} -Wall -Werror")
    assert done.returncode == 0, done.stderr
    # The sanitizer must come first, and finds C++'s throw only in a library that is there from the start.
    preloaded = [library_of_gcc("libasan.so"), library_of_gcc("libstdc++.so"), stand_in_driver(tmp_path, SANITIZERS)]
    assert_tests_pass(
        sources,
        *(*CASES, ROOT / "tests/runtime/test_warm_calls.py"),
        LD_PRELOAD=" ".join(preloaded),
        ASAN_OPTIONS="detect_leaks=0",  # Python leaves much at its exit
        PYTHONMALLOC="malloc",
    )


def argument_types(arguments, named):
    return [re.sub(r"\s*\w+$", "", one.strip()) if named else one.strip() for one in arguments.split(",")]


def test_the_drivers_functions_are_declared_as_the_bindings_declare_them():
    """launch_cases.py checks the structs and the enums, by reading what is launched through the bindings."""
    header = (ROOT / "src/tilemm/native/cuda_abi.h").read_text()
    ours = dict(re.findall(r"CUresult \(\*(\w+)\)\(([^)]*)\)", header))
    theirs = dict(re.findall(r"cdef CUresult (\w+)\(([^)]*)\)", (files("cuda.bindings") / "cydriver.pxd").read_text()))
    assert set(ours) == set(ENTRY_POINTS)
    for name in ENTRY_POINTS:
        assert argument_types(ours[name], named=False) == argument_types(theirs[name], named=True), name


@pytest.mark.parametrize("state", ["not built", "built from other sources"])
def test_without_it_the_cpu_works_and_a_gpu_call_says_what_is_missing(state, sources, tmp_path):
    if state != "not built":
        assert python("-m", "tilemm.native.build", PYTHONPATH=sources).returncode == 0
        with open(f"{sources}/tilemm/native/plan.c", "a") as file:
            file.write("\n")
    script = """if True:
        import torch, tilemm as tm
        a = torch.ones(8, 8, requires_grad=True)
        for _ in range(2):
            tm.matmul(a, a).sum().backward()
        print(a.grad[0, 0].item())
        tm.matmul(a, a, device="cuda")
    """
    done = python("-c", script, PYTHONPATH=sources, LD_PRELOAD=stand_in_driver(tmp_path))
    assert done.stdout == "32.0\n", done.stderr
    assert re.search(f"DeviceError: .*compiled launcher, and it was {state}.*tilemm.native.build", done.stderr)


def test_without_it_jax_works_on_the_cpu_and_storing_says_what_is_missing(sources):
    script = """if True:
        import jax, tilemm as tm
        jax.config.update("jax_platforms", "cpu")
        layer, a = tm.fuse(lambda x, bias: tm.relu(x @ x + bias).sum()), jax.numpy.ones((8, 8))
        print(*jax.jit(jax.value_and_grad(lambda bias: layer(a, bias)))(a[0, 0]))
        import tilemm.jax
    """
    done = python("-c", script, PYTHONPATH=sources)
    assert done.stdout == "576.0 64.0\n", done.stderr
    assert "DeviceError: A stored call needs tilemm's compiled launcher, and it was not built" in done.stderr


def test_a_build_with_no_compiler_says_so(sources):
    done = python("-m", "tilemm.native.build", PYTHONPATH=sources, CC="no-such-compiler")
    assert done.returncode == 1
    assert "It needs a C compiler" in done.stderr
    assert "Traceback" not in done.stderr
