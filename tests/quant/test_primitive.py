"""The rules of the Dequantize primitive. test_formats.py compares its kernels with its NumPy meaning."""

import json

import numpy as np
import pytest
from harness import ROOT, normal
from safetensors.numpy import load_file
from weights import VARIANTS, meaning, weight

import tilemm as tm
from tilemm.ir.stored import from_json
from tilemm.options import Options
from tilemm.runtime.binding import ProgramBinder
from tilemm.runtime.dispatch import Dispatcher
from tilemm.tracing.quantized import op_of

STORED = (ROOT / "tests/stored/dequantize_v2.json").read_text()  # of `x @ w.T`, for the stored GPTQ weight


@pytest.mark.parametrize("variant", VARIANTS)
def test_its_halves_along_a_mapped_axis_make_the_whole(variant):
    w = weight(variant, 2, 24, 40)
    op, parts = op_of(w._text), list(w._parts.values())
    maps = op.axis_maps(w.shape, *(part.shape for part in parts))
    assert set().union(*maps) == ({0} if variant == "float8-blocks" else {0, 1})
    for axis in set().union(*maps):
        halves = [np.split(x, 2, own[axis]) if axis in own else (x, x) for x, own in zip(parts, maps, strict=True)]
        joined = np.concatenate([op.numpy(*half) for half in zip(*halves, strict=True)], axis)
        np.testing.assert_array_equal(joined, meaning(w))


def run_stored(text, **changed):
    """Exported models hold the primitive with its parts as arrays."""
    stored = load_file(ROOT / "tests/stored/quantized_v1.safetensors")
    parts = {name: stored[f"gptq.{name}"] for name in ("codes", "scales", "zeros", "places")} | changed
    arrays = np.eye(16, dtype=np.float16), *parts.values()
    return Dispatcher(ProgramBinder(from_json(text)), Options()).call(arrays, {}, None)[0].T, stored["gptq.expected"]


def test_a_stored_program_still_runs():
    np.testing.assert_array_equal(*run_stored(STORED))


@pytest.mark.parametrize(
    "change",
    [
        {"format": "int3"},
        {"format": "nf4"},
        {"block": [1, 0]},
        {"block": 8},
        {"original": "int8"},
        {"has_zeros": False},
    ],
    ids=str,
)
def test_a_damaged_one_is_refused(change):
    data = json.loads(STORED)
    next(node for node in data["nodes"] if node[0] == "dequantize")[4].update(change)
    with pytest.raises(tm.TraceError, match="not a tilemm program"):
        from_json(json.dumps(data))


def test_parts_that_do_not_fit_each_other_are_refused():
    with pytest.raises(tm.ShapeError, match=r"need \(8, 2\)"):
        run_stored(STORED, scales=normal(8, 1))
