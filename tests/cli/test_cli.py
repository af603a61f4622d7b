"""The command line."""

import json
import re

import numpy as np
import pytest
from command_line import assert_refused
from harness import assert_exact, integers, python, wide
from typer.testing import CliRunner

from tilemm import __version__
from tilemm.backends.cpu import backend as cpu
from tilemm.bench import plots, suites
from tilemm.bench.cases import Case
from tilemm.bench.device_arrays import DeviceArray
from tilemm.bench.results import Results
from tilemm.cli.main import app
from tilemm.interop.registry import ADAPTERS
from tilemm.ir.dtypes import PRODUCT_TYPES


def test_as_a_process_it_is_plain_when_piped_and_fails_in_one_line():
    done = python("-m", "tilemm", "bench", "--shape", "96x64x32", CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.isascii()
    assert "\x1b" not in done.stdout
    assert all(
        part in done.stdout for part in ("runs on the CPU", "96x64x32", "FLOP/s", "ratio", "mean error", "right")
    )
    done = python("-m", "tilemm", "bench", "--kernel", "9")
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)


@pytest.mark.parametrize("command", ["", "bench", "run", "explain", "info", "cache", "cache clear"])
def test_help(tilemm, command):
    done = tilemm(f"{command} --help")
    assert (done.code, done.out.startswith(f"Usage: tilemm {command}")) == (0, True)


def test_bench_takes_any_problem_and_writes_json_and_a_plot(tilemm, tmp_path):
    done = tilemm(
        "bench 'gelu(a @ b * s + bias) * t + r' --input s=m --input r=mn --input t=0.5 --shape 40x24x8 "
        "--shape 64x64x64 --dtype float32 --precision tf32 --layout TNT --kernel auto --json out.json --plot out.png"
    )
    assert done.code == 0, done
    stored = Results.read(tmp_path / "out.json")
    assert json.loads(stored.to_json()) == json.loads((tmp_path / "out.json").read_text())
    assert [(row.shape, row.types, row.right) for row in stored.rows] == [
        (shape, "float32 tf32 TNT", True) for shape in ("40x24x8", "64x64x64")
    ]
    assert 1e-5 < stored.rows[1].mean_relative_error < stored.rows[1].largest_relative_error < 1e-2
    assert stored.machine["numpy"] == np.__version__
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_the_sweep_follows_from_its_seed_and_spans_its_ranges():
    cases = suites.SUITES["sweep"]
    fitted = {case for seed in (*range(12), 2026, 2027, 2029) for case in suites.sweep(seed)}
    assert cases == suites.sweep(2030)
    assert [case.shape for case in cases if case in fitted] == ["1x704x576"]  # by chance
    assert (len(cases), sum(case.layout == "NN" for case in cases)) == (200, 66)
    assert all(1 <= case.m <= 16384 and {case.n, case.k} <= set(range(512, 20_001, 64)) for case in cases)
    assert 80 < sum(case.m <= 128 for case in cases) < 120


def test_a_sweep_runs_its_seeds_shapes_and_is_drawn_as_points(tilemm, tmp_path, monkeypatch):
    monkeypatch.setattr(plots, "_MOST_BARS", 2)
    monkeypatch.setattr(suites, "sweep", lambda seed: [Case(seed + m, 16, 16, peers=()) for m in range(3)])
    assert tilemm("bench --suite sweep --seed 5 --json out.json --plot out.svg").code == 0
    assert [row["shape"] for row in json.loads((tmp_path / "out.json").read_text())["rows"]] == [
        f"{m}x16x16" for m in (5, 6, 7)
    ]
    assert "s microseconds" in (tmp_path / "out.svg").read_text()


def test_a_suite_on_the_cpu_is_drawn_as_ratios(tilemm, tmp_path, monkeypatch):
    monkeypatch.setattr(suites, "TYPES_ON_THE_CPU", suites.cut_down(suites.TYPES_ON_THE_CPU, 32))
    assert tilemm("bench --suite types --plot out.svg").code == 0
    assert "x NumPy" in (tmp_path / "out.svg").read_text()


@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn", "bfloat16"])
def test_kernel_0_on_the_cpu_is_numpy(tilemm, dtype):
    assert re.search(r" NT +NumPy .* right", tilemm(f"bench a@b --shape 8x8x8 --dtype {dtype} --kernel 0").out)


def test_keywords_take_variables(tilemm, tmp_path):
    np.save(tmp_path / "a.npy", a := integers(4, 4, dtype=np.float32))
    assert tilemm("run 'clip(gemm(a, a, c=a, alpha=s), max=a.shape[0])' a=a.npy s=3 -o out.npy").code == 0
    assert_exact(np.load(tmp_path / "out.npy"), np.minimum(3 * wide(a) @ wide(a) + a, 4))


def test_the_emulator_checks_the_ladder_and_claims_no_speed(tilemm, tmp_path):
    done = tilemm("bench --suite ladder --device emulator --json out.json")
    rows = Results.read(tmp_path / "out.json").rows
    assert {row.kernel for row in rows} == {"naive", "shared", "register", "mma", "wgmma"}
    assert all(row.right and row.microseconds is None for row in rows)
    assert (done.code, "FLOP" in done.out) == (0, False)


