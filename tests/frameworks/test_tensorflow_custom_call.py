"""TensorFlow's calls as XLA custom calls: unknown sizes, what a gradient runs, SavedModels, and the way without XLA."""

import shutil

import numpy as np
import pytest
from harness import ROOT, assert_close, normal, python

import tilemm as tm
from tilemm.backends.cpu import backend as cpu

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")
Dense = pytest.importorskip("tilemm.keras").Dense
internals = pytest.importorskip("tilemm.frameworks.tensorflow.internals")

pytestmark = pytest.mark.filterwarnings("error:.*(fused function|tilemm cannot):RuntimeWarning")
dense = tm.fuse(lambda x, w, bias: tm.tanh(x @ w + bias))
SIGNATURE = [tf.TensorSpec(shape, tf.float64) for shape in ((None, None, 4), (4, 6), (None, None, 6))]


def tensors(*shapes):
    return [tf.constant(normal(*shape, dtype=np.float64)) for shape in shapes]


def with_gradients(function):
    def both(*args):
        with tf.GradientTape() as tape:
            tape.watch(args)
            loss = tf.reduce_sum(tf.sin(result := function(*args)))
        return [result, *tape.gradient(loss, args, unconnected_gradients="zero")]

    return both


def assert_all_close(found, expected):
    for got, wanted in zip(found, expected, strict=True):
        assert_close(np.asarray(got), np.asarray(wanted), 1e-10)


