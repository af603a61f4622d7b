"""The suites of workloads, at small sizes."""

import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from tilemm.backends.cpu import backend as cpu
from tilemm.bench.results import OURS, OUT_OF_MEMORY, Results
from tilemm.cli import bench
from tilemm.cli.main import app
from tilemm.errors import OptionError

torch = pytest.importorskip("torch")

from tilemm.bench.workloads import checks, layers, suite  # noqa: E402
from tilemm.bench.workloads.workload import EAGER, PEERS  # noqa: E402

LIMIT = 128
SMALL = [workload.cut_down(LIMIT) for workload in layers.WORKLOADS]
LORA, LOSS, MLP = SMALL[0], SMALL[3], SMALL[4]
each_workload = pytest.mark.parametrize("workload", SMALL, ids=lambda workload: workload.name)


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Gives the command's outcome, and the rows that it stored."""
    monkeypatch.setitem(bench._DEFAULT_SIZES, "cpu", LIMIT)
    path = tmp_path / "out.json"

    def command(options=""):
        done = CliRunner().invoke(app, f"bench --suite layers --device cpu --json {path} {options}")
        return done, Results.read(path).rows if path.exists() else None

    return command


def test_chosen_rows_are_raced_and_stored(run, tmp_path):
    done, rows = run(f"--row mlp --row 1 --profile --plot {tmp_path}/out.svg")
    assert done.exit_code == 0, done.output
    assert [(row.function, row.right, row.fastest_peer) for row in rows] == [(w.name, True, EAGER) for w in (LORA, MLP)]
    assert all(1e-3 < found.relative_error < 6e-3 for row in rows for found in row.runs.values())
    assert [name for name, _ in rows[0].runs[EAGER].kernels].count("aten::linear") == 3
    assert "aten::linear" in done.output
    stored = json.loads((tmp_path / "out.json").read_text())
    assert (stored["version"], json.loads(Results.read(tmp_path / "out.json").to_json())) == (2, stored)


def test_tilemm_can_run_alone(run):
    _, (row,) = run("--row lora --peer none")
    assert (list(row.runs), row.ratio, row.microseconds > 0) == ([OURS], None, True)


@pytest.mark.parametrize(("options", "listed"), [("--row 7", "1 LoRA"), ("--peer jax", "2 torch.compile; 3 none")])
def test_an_unknown_name_lists_the_known_ones(run, options, listed):
    done, rows = run(options)
    assert (type(done.exception), listed in str(done.exception), rows) == (OptionError, True, None)


@each_workload
def test_the_reference_is_the_same_in_chunks(workload, monkeypatch):
    inputs = workload.make_inputs("cpu", 0)
    whole = checks.reference(replace(workload, by_rows=()), inputs)
    monkeypatch.setattr(checks, "CHUNK_ROWS", 50)
    torch.testing.assert_close(checks.reference(workload, inputs), whole)
    assert len(whole) == 1 + len(inputs.trained)


@each_workload
def test_the_check_passes_torch_and_sees_small_faults_in_each_result(workload):
    inputs = workload.make_inputs("cpu", 0)
    results, expected = inputs.run(workload.function), checks.reference(workload, inputs)
    assert checks.compare(results, expected, workload.eps).right
    for got, exact in zip(results, expected, strict=True):
        faults = [got * 1.02, got.clone(), got.clone(), got[None]]
        faults[1].view(-1)[-1] = torch.nan
        faults[2].view(-1)[-1] += got.float().square().mean().sqrt()
        assert not any(checks.compare([fault], [exact], workload.eps).right for fault in faults)


def test_the_check_sees_a_fault_in_the_gradient_of_a_word_that_is_no_label():
    inputs = LOSS.make_inputs("cpu", 0)
    results = inputs.run(LOSS.function)
    results[2][min(set(range(LIMIT)) - set(inputs.arguments[2].tolist()))] *= 1.1
    assert not checks.compare(results, checks.reference(LOSS, inputs), LOSS.eps).right


def test_a_wrong_row_is_not_timed(run, monkeypatch):
    multiply = cpu.multiply
    monkeypatch.setattr(cpu, "multiply", lambda *args: multiply(*args) * 1.02)
    done, (row,) = run("--row lora")
    assert (done.exit_code, row.microseconds, row.runs[OURS].failure[:5]) == (1, None, "wrong")


def _exhausted(*args):
    raise torch.OutOfMemoryError("Tried to allocate 31.31 GiB.")


def test_a_failure_costs_no_other_row_and_no_other_peer(run, monkeypatch):
    broken = replace(LORA, name="broken", inputs=lambda *args: 1 / 0)
    refused = replace(LORA, name="refused", function=lambda x, *rest: x[x > 0])
    peers = {"large": lambda function: _exhausted, EAGER: PEERS[EAGER]}
    monkeypatch.setattr(layers, "WORKLOADS", [broken, refused, replace(LORA, peers=peers)])
    done, rows = run("--peer large --peer eager")
    assert [str(row.runs[OURS].failure).partition(":")[0] for row in rows[::2]] == ["ZeroDivisionError", "None"]
    assert (done.exit_code, [row.right for row in rows]) == (1, [False, False, True])
    assert (rows[2].runs["large"].failure, list(rows[2].peer_microseconds)) == (OUT_OF_MEMORY, [EAGER])
    assert "large: out of memory" in done.output


def test_after_a_fault_of_the_device_the_rows_go_on_in_another_process(run, monkeypatch):
    monkeypatch.setattr(cpu, "multiply", lambda *args: 1 / 0)
    monkeypatch.setattr(suite, "_still_works", lambda device: False)
    _, rows = run("--row lora --row mlp --peer none")
    assert [row.right for row in rows] == [False, True]