@pytest.mark.gpu
def test_bench_on_the_gpu(monkeypatch):
    monkeypatch.setitem(ADAPTERS, DeviceArray, ADAPTERS.get(DeviceArray))  # the command brings its own stream
    for arguments, expected in {
        "": "4096x4096x4096",
        "relu(a@b+v) --shape 512x768x256 --kernel 0 --kernel 4 --layout TN": "cuBLASLt",
        "silu(a@b*v) --shape 512x768x256 --kernel 0 --kernel auto --layout NTT --input v=m": "product alone",
        "a@b --shape 512x768x256 --kernel 0 --kernel 3 --dtype float32 --layout TNT --tile 128x128x16": "128x128x16",
        "logsumexp(a@b,axis=0) --shape 511x767x255 --dtype float8_e4m3fn": "right",
    }.items():
        result = CliRunner().invoke(app, ["bench", *arguments.split()])
        assert (result.exit_code, expected in result.output) == (0, True), (result.output, result.exception)


def test_a_wrong_result_fails_the_command_and_is_not_timed(tilemm, monkeypatch):
    multiply = cpu.multiply
    monkeypatch.setattr(cpu, "multiply", lambda *args: multiply(*args) * 1.01)
    done = tilemm("bench --shape 32x32x32")
    assert (done.code, "WRONG" in done.out, "FLOP" in done.out) == (1, True, False)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bench --shape 4x4", "three positive sizes"),
        ("bench --shape 4x4x2147483648", "under 2^31"),
        ("bench --shape 2000000000x2000000000x2000000000", "memory"),
        ("bench --kernel fast", "0 vendor, 1 naive, 2 shared, 3 register, 4 mma, 5 wgmma"),
        ("bench --kernel 3", "--device emulator"),
        ("bench --kernel 0 --device emulator", "cannot run"),
        ("bench --kernel 3 --tile 7x7x7 --device emulator", "whole warps"),
        ("bench --dtype complex64", "float16, bfloat16"),
        ("bench --layout XY", "N or T"),
        ("bench --precision tf32", "--dtype float32"),
        ("bench --device tpu", "'emulator'"),
        ("bench --suite fast", "plain, unaligned"),
        ("bench --suite plain --shape 4x4x4", "its own"),
        ("bench --suite layers --kernel 4", "planner's own choices"),
        ("bench 'topk(a @ b, 2)'", "no reference for topk"),
        ("bench --suite plain --seed 1", "--suite sweep"),
        ("bench --suite plain --row 1", "--suite layers"),
        ("bench --suite ladder", "--device emulator"),
        ("bench --json nowhere/out.json", "no such folder"),
        ("bench --json out.png --plot ./out.png", "the same file"),
        ("bench 'a + b'", "must multiply"),
        ("explain a@b --dtype int64 --shape 2000000000x2000000000x2000000000", "memory"),
        ("bench --plot out.docx", ".png"),
        ("bench 'x @ y'", "a and b"),
        ("bench 'a @ b + v' --input v=k", "m, n, mn or a number"),
        ("bench 'a @ b' --input v=n", "no variable v"),
        ("explain 'a @ b.T' --shape 4x5x6", "equal inner sizes"),
        ("explain 'a @ b' --arch sm_50", "sm_75"),
        ("explain 'a @ b' --kernel 0", "only a peer"),
    ],
)
def test_a_bad_option_gets_one_line(tilemm, line, message):
    assert_refused(tilemm(line), message)


def test_explain_for_any_architecture(tilemm):
    assert "1. wgmma: 4096x4096x4096" in tilemm("explain 'relu(a @ b + bias)'").out
    done = tilemm("explain 'relu(a @ b + bias)' --arch sm_75 --dtype int8 --shape 99999x99999x99999 --source")
    assert all(part in done.out for part in ("// 3. mma", "T4 (sm_75)", "#define TM_ARCH 75", "MmaGemm<Cfg, Epilogue,"))
    assert "NumPy's BLAS" in tilemm("explain a@b --device cpu").out


@pytest.mark.parametrize("dtype", PRODUCT_TYPES, ids=str)
def test_explain_and_bench_take_every_type(tilemm, dtype):
    problem = f"a@b --shape 64x32x16 --dtype {dtype} --layout TN"
    assert re.match(rf"a@b at 64x32x16, {dtype} TN\n\d launch(es)? on H100", tilemm(f"explain {problem}").out)
    assert tilemm(f"bench {problem}").code == 0


def test_the_version(tilemm):
    assert tilemm("--version")[:2] == (0, f"tilemm {__version__}\n")


@pytest.mark.parametrize("dtype", ["float16", "int8"])
@pytest.mark.parametrize(
    "text",
    [
        "einsum('mk,kn->nm', a, b)",
        "concatenate([a @ b, -(a @ b)], 1)",
        "stack((a @ b, real(a @ b)), axis=0).reshape(2, -1, 8).swapaxes(0, 1)",
        "take_along_axis(a @ b, argmax(a @ b, 1, keepdims=True), 1)",
    ],
)
def test_bench_checks_arrangements(tilemm, text, dtype):
    assert tilemm(f'bench "{text}" --shape 32x16x8 --dtype {dtype}').code == 0


def test_info_and_cache_clear(tilemm, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEMM_CACHE_DIR", str(tmp_path))
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels" / ("0" * 64)).touch()
    assert all(part in tilemm("info").out for part in ("GPU", "NVRTC", "emulator", "numpy", f"{tmp_path} (1 entry"))
    assert "Removed 1 " in tilemm("cache clear").out
    assert "(0 entries" in tilemm("info").out