# Each has TensorFlow's own form, and the shape that a graph must know.
GENERAL = {
    "a residual": (lambda x, w, y: tm.tanh(x @ w) + y, lambda x, w, y: tf.tanh(x @ w) + y, [None, None, 6]),
    "a loss": (
        lambda x, w, y: tm.logsumexp(x @ w + y, -1).mean(),
        lambda x, w, y: tf.reduce_mean(tf.reduce_logsumexp(x @ w + y, -1)),
        [],
    ),
    "arithmetic on sizes": (
        lambda x, w, y: (x @ w)[:, 1:].reshape(-1, 3),
        lambda x, w, y: tf.reshape((x @ w)[:, 1:], (-1, 3)),
        [None, 3],
    ),
    "a size that cancels": (
        lambda x, w, y: tm.concatenate([x @ w, y], -1)[:, -1].reshape(x.shape[0], 2, -1),
        lambda x, w, y: tf.reshape(tf.concat([x @ w, y], -1)[:, -1], (-1, 2, 6)),
        [None, 2, 6],
    ),
    "sizes that are rounded up": (
        lambda x, w, y: (x @ w).sum((0, 1)) + np.zeros_like(x, shape=(-(-x.shape[1] // 4), -x.shape[1] % 4 + 2, 6)),
        lambda x, w, y: tf.reduce_sum(x @ w, (0, 1)) + np.zeros((-(-x.shape[1] // 4), -x.shape[1] % 4 + 2, 6)),
        [None, None, 6],
    ),
}


@pytest.mark.parametrize("name", GENERAL)
def test_one_compiled_graph_serves_all_sizes(name):
    ours, theirs, shape = GENERAL[name]
    graph = tf.function(with_gradients(tm.fuse(ours)), jit_compile=True).get_concrete_function(*SIGNATURE)
    assert graph.outputs[0].shape.as_list() == shape
    for rows in ((3, 5), (1, 2)):
        args = tensors((*rows, 4), (4, 6), (*rows, 6))
        assert_all_close(graph(*args), with_gradients(theirs)(*args))


@pytest.mark.parametrize(
    "function",
    [lambda x, w, y: x @ w * (2 if x.shape[0] > 2 else 3), lambda x, w, y: (x @ w)[:2], lambda x, w, y: y[::-1]],
    ids=["a branch", "a slice that can be cut short", "a reversal"],
)
def test_what_depends_on_an_unknown_size_goes_through_python_and_says_so(function):
    with pytest.warns(RuntimeWarning, match="depends on a size that the graph does not know"):
        graph = tf.function(with_gradients(tm.fuse(function))).get_concrete_function(*SIGNATURE)
    for rows in (3, 1):
        args = tensors((rows, 2, 4), (4, 6), (rows, 2, 6))
        assert_all_close(graph(*args), with_gradients(function)(*args))


@pytest.mark.parametrize(
    "function",
    [lambda x: x[: x.shape[0] % 4 + 1], lambda x: x.sum(0) + np.zeros_like(x, shape=(x.shape[0] % 4 + 1, 2))],
    ids=["a slice", "a broadcast"],
)
def test_a_size_that_is_1_for_round_numbers_is_not_fixed(function):
    with pytest.warns(RuntimeWarning, match="depends on a size that the graph does not know"):
        graph = tf.function(tm.fuse(function)).get_concrete_function(tf.TensorSpec((None, 2), tf.float64))
    (x,) = tensors((7, 2))
    assert_all_close([graph(x)], [function(x.numpy())])


def test_an_unknown_size_can_broadcast_but_then_has_no_gradient():
    graph = tf.function(tm.fuse(lambda a, b: a + b)).get_concrete_function(SIGNATURE[0], SIGNATURE[0])
    a, b = tensors((1, 2, 4), (3, 1, 4))
    with tf.GradientTape() as tape:
        tape.watch(a)
        total = graph(a, b)
    assert_all_close([total], [a + b])
    with pytest.raises(tf.errors.InvalidArgumentError, match="state it in the tensor's static shape"):
        tape.gradient(total, a)
    with pytest.raises(tf.errors.InvalidArgumentError, match="ShapeError: cannot broadcast"):
        graph(*tensors((2, 2, 4), (3, 2, 4)))


@pytest.fixture
def runs(monkeypatch):
    """For each pass that runs, its number of results."""
    seen, prepare = [], cpu.CpuBackend.prepare

    def counting(self, chain, *args):
        executable = prepare(self, chain, *args)
        run = executable.run
        executable.run = lambda *values: (seen.append(len(chain.results)), run(*values))
        return executable

    monkeypatch.setattr(cpu.CpuBackend, "prepare", counting)
    return seen


@pytest.mark.parametrize(
    ("rows", "wrap", "expected"),
    [
        (11, with_gradients, [2, 3]),
        (12, lambda f: tf.function(with_gradients(f)), [2, 3]),
        (13, lambda f: with_gradients(tf.function(f)), [2, 3]),
        (14, lambda f: lambda x, w, b: with_gradients(lambda w: f(x, w, b))(w), [2, 1]),
        (15, lambda f: f, [1]),
        (16, tf.function, [1]),
    ],
    ids=["eager", "a tape inside", "a tape outside", "one gradient", "no tape", "a graph with no tape"],
)
def test_the_forward_pass_runs_once_and_saves_only_for_a_tape(runs, rows, wrap, expected):
    """Each has its own rows, so that it is prepared under this fixture."""
    wrap(tm.fuse(lambda x, w, bias: tm.gelu(x @ w + bias)))(*tensors((rows, 4), (4, 6), (6,)))
    assert runs == expected


def test_a_persistent_tape_around_a_graph_and_forward_mode():
    x, w, bias = tensors((3, 4), (4, 6), (6,))
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(bias)
        y = tf.function(dense)(x, w, bias)
    assert_all_close([tape.gradient(y, bias)], [tf.reduce_sum(1 - y * y, 0)])
    with tf.autodiff.ForwardAccumulator(bias, bias) as accumulator:
        y = dense(x, w, bias)
    assert_all_close([accumulator.jvp(y)], [(1 - y * y) * bias])


def test_what_has_no_gradient_runs_and_is_saved_until_one_is_asked_for(tmp_path):
    quantised, (x,) = tm.fuse(lambda x: 0.5 * (x.astype(tm.int32) @ x.astype(tm.int32))), tensors((4, 4))
    model, step = tf.Module(), with_gradients(lambda x: tm.matmul(x, x))
    model.quantised = tf.function(quantised, [tf.TensorSpec(x.shape, x.dtype)])
    model.step = tf.function(lambda x: step(x), [tf.TensorSpec(x.shape, x.dtype)])
    tf.saved_model.save(model, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    assert_all_close([loaded.quantised(x), *loaded.step(x)], [quantised(x), *step(x)])
    for function, error, message in (
        (quantised, tm.DTypeError, "gradients do not pass"),
        (loaded.quantised, tf.errors.InvalidArgumentError, "gradients do not pass"),
    ):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        with pytest.raises(error, match=message):
            tape.gradient(y, x)


def test_an_eager_calls_error_keeps_its_type():
    with pytest.raises(tm.OptionError, match=r"^kernel='wgmma' cannot run.*planner\.$"):
        tm.matmul(*tensors((4, 4), (4, 4)), kernel="wgmma", device="emulator:sm_80")


class Model(tf.Module):
    def __init__(self):
        self.w = tf.Variable(*tensors((4, 6)))

    @tf.function(input_signature=[tf.TensorSpec((None, 4), tf.float64)])
    def __call__(self, x):
        return tm.fuse(lambda x, w: (z := tm.tanh(x @ w), z.sum(-1), z.argmax(-1)))(x, self.w)


def test_saved_models_run_in_another_process(tmp_path):
    tf.saved_model.save(model := Model(), tmp_path / "module")
    layers = keras.Sequential([keras.Input((4,)), Dense(6, epilogue=tm.gelu)])
    layers.export(tmp_path / "keras", verbose=False)
    np.save(tmp_path / "x", x := tensors((5, 4))[0])
    script = """if True:
        import numpy as np, tensorflow as tf, tilemm.tensorflow
        x, model, layers = tf.constant(np.load("x.npy")), tf.saved_model.load("module"), tf.saved_model.load("keras")
        with tf.GradientTape() as tape:
            z, total, best = model(x)
            loss = tf.reduce_sum(z * z) + tf.reduce_sum(total)
        np.savez("results", z, best, tape.gradient(loss, model.w), layers.serve(tf.cast(x, tf.float32)))
    """
    done = python("-c", script, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    *found, served = np.load(tmp_path / "results.npz").values()
    z = np.tanh(x @ model.w)
    assert_all_close(found, [z, z.argmax(-1), x.numpy().T @ ((2 * z + 1) * (1 - z * z))])
    assert_close(served, np.asarray(layers(x), np.float64), 1e-5)


def test_a_saved_model_of_version_1_runs_and_a_damaged_one_is_refused(tmp_path):
    """It is `relu(x @ w + 0.25)`, for any number of rows."""
    internals.internals()
    folder, (x, w) = shutil.copytree(ROOT / "tests/stored/saved_model_v1", tmp_path / "model"), tensors((3, 4), (4, 2))
    assert_all_close([tf.saved_model.load(folder).layer(x, w)], [tf.nn.relu(x @ w + 0.25)])
    graph = (folder / "saved_model.pb").read_bytes()
    for old, new, message in (
        (b"0.25", b"0.26", "its checksum is wrong"),
        (b'{"version":1', b'{"version":9', "Upgrade"),
    ):
        (folder / "saved_model.pb").write_bytes(graph.replace(old, new))
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            tf.saved_model.load(folder).layer(x, w)


def test_without_the_symbol_it_warns_once_and_goes_through_python(monkeypatch, request):
    monkeypatch.setattr(internals, "_GET_API", "_ZN3xla3ffi7RenamedEv")
    internals.internals.cache_clear()
    request.addfinalizer(internals.internals.cache_clear)
    args, plain = tensors((3, 4), (4, 6), (6,)), lambda x, w, bias: tf.tanh(x @ w + bias)
    with pytest.warns(RuntimeWarning, match="fail under jit_compile=True and in a SavedModel") as warned:
        for function in (with_gradients(dense), tf.function(with_gradients(dense))):
            assert_all_close(function(*args), with_gradients(plain)(*args))
        pair = tm.fuse(lambda z: (2 * z, z**0.5))
        assert with_gradients(lambda z: pair(z)[0])(tf.zeros(()))[1] == 2
        assert not Dense(2).supports_jit
    assert sum("tilemm" in str(warning.message) for warning in warned) == 1
    graph = tf.function(dense).get_concrete_function(tf.TensorSpec((None, 4), tf.float64), *args[1:])
    assert graph.outputs[0].shape.as_list() == [None, 6]
    with pytest.raises(tf.errors.InvalidArgumentError, match="PyFunc"):
        tf.function(dense, jit_compile=True)(*args)
