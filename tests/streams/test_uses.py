"""The examples and the suite."""

import runpy

import pytest
import torch
from harness import ROOT, plan_of

import tilemm as tm
from tilemm.bench.workloads import checks, streams, workload


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["gaussian_process", "sinkhorn", "semantic_search"])
def test_example(name, device, capsys):
    pytest.importorskip("transformers" if name == "semantic_search" else "sklearn")
    try:
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"](device)
    except OSError as error:
        if "huggingface.co" not in str(error):
            raise
        pytest.skip("the weights cannot be downloaded")
    assert "matches" in capsys.readouterr().out


each_row = pytest.mark.parametrize("row", streams.WORKLOADS, ids=lambda row: row.name)


@each_row
def test_a_row_of_the_suite_is_right(row):
    small = row.cut_down(64)
    inputs = small.make_inputs("cpu", 0)
    assert checks.compare(inputs.run(tm.fuse(small.function)), checks.reference(small, inputs), small.eps).right


@each_row
def test_a_row_takes_under_a_twentieth_of_its_squares_memory(row, monkeypatch):
    monkeypatch.setattr(workload.Source, "normal", lambda source, *shape, **_: torch.empty(shape, dtype=source.dtype))
    first, *others = row.make_inputs("cpu", 0).arguments
    plan, square_bytes = plan_of(row.function, (first, *others)), first[..., 0].numel() * row.sizes[1] * 2
    assert plan.workspace_bytes < square_bytes / 20
    assert {"stream", "select"} & {launch.kernel.config.family for launch in plan.launches}
