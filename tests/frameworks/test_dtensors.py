"""DTensors, on gloo processes that talk over loopback."""

import math
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import ROOT, python


@pytest.mark.parametrize("mesh", [(2,), (2, 2)], ids=str)
def test_values_and_gradients_for_each_placement(mesh, tmp_path):
    def rank(number):
        return python(
            ROOT / "tests/frameworks/dtensor_worker.py",
            tmp_path / "store",
            number,
            *mesh,
            PYTHONPATH=os.pathsep.join(str(ROOT / folder) for folder in ("src", "tests")),
            GLOO_SOCKET_IFNAME="lo",
            OMP_NUM_THREADS="1",
        )

    with ThreadPoolExecutor(math.prod(mesh)) as pool:
        for done in pool.map(rank, range(math.prod(mesh))):
            assert done.returncode == 0, done.stderr
