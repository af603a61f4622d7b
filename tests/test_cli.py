"""The command line, and the check behind `bench`."""

import json

import numpy as np
import pytest
from harness import normal, python, wide
from typer.testing import CliRunner

from tilemm.backends import cpu
from tilemm.backends.cuda import driver
from tilemm.bench import accuracy
from tilemm.bench.device_arrays import DeviceArray
from tilemm.cli.main import app
from tilemm.interop.registry import ADAPTERS


def tilemm(*arguments, **environment):
    return python("-m", "tilemm", *arguments, **environment)


def test_bench_on_the_cpu_says_so_and_writes_json(tmp_path):
    path = tmp_path / "results.json"
    done = tilemm(
        "bench", "--shape", "96x64x32", "--dtype", "bfloat16", "--layout", "TN", "--json", path, CUDA_VISIBLE_DEVICES=""
    )
    assert done.returncode == 0, done.stderr
    assert all(part in done.stdout for part in ("runs on the CPU", "96x64x32", "TFLOP/s", "ratio", "right"))
    stored = json.loads(path.read_text())
    assert (stored["version"], stored["rows"][0]["m"], stored["rows"][0]["right"]) == (1, 96, True)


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


def test_a_wrong_result_fails_the_command(monkeypatch):
    multiply = cpu.multiply
    monkeypatch.setattr(driver, "device_count", lambda: 0)
    monkeypatch.setattr(cpu, "multiply", lambda *args: multiply(*args) * 1.01)
    result = CliRunner().invoke(app, ["bench", "--shape", "32x32x32"])
    assert (result.exit_code, "WRONG" in result.output) == (1, True)


def test_the_check_sees_one_wrong_element():
    a, b = normal(64, 256), normal(256, 64)
    got = (wide(a) @ wide(b)).astype(np.float16)
    assert accuracy.check(got, a, b).right
    worst = np.unravel_index(got.argmax(), got.shape)
    for wrong in (got[worst] + 2 * np.spacing(got[worst]), np.nan, np.inf):
        got[worst] = wrong
        assert not accuracy.check(got, a, b).right


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shape", "4x4"], "three positive sizes"),
        (["--suite", "fast"], "plain, unaligned"),
        (["--suite", "plain"], "no GPU"),
    ],
)
def test_a_bad_option_gets_one_line(arguments, message):
    done = tilemm("bench", *arguments, CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert message in done.stderr


def test_info_and_cache_clear(tmp_path):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels" / ("0" * 64)).touch()
    shown = tilemm("info", TILEMM_CACHE_DIR=str(tmp_path)).stdout
    assert all(part in shown for part in ("GPU", "NVRTC", "emulator", "numpy", f"{tmp_path} (1 entries"))
    assert "Removed 1 " in tilemm("cache", "clear", TILEMM_CACHE_DIR=str(tmp_path)).stdout
