import gc
import os
import shutil
import tempfile

import pytest
from harness import BACKENDS, LATER_BACKENDS, Backend
from hypothesis import HealthCheck, settings

from tilemm.backends.cuda import driver
from tilemm.native import build

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck), print_blob=False
)
settings.load_profile("seeded")


def pytest_configure(config):
    """One cache for the run and its workers, apart from the user's own."""
    if not build.is_current():  # as after a change to its sources
        build.build()
    os.environ.update(JAX_NUM_CPU_DEVICES="2", XLA_PYTHON_CLIENT_PREALLOCATE="false", KERAS_BACKEND="tensorflow")
    if config.getoption("numprocesses", None):  # the workers have a core each
        os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")
    if "TILEMM_CACHE_DIR" not in os.environ:
        folder = os.environ["TILEMM_CACHE_DIR"] = tempfile.mkdtemp(prefix="tilemm-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all of torch, JAX and TensorFlow


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not driver.device_count():
        pytest.skip("needs an NVIDIA GPU")


def pytest_generate_tests(metafunc):
    """A test that takes `backend` runs on each one, or on those whose names hold a word of its `on` mark."""
    if "backend" in metafunc.fixturenames:
        mark = metafunc.definition.get_closest_marker("on")
        names = [name for name in BACKENDS if not mark or any(word in name for word in mark.args)]
        names += [name for name in LATER_BACKENDS if mark and name.partition("-")[2] in mark.args]
        params = [pytest.param(name, marks=[pytest.mark.gpu] if name.startswith("gpu") else []) for name in names]
        metafunc.parametrize("backend", params, indirect=True)


@pytest.fixture
def backend(request, monkeypatch):
    return Backend(request.param, monkeypatch)
