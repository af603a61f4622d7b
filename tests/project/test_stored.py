"""Stored formats. Each released format has a sample in `stored`, which must never change."""

import json
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from harness import ROOT, blank, plan_of

import tilemm as tm
from tilemm.backends import cache
from tilemm.backends.cuda import tuning
from tilemm.bench.results import Results
from tilemm.ir.ops import OPS
from tilemm.ir.primitives import PRIMITIVES
from tilemm.ir.stored import from_json, to_json
from tilemm.options import Options
from tilemm.plan.target import TYPICAL
from tilemm.runtime.binding import ProgramBinder
from tilemm.runtime.dispatch import Dispatcher

STORED = ROOT / "tests/stored"


@pytest.fixture
def recall(tmp_path, monkeypatch):
    """Plans a layer for an H100 from the tuned choices, and tells what it would have to tune."""
    monkeypatch.setenv("TILEMM_CACHE_DIR", str(tmp_path))

    def plan(rows=4096, depth=1024):
        chooser = tuning._Recall(SimpleNamespace(target=TYPICAL[90]), Options())
        args = blank(rows, depth), blank(4096, depth), blank(4096)
        return str(plan_of(lambda x, w, v: tm.gelu(x @ w.T + v), args, choose=chooser)), chooser.untuned

    return plan


def test_a_tuned_choice_of_version_1_is_used(recall):
    sample = json.loads((STORED / "tuned_v1.json").read_text())
    cache.write("tuned", sample["key"], json.dumps(sample["record"]).encode())
    text, untuned = recall()
    assert ("tile 128x128" in text, "when it was tuned" in text, untuned) == (True, True, {})


def test_a_size_that_its_buckets_choice_cannot_run_is_tuned_again(recall):
    ((key, schedules),) = recall()[1].items()
    tuning._remember(key, schedules[0]._replace(swap=True, width=0))  # only few rows are swapped whole
    assert recall()[1] == {key: schedules}
    tuning._remember(key, schedules[-1])
    assert (recall()[1], len(tuning._winners(key))) == ({}, 2)


@pytest.mark.parametrize(
    ("field", "words", "sizes"),
    [
        ("shares_last_wave", "last wave", (1600, 32768)),
        ("width", "trimmed to", (1100, 32768)),
        ("in_zones", "in zones", (728, 4096)),
    ],
)
def test_a_later_kind_of_schedule_is_tuned_and_remembered(recall, field, words, sizes):
    ((key, schedules),) = recall(*sizes)[1].items()
    tuning._remember(key, next(schedule for schedule in schedules if getattr(schedule, field)))
    text, untuned = recall(*sizes)
    assert (words in text, "when it was tuned" in text, untuned) == (True, True, {})


@pytest.mark.parametrize("version", [1, 2])
def test_results_open_whole(version):
    path = STORED / f"results_v{version}.json"
    assert json.loads(Results.read(path).to_json()) == json.loads(path.read_text())


def test_results_of_a_later_version_are_refused(tmp_path):
    (tmp_path / "later.json").write_text('{"version": 99}')
    with pytest.raises(tm.OptionError, match="Upgrade"):
        Results.read(tmp_path / "later.json")


def test_a_backward_program_of_version_1_is_migrated():
    """It has the ops and the marks that a forward program cannot, with the results that 0.1.0 gave."""
    sample = json.loads((STORED / "backward_v1.json").read_text())
    program = from_json(json.dumps(sample["program"]))
    assert from_json(to_json(program)) == program
    arrays = tuple(np.array(values, np.float32) for values in sample["arrays"])
    got = Dispatcher(ProgramBinder(program), Options()).call(arrays, {}, None)
    for found, expected in zip(got, sample["results"], strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_programs_of_version_2_give_their_results():
    """The names of primitives, attributes and ops are part of the format, and so is the mask that a key gives."""
    sample = json.loads((STORED / "primitives_v2.json").read_text())
    assert set(sample["pointwise ops"]) <= set(OPS)
    for case in sample["cases"]:
        program = from_json(json.dumps(case["program"]))
        arrays = tuple(np.array(values, dtype) for dtype, values in case["arrays"])
        got = Dispatcher(ProgramBinder(program), Options()).call(arrays, {}, None)
        for found, (dtype, values) in zip(got, case["results"], strict=True):
            np.testing.assert_allclose(found, np.array(values, dtype), atol=1e-12, strict=True)


def test_every_primitive_is_in_a_sample():
    texts = "".join(path.read_text() for path in STORED.glob("*.json"))
    assert [name for name in PRIMITIVES if f'["{name}", ' not in texts] == []


def test_a_saved_quantised_model_of_version_1_opens():
    """A Mixtral, for its experts."""
    torch, _ = map(pytest.importorskip, ("torch", "transformers"))
    from tilemm.torch import load_quantized

    logits = load_quantized(STORED / "quantized_model_v1")(torch.tensor([[1, 5, 2]])).logits[0, -1]
    assert logits.tolist() == pytest.approx([-0.394, 0.883, 0.716, 0.815, 0.839, 0.797, -0.672, -0.544], abs=1e-3)


def test_a_pickled_quantised_module_of_version_1_opens():
    """It names tilemm's classes by their modules."""
    torch = pytest.importorskip("torch")
    layer = torch.load(STORED / "quantized_module_v1.pt", weights_only=False)
    assert layer(torch.ones(1, 4)).tolist() == [[133.5, -111]]


def test_a_jax_export_of_version_1_opens():
    """It is of `tm.topk(x @ w.T, 1)`, and so names both a quantised array and a named pair."""
    jax = pytest.importorskip("jax")
    import tilemm.jax  # noqa: F401

    exported = jax.export.deserialize(bytearray((STORED / "exported_v1.jax").read_bytes()))
    weight = tm.quantize(jax.numpy.array([[127.0, 1, 2, 3], [-127, 4, 5, 6]]), "int8")
    best = exported.call(jax.numpy.ones((1, 4)), weight)
    assert (best.values.item(), best.indices.item()) == (133, 0)


def test_a_pickled_function_of_version_1_opens_with_its_options():
    result = pickle.loads((STORED / "fused_v1.pickle").read_bytes())(np.ones((2, 2)), np.ones((2, 2)))
    assert (result.dtype, result.tolist()) == (tm.float16, [[2, 2], [2, 2]])


def test_a_config_that_0_1_0_pickled_loads():
    assert pickle.loads((STORED / "config_v1.pickle").read_bytes()) == tm.Config("mma", (128, 128, 32), 3)
