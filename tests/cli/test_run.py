"""`tilemm run`, and the files that it reads and writes."""

import io
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from command_line import assert_refused
from harness import assert_close, assert_exact, integers, python, wide
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import tilemm as tm
from tilemm.expression import Expression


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
        (saved(np.ones(4), np.savez)[:-30], "cut off"),
        (saved(np.array([{}], object), np.savez), "pickled"),
        (saved(np.ones(4, tm.bfloat16)), "Save it as .safetensors"),
        (ONES[:-9], "cut off"),
        (ONES[:20], "cut off"),
        (ONES.replace(b"(4, 4)", b"(4, 4'"), "damaged"),
        (ONES.replace(b"(4, 4), }" + b" " * 14, b"(4, 999999999999999), }"), "damaged"),
        (b"", "not a .npy, .npz or .safetensors file"),
        (b"1,2\n3,4\n", "not a .npy, .npz or .safetensors file"),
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
        ("a a=a.npy -o out.CSV", "writes only .npy, .npz and .safetensors"),
        ("a a=a.npy -o out.npy:c", "has no names"),
        ("a,a a=a.npy -o out.npz:c -o out.npz:c", "the same name"),
        ("a,a a=a.npy -o out.npz:c -o out.npz", "the same file"),
        ("'a.astype(complex128)' a=a.npy -o out.safetensors", "cannot hold complex128"),
        (f"a[{'None,' * 70}] a=a.npy -o out.npy", "72 axes"),
        ("'[a] * 9999999999' a=a.npy -o out.npy", "not plain maths"),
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


SAVERS = {
    "npz": lambda path, arrays: np.savez_compressed(path, **arrays),
    "safetensors": lambda path, arrays: save_file(arrays, path, {"format": "pt"}),
}


def loaded(path):
    return dict(np.load(path)) if path.suffix == ".npz" else load_file(path)


@pytest.mark.parametrize("kind", SAVERS)
def test_named_results_join_the_other_arrays_of_their_file(tilemm, tmp_path, kind):
    a, b, path = integers(5, 7), integers(7, 3), tmp_path / f"my file.{kind}"
    SAVERS[kind](path, {"x": a, "dense/kernel:0": b, "old": a})
    done = tilemm(f"run 'a @ b, (a @ b).T' 'a={path}:x' 'b={path}:dense/kernel:0' -o '{path}:old' -o '{path}:new'")
    assert done.code == 0, done
    found = loaded(path)
    expected = {"x": a, "dense/kernel:0": b, "old": wide(a) @ wide(b), "new": wide(b.T) @ wide(a.T)}
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        assert_exact(found[name], values)
    assert kind == "npz" or safe_open(path, "np").metadata() == {"format": "pt"}


@pytest.mark.parametrize("kind", SAVERS)
def test_a_file_with_one_array_needs_no_name(tilemm, tmp_path, kind):
    SAVERS[kind](tmp_path / f"a.{kind}", {"x": (a := integers(4, 4))})
    assert tilemm(f"run 'a @ a, a.sum()' a=a.{kind} -o a.{kind} -o b.{kind}").code == 0
    (first,), (second,) = (loaded(tmp_path / f"{name}.{kind}").items() for name in "ab")
    assert (first[0], second[0]) == ("x", "result")
    assert_exact(first[1], wide(a) @ wide(a))
    assert_exact(second[1], wide(a).sum())


@pytest.mark.parametrize("kind", SAVERS)
@pytest.mark.parametrize(
    ("arguments", "cut", "message"),
    [
        ("a={} -o out.npy", None, "holds 'x', 'y'. Name one"),
        ("a={}:z -o out.npy", None, "no array 'z'"),
        ("a={0}:x -o {0}", None, "would be lost"),
        ("a={}:x -o out.npy", -9, "cut off"),
        ("a=a.npy -o {}:z", -9, "cut off"),
    ],
)
def test_a_file_of_several_arrays_is_refused_and_left_whole(tilemm, tmp_path, kind, arguments, cut, message):
    (tmp_path / "a.npy").write_bytes(ONES)
    SAVERS[kind](path := tmp_path / f"both.{kind}", {"x": np.ones(4), "y": np.ones(4)})
    path.write_bytes(before := path.read_bytes()[:cut])
    assert_refused(tilemm(f"run a {arguments.format(path.name)}"), message)
    assert (path.read_bytes(), len(os.listdir(tmp_path))) == (before, 2)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_safetensors_keep_narrow_types_as_torch_reads_them(tilemm, tmp_path, name):
    x = torch.tensor([[1.5, -2, 0.25], [3, 0, -0.5]]).to(getattr(torch, name))
    safetensors.torch.save_file({"x": x}, path := tmp_path / "a.safetensors")
    done = tilemm(f"run 'a.T, a.T, a @ a.T' a={path} -o {path}:t -o t.npz -o {path}:square")
    assert (done.code, f"Only .safetensors can keep {name}" in done.err) == (0, True)
    found = safetensors.torch.load_file(path)
    assert [found[key].dtype for key in ("x", "t", "square")] == [x.dtype, x.dtype, torch.bfloat16]
    assert found["x"].float().equal(x.float()) and found["t"].float().equal(x.float().T)
    assert found["square"].equal((x.float() @ x.float().T).bfloat16())
    assert_exact(loaded(tmp_path / "t.npz")["result"], x.double().numpy().T)


def test_a_npy_file_that_0_1_0_wrote_under_another_extension_still_opens(tilemm, tmp_path):
    for name in ("a.npz", "a.safetensors", "a.csv"):
        (tmp_path / name).write_bytes(ONES)
        assert tilemm(f"run 'a @ a' a={name} -o out.npy").code == 0
        assert_exact(np.load(tmp_path / "out.npy"), np.full((4, 4), 4))


def test_run_in_a_pipe():
    command = [sys.executable, "-m", "tilemm", "run", "a @ a", "a=/dev/stdin", "-o", "/dev/stdout", "--device", "cpu"]
    done = subprocess.run(command, input=ONES, capture_output=True, check=True)
    assert_exact(np.load(io.BytesIO(done.stdout)), np.full((4, 4), 4))


X, W, LABELS = integers(6, 128, dtype="f4"), integers(2, 128, 5, dtype="f4"), np.array([0, 4, 2, 2, 1, 3])
Z = wide(X) @ wide(W[0])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("topk(x @ w[0], 2).values", -np.sort(-Z)[:, :2]),
        ("cross_entropy(x @ w[0] / 64, i)", np.mean(np.log(np.exp(Z / 64).sum(1)) - Z[range(6), LABELS] / 64)),
        ("grouped_matmul(x, w, i[1:3])", np.concatenate([Z[:4], wide(X[4:]) @ wide(W[1])])),
        ("x @ quantize(w[0].T, 'int4').T", wide(X) @ wide(tm.quantize(W[0].T, "int4").dequantize().T)),
        ("dropout(x @ w[0], 0.5, key=7)", tm.dropout(Z, 0.5, 7)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_functions_of_models(tilemm, tmp_path, text, expected):
    np.savez(tmp_path / "all.npz", x=X, w=W, i=LABELS)
    names = " ".join(f"{name}=all.npz:{name}" for name in Expression(text).names)
    assert (done := tilemm(f'run "{text}" {names} -o out.npy')).code == 0, done
    assert_close(np.load(tmp_path / "out.npy"), np.asarray(expected), 1e-5)
