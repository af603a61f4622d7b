"""The command line."""

import io
import json
import os
import pickle
import re
import shlex
import sys
from typing import NamedTuple

import numpy as np
import pytest
from harness import assert_exact, integers, python, wide
from typer.testing import CliRunner

from tilemm.backends import cpu
from tilemm.backends.cuda import driver
from tilemm.bench import plots, suites
from tilemm.bench.cases import Case
from tilemm.bench.device_arrays import DeviceArray
from tilemm.bench.results import Results
from tilemm.cli.main import app, main
from tilemm.interop.registry import ADAPTERS
from tilemm.ir.dtypes import PRODUCT_TYPES


class Done(NamedTuple):
    code: object
    out: str
    err: str


@pytest.fixture
def tilemm(monkeypatch, capsys, tmp_path):
    """Runs a command line in an empty folder, as if there were no GPU."""
    monkeypatch.setattr(driver, "device_count", lambda: 0)
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["tilemm", *shlex.split(line)])
        with pytest.raises(SystemExit) as stop:
            main()
        return Done(stop.value.code, *capsys.readouterr())

    return run


def assert_refused(done, message):
    assert isinstance(done.code, str), done
    assert message in done.code
    assert done.code.startswith("tilemm: ")
    assert "\n" not in done.code
    assert ".py:" not in done.code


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
    assert cases == suites.sweep(0) and not set(cases) & set(suites.sweep(1))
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


def test_run_on_files_as_people_save_them(tilemm, tmp_path):
    a, b, v = integers(5, 7, dtype=np.float32), integers(7, 3, dtype=np.float32), integers(3, dtype=np.int16)
    for name, array in {"my a.npy": np.asfortranarray(a), "b=é.npy": b.astype(">f4"), "v.npy": v.astype(">i2")}.items():
        np.save(tmp_path / name, array)
    (tmp_path / "my a.npy").chmod(0o640)
    done = tilemm("run 'relu(alpha * a @ b + v)' 'a=my a.npy' b=b=é.npy v=v.npy alpha=-2 -o 'my a.npy'")
    assert (done.code, "the CPU" in done.err) == (0, True)
    assert_exact(np.load(tmp_path / "my a.npy"), np.maximum(-2 * wide(a) @ wide(b) + v, 0))
    assert (tmp_path / "my a.npy").stat().st_mode & 0o777 == 0o640

    done = tilemm("run 'b @ b[0], (b.T @ b).astype(bfloat16)' b=b=é.npy -o first -o second.npy --device emulator")
    assert done.code == 0, done
    assert_exact(np.load(tmp_path / "first"), wide(b) @ wide(b[0]))
    assert_exact(np.load(tmp_path / "second.npy"), wide(b.T) @ wide(b))
    assert len(list(tmp_path.iterdir())) == 5


def saved(array, save=np.save):
    save(file := io.BytesIO(), array)
    return file.getvalue()


ONES = saved(np.ones((4, 4)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (saved(np.array([{}], object)), "pickled"),
        (pickle.dumps(np.ones((4, 4))), "is a pickle"),
        (saved(np.ones(4), np.savez), "archive"),
        (ONES[:-9], "cut off"),
        (ONES[:20], "cut off"),
        (ONES.replace(b"(4, 4)", b"(4, 4'"), "damaged"),
        (ONES.replace(b"(4, 4), }" + b" " * 14, b"(4, 999999999999999), }"), "damaged"),
        (b"", "not a .npy file"),
        (b"1,2\n3,4\n", "not a .npy file"),
        (saved(np.ones((4, 4), "m8[s]")), "timedelta64"),
        (saved(np.ones((4, 5))), "equal inner sizes"),
        (None, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_run_refuses_a_bad_file_and_keeps_the_old_result(tilemm, tmp_path, content, message):
    if content is not None:
        (tmp_path / "a.npy").write_bytes(content)
    (tmp_path / "out.npy").write_bytes(b"old")
    assert_refused(tilemm("run 'a @ a' a=a.npy -o out.npy"), message)
    assert (tmp_path / "out.npy").read_bytes() == b"old"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("'a @ b' a=a.npy -o out.npy", "b has no value"),
        ("'a @ a' a=a.npy c=2 -o out.npy", "no variable c"),
        ("'a @ a' a.npy -o out.npy", "NAME=VALUE"),
        ("'a @ a' a=a.npy a=a.npy -o out.npy", "twice"),
        ("'a + 1' a=2 -o out.npy", "Every name is a number"),
        ("'open(a)' a=a.npy -o out.npy", "no function 'open'"),
        ("'a if a else a' a=a.npy -o out.npy", "not plain maths"),
        ("'a @' a=a.npy -o out.npy", "cannot be read"),
        ("'a, a' a=a.npy -o out.npy", "one -o for each"),
        ("a a=a.npy -o .", "a folder"),
        ("a a=a.npy -o new/", "a folder"),
        ("a a=~nobody-at-all/a.npy -o out.npy", "No such file"),
    ],
)
def test_run_refuses_bad_arguments(tilemm, tmp_path, arguments, message):
    (tmp_path / "a.npy").write_bytes(ONES)
    assert_refused(tilemm(f"run {arguments}"), message)
    assert os.listdir(tmp_path) == ["a.npy"]


def test_run_refuses_a_loop_of_links(tilemm, tmp_path):
    (tmp_path / "a.npy").write_bytes(ONES)
    (tmp_path / "loop").symlink_to("loop")
    assert_refused(tilemm("run a a=a.npy -o loop"), "a loop of links")


def test_run_on_a_full_disk_keeps_its_input(tmp_path):
    (tmp_path / "a.npy").write_bytes(before := saved(np.ones((64, 64))))
    script = "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (999, 999)); from tilemm.cli.main import main; main()"
    done = python("-c", script, "run", "a @ a", "a=a.npy", "-o", "a.npy", "--device", "cpu", cwd=tmp_path)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_info_and_cache_clear(tilemm, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEMM_CACHE_DIR", str(tmp_path))
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels" / ("0" * 64)).touch()
    assert all(part in tilemm("info").out for part in ("GPU", "NVRTC", "emulator", "numpy", f"{tmp_path} (1 entries"))
    assert "Removed 1 " in tilemm("cache clear").out
    assert "(0 entries" in tilemm("info").out
