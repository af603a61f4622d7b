"""A quick run of the differential fuzzer in tools/fuzzer, and proof that it can find a fault."""

import random
from dataclasses import replace

import pytest
from fuzzer.aims import FORMS, TYPES, Aim, Types, census
from fuzzer.cases import Case, run_case

from tilemm.backends.emulator.backend import emulated_target
from tilemm.ir.ops import OPS
from tilemm.plan.target import TYPICAL
from tilemm.tracing.memory import Memory

AIMS = [Aim(types, form, "auto", skinny=True) for types in TYPES for form in FORMS]


def findings(cases):
    return (verdict.finding for verdict in map(run_case, cases) if verdict.finding)


@pytest.mark.parametrize("seed", range(4))
def test_on_the_cpu(seed):
    verdicts = [run_case(Case(f"{seed} {number}", "cpu", AIMS)) for number in range(100)]
    assert not [verdict.finding for verdict in verdicts if verdict.finding]
    assert sum(verdict.gradients for verdict in verdicts) > 10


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


@pytest.mark.parametrize("fault", ["a value", "a derivative", "an alias"])
def test_it_finds(fault, monkeypatch):
    if fault == "a value":
        monkeypatch.setitem(OPS, "subtract", replace(OPS["subtract"], numpy=lambda x, y: x - y + (x == 3)))
    elif fault == "a derivative":
        monkeypatch.setitem(OPS, "subtract", replace(OPS["subtract"], gradients=OPS["add"].gradients))
    else:
        monkeypatch.setattr(Memory, "read", lambda *args: None)
    assert any(findings(Case(f"{fault} {number}", "cpu", AIMS[:16], None, ("torch",)) for number in range(200)))
