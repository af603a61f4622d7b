"""JAX's calls as XLA custom calls: how they are lowered, run and stored."""

import json
import zlib

import numpy as np
import pytest
from harness import ROOT, assert_close, assert_exact, integers, normal, python, wide

import tilemm as tm
from tilemm.frameworks.xla import handler

jax = pytest.importorskip("jax")
export = pytest.importorskip("tilemm.jax").export
jnp = jax.numpy

SAMPLE = json.loads((ROOT / "tests/stored/custom_call_v1.json").read_text())
dense = tm.fuse(lambda x, w, bias: tm.relu(x @ w.T + bias))


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def platform(request):
    with jax.default_device(jax.devices(request.param)[0]):
        yield request.param


def deep_layer():
    """On a GPU its odd pitch needs a workspace."""
    args = integers(40, 1021), integers(24, 1021), integers(24)
    x, w, bias = map(wide, args)
    return list(map(jnp.asarray, args)), np.maximum(x @ w.T + bias, 0)


def test_only_a_stored_call_leaves_its_workspace_to_the_card_that_runs_it(platform):
    args, exact = deep_layer()
    jitted, name = jax.jit(dense), {"cpu": "cpu", "gpu": "cuda"}[platform]
    exported = export(jitted, platforms=[name])(*args)
    assert "custom_call @tilemm_fused_reserving(" in jitted.lower(*args).as_text()
    assert "custom_call @tilemm_fused(" in exported.mlir_module() and "reserving" not in exported.mlir_module()
    for function in (jitted, exported.call, jax.jit(exported.call)):
        assert_exact(np.asarray(function(*args)), exact)


def test_an_exported_function_runs_in_another_process_with_its_gradient(platform, tmp_path):
    """It is exported with no GPU in sight, whatever runs it."""
    pytest.importorskip("flatbuffers")  # which JAX serialises with
    args = [normal(*shape, dtype=np.float32) for shape in ((3, 5, 8), (4, 8), (4,))]
    with jax.default_device(jax.devices("cpu")[0]):
        exported = export(jax.jit(jax.vmap(dense, (0, None, None))), platforms=["cpu", "cuda"])(*args)
        (tmp_path / "model").write_bytes(exported.serialize(vjp_order=1))
    np.savez(tmp_path / "args", *args)
    script = f"""if True:
        import jax, numpy as np, tilemm.jax
        call = jax.export.deserialize(bytearray(open("model", "rb").read())).call
        args = jax.device_put(list(np.load("args.npz").values()), jax.devices({platform!r})[0])
        np.savez("results", call(*args), jax.grad(lambda *args: call(*args).sum(), 2)(*args))
        slow = jax.jit(lambda x, *rest: call(x + jax.numpy.sort(x[0, 0, 0] * jax.numpy.arange(3e5))[0], *rest))
        show = jax.jit(lambda y: jax.debug.print("rows: {{}}", 5 + 0 * y.argmax()))
        show.lower(slow(*args).block_until_ready()).compile()
        show(slow(*args))  # these are still under way when Python exits
        [slow(*args) for _ in range(3)]
    """
    done = python("-c", script, cwd=tmp_path, timeout=100)
    assert (done.returncode, done.stdout) == (0, "rows: 5\n"), done.stderr
    y, of_bias = np.load(tmp_path / "results.npz").values()
    exact = np.maximum(wide(args[0]) @ wide(args[1]).T + args[2], 0)
    assert_close(y, exact, 1e-5)
    assert_exact(of_bias, (exact > 0).sum((0, 1)))


def run_stored(text, arrays=SAMPLE["arrays"], results=SAMPLE["results"]):
    operands = [np.array(one["values"], one["dtype"]).reshape(one["shape"]) for one in arrays]
    forms = [jax.ShapeDtypeStruct(np.shape(result), np.float32) for result in results]
    return [np.asarray(result) for result in jax.ffi.ffi_call("tilemm_fused", forms)(*operands, call=text)]


def test_a_call_of_version_1_runs(platform):
    """It is a backward pass under vmap, with a number, and an array that lends only its shape."""
    for found, expected in zip(run_stored(SAMPLE["text"]), SAMPLE["results"], strict=True):
        assert_close(found, np.array(expected), 1e-5)


def forged(**changes):
    """With a checksum that is right."""
    contents = json.loads(SAMPLE["text"])["contents"] | changes
    checksum = zlib.crc32(json.dumps(contents, separators=(",", ":")).encode())
    return json.dumps({"version": 1, "checksum": checksum, "contents": contents})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SAMPLE["text"][:200], "is damaged"),
        (b"\xff\x00\xfe", "is damaged"),
        (SAMPLE["text"].replace("[0.25]", "[0.26]"), "its checksum is wrong"),
        ('{"version": 2}', "format version 2, and this tilemm reads 1. Upgrade"),
        (forged(program={"version": 99}), "format version 99.*Upgrade"),
        (forged(numbers=["0.25"]), "its numbers are not its program's"),
        (forged(absent=[0]), "leaves out an array that its program reads"),
        (forged(batches=[[2, [True]]]), "a batch does not fit"),
        (forged(batches=[]), "TraceError|ShapeError"),
        (forged(options={"kernel": {"kernel": "best"}}), "no kernel 'best'"),
    ],
    ids=range(10),
)
def test_a_damaged_or_newer_call_is_refused(platform, text, message):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        run_stored(text)


def test_an_error_in_planning_keeps_its_type():
    x = jax.device_put(np.ones((8, 8), np.float16), jax.devices("cpu")[0])
    with pytest.raises(tm.OptionError, match="kernel='wgmma'"):
        tm.matmul(x, x, kernel="wgmma", device="emulator:sm_80")


def test_symbolic_shapes_are_refused():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, n"), np.float32)
    with pytest.raises(tm.ShapeError, match="symbolic shape"):
        export(jax.jit(tm.matmul))(x, x)


def test_with_jit_disabled_and_with_empty_arrays(platform):
    args, exact = deep_layer()
    with jax.disable_jit():
        assert_exact(np.asarray(dense(*args)), exact)
    assert dense(args[0][:0], *args[1:]).shape == (0, 24)
    assert_exact(
        np.asarray(dense(args[0][:, :0], args[1][:, :0], args[2])), np.maximum(np.asarray(args[2]), 0) + 0 * exact
    )


@pytest.mark.gpu
@pytest.mark.parametrize("tune", [False, True])
def test_a_command_buffer_replays_it_with_no_python(tune, monkeypatch, tmp_path):
    if tune:
        monkeypatch.setenv("TILEMM_CACHE_DIR", str(tmp_path))
    function = dense.with_options(tune=tune)

    def layers(x, w, bias):
        return [function(x + shift, w, bias) for shift in range(6)]

    with jax.default_device(jax.devices("gpu")[0]):
        (x, w, bias), _ = deep_layer()
        jitted = jax.jit(layers, compiler_options={"xla_gpu_graph_min_graph_size": 1})
        jax.block_until_ready([jitted(x, w, bias) for _ in range(2)])
        asked, held = handler._loaded.cache_info(), []  # holding the results gives each run other addresses
        for shift in range(4):
            held.append(jitted(x - shift, w, bias))
        x, w, bias = (wide(np.asarray(array)) for array in (x, w, bias))
        for shift, results in enumerate(held):
            for more, found in enumerate(results):
                assert_exact(np.asarray(found), np.maximum((x - shift + more) @ w.T + bias, 0))
        assert handler._loaded.cache_info() == asked
