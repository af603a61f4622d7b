"""The suite `models`, with one small layer of each model."""

from contextlib import nullcontext

import pytest

from tilemm.backends.cpu import backend as cpu
from tilemm.bench.results import OURS

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from tilemm.bench.workloads import model_contest, models  # noqa: E402
from tilemm.bench.workloads.meters import HostMeter  # noqa: E402
from tilemm.bench.workloads.workload import EAGER  # noqa: E402

SMALL = {model.name: model.cut_down(128) for model in models.WORKLOADS}


@pytest.mark.parametrize("name", SMALL)
def test_each_row_runs_eagerly_and_gives_the_same_again(name):
    if name.startswith("ViT"):
        pytest.importorskip("timm")
    step = model_contest.steps_of(SMALL[name], HostMeter("cpu"))[EAGER]
    first, second = (torch.manual_seed(0) and step() for _ in range(2))
    assert (len(first) > 1) == SMALL[name].trains
    assert all(tensor.isfinite().all() for tensor in first)
    assert all(map(torch.equal, first, second))


def test_a_model_is_raced_only_if_it_is_right(monkeypatch):
    monkeypatch.setattr(model_contest, "with_empty_caches", nullcontext)  # or each row compiles Inductor's headers

    def row():
        return model_contest.run_model(SMALL["GPT-2, inference"], HostMeter("cpu"), [EAGER], profile=False)

    right = row()
    assert (right.right, right.fastest_peer, right.runs[OURS].first_call_seconds > 0) == (True, EAGER, True)
    multiply = cpu.multiply
    monkeypatch.setattr(cpu, "multiply", lambda *args: multiply(*args) * 1.2)
    wrong = row()
    assert (wrong.microseconds, wrong.runs[OURS].failure[:5]) == (None, "wrong")


@pytest.mark.parametrize(("scale", "is_right"), [(1, True), (0, False), (0.8, False), (1.2, False)])
def test_gradients_of_a_wrong_size_do_not_hide_in_the_noise_of_dropout(scale, is_right):
    torch.manual_seed(0)

    def step(scale=1):
        return [torch.ones(()), *(scale * torch.dropout(torch.ones(10_000), 0.4, train=True) for _ in range(3))]

    runs = model_contest.checked({EAGER: step, OURS: lambda: step(scale)}, [OURS], HostMeter("cpu"))
    assert (runs[OURS].failure is None) == is_right
