"""A quick run of the differential fuzzer in tools/fuzzer, and proof that it can find a fault."""

import os
import random
import time
from dataclasses import replace

import pytest
from fuzzer import compile_backend
from fuzzer.aims import FORMS, TYPES, Aim, Types, census
from fuzzer.cases import Case, Verdict, run_case
from fuzzer.paths import PATHS
from fuzzer.series import MODEL_AIMS, Series
from fuzzer.workers import verdicts

from tilemm.autodiff.saved_softmax import SavedSoftmax
from tilemm.backends.emulator.backend import emulated_target
from tilemm.ir.ops import OPS
from tilemm.plan.target import TYPICAL
from tilemm.tracing.memory import Memory

AIMS = [Aim(types, form, "auto", skinny=True) for types in TYPES for form in FORMS]


def findings(cases):
    return (verdict.finding for verdict in map(run_case, cases) if verdict.finding)


@pytest.mark.parametrize("seed", range(4))
def test_on_the_cpu(seed):
    found = [run_case(Case(f"{seed} {number}", "cpu", AIMS)) for number in range(60)]
    assert not [verdict.finding for verdict in found if verdict.finding]
    assert sum(verdict.gradients for verdict in found) > 5


def test_model_code_takes_every_special_path():
    series = Series(Case("0", "cpu", [], libraries=("torch",)), {})
    found = [run_case(series[number]) for number in range(2, 150, 3)]
    assert not [verdict.finding for verdict in found if verdict.finding]
    assert {path for verdict in found for path in verdict.paths} == {*PATHS, "search"}


@pytest.mark.parametrize("device", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("types", [TYPES[1], Types("int32", "int32"), Types("float32", "float32", "split")], ids=str)
def test_on_the_kernels(device, types):
    aims = census(TYPICAL[90] if device == "cuda" else emulated_target(90), (types,))
    hardest = [one for one in aims if one.swap and one.products == "in turn" and "cluster" in one.split]
    reached = set()
    for number, wanted in enumerate([hardest[0]] * 3 + random.Random(0).sample(list(aims), 3)):
        verdict = run_case(Case(str(number), device, aims[wanted], wanted, ("torch", "numpy")))
        assert not verdict.finding, verdict.finding
        reached |= verdict.reached
    assert hardest[0] in reached


@pytest.mark.gpu
@pytest.mark.parametrize("types", [TYPES[1], Types("int32", "int32")], ids=str)
def test_in_zones(types):
    """The emulator's few SMs seldom hold a wave with several tiles each way."""
    aims = {one: found for one, found in census(TYPICAL[90], (types,)).items() if one.split == "in zones"}
    reached = set()
    for number, wanted in enumerate(random.Random(0).choices(list(aims), k=4)):
        verdict = run_case(Case(str(number), "cuda", aims[wanted], wanted, ("torch", "numpy")))
        assert not verdict.finding, verdict.finding
        reached |= verdict.reached
    assert reached & aims.keys()


@pytest.mark.parametrize("fault", ["a value", "a derivative", "an alias"])
def test_it_finds(fault, monkeypatch):
    if fault == "a value":
        monkeypatch.setitem(OPS, "subtract", replace(OPS["subtract"], numpy=lambda x, y: x - y + (x == 3)))
    elif fault == "a derivative":
        monkeypatch.setitem(OPS, "subtract", replace(OPS["subtract"], gradients=OPS["add"].gradients))
    else:
        monkeypatch.setattr(Memory, "read", lambda *args: None)
    assert any(findings(Case(f"{fault} {number}", "cpu", AIMS[:16], None, ("torch",)) for number in range(200)))


def test_it_finds_a_saved_softmax_that_forgets_the_label(monkeypatch):
    right = SavedSoftmax.operand_gradients
    monkeypatch.setattr(
        SavedSoftmax, "operand_gradients", lambda self, *args: right(self._replace(at_label=None), *args)
    )
    cases = (Case(str(number), "cpu", MODEL_AIMS, None, ("torch",), ("cross_entropy",)) for number in range(60))
    assert "the gradient of" in next(findings(cases))


def misbehave(case):
    if case.seed == "hangs":
        time.sleep(600)
    if case.seed == "ends":
        os._exit(3)
    return Verdict(gradients=int(case.seed))


def test_a_run_outlasts_cases_that_hang_or_end_their_process():
    cases = (Case(seed, "cpu", []) for seed in ("hangs", "ends", "raises", "7"))
    found = {case.seed: verdict for case, verdict in verdicts(cases, 2, patience=15, run=misbehave)}
    assert "never ended" in found["hangs"].finding
    assert "status 3" in found["ends"].finding
    assert "ValueError" in found["raises"].finding
    assert found["7"] == Verdict(gradients=7)


def test_the_compile_backend():
    found = [compile_backend.run_case(Case(str(number), "cpu", MODEL_AIMS)) for number in range(8)]
    assert not [verdict.finding for verdict in found if verdict.finding]
    assert sum(compile_backend.TAKEN in verdict.paths for verdict in found) > 4
