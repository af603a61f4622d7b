"""NumPy's and torch's own tests of their products, from the installed packages, with tilemm in their place."""

import types

import numpy as np
import pytest
from harness import ROOT, python
from numpy._core.tests import test_multiarray as numpys

import tilemm as tm

_OBJECTS, _WORDING = "object arrays have no kernels", "it matches NumPy's own wording of an error"
DIFFERENCES = {
    **dict.fromkeys(("test_matmul_object", "test_matmul_object_type_scalar", "test_matmul_empty"), _OBJECTS),
    **dict.fromkeys(("test_out_arg", "test_empty_out"), _WORDING),
    "test_result_types": "a product of 8-bit integers is int32, and one of two vectors an array with no axes",
}


class TestMatmul(numpys.TestMatmul):
    matmul = staticmethod(tm.matmul)
    types = "".join(code for code in numpys.TestMatmul.types if code not in "OgG")  # objects and long doubles

    @pytest.fixture(autouse=True)
    def with_tilemm(self, request, monkeypatch):
        """Some of them call `np.matmul` by name."""
        in_its_place = types.ModuleType("numpy")
        vars(in_its_place).update(vars(np), matmul=tm.matmul)
        monkeypatch.setattr(numpys, "np", in_its_place)
        if reason := DIFFERENCES.get(request.node.originalname):
            request.applymarker(pytest.mark.xfail(reason=reason, strict=True))


def test_out_by_position_and_the_errors_that_numpy_words_otherwise():
    a, out = np.ones((2, 2)), np.zeros((2, 2), complex)
    assert tm.matmul(a, a, out) is out and (out == 2).all()
    with pytest.raises(TypeError, match="truncate"):
        tm.matmul(a, a, np.zeros((2, 2), np.int32))
    with pytest.raises(ValueError, match="Pass an out of that shape"):
        tm.matmul(np.ones((0, 1, 1)), np.ones((0, 1, 1)), np.ones((1, 1, 1)))


def test_a_draw_from_torchs_samples():
    done = python(ROOT / "tools/check_torch_samples.py", "--most", 4)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "68 samples of 17 functions passed" in done.stdout
