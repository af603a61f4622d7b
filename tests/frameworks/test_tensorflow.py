"""TensorFlow tensors, eager and in graphs, and the Keras layer."""

import json

import numpy as np
import pytest
from harness import ROOT, assert_close, assert_exact, integers, normal, wide

import tilemm as tm

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")
Dense = pytest.importorskip("tilemm.keras").Dense

dense = tm.fuse(lambda x, w, bias: tm.tanh(x @ w + bias))
WRAPPERS = {"eager": lambda function: function, "graph": tf.function, "xla": tf.function(jit_compile=True)}
MODES = pytest.mark.parametrize("mode", WRAPPERS.values(), ids=WRAPPERS)


@MODES
@pytest.mark.parametrize("dtype", [tm.int32, tm.float32], ids=str)
@pytest.mark.parametrize("shapes", [((33, 70), (70, 45)), ((2, 1, 5), (5,)), ((3,), (3,)), ((0, 3), (3, 2))], ids=str)
def test_the_shared_kernel_on_the_emulator(mode, dtype, shapes):
    a, b = (integers(*shape, dtype=dtype) for shape in shapes)
    got = mode(lambda a, b: tm.matmul(a, b, kernel="shared", device="emulator") + 0)(tf.constant(a), tf.constant(b))
    assert got.dtype.name == dtype.name
    assert_exact(np.asarray(got), a @ b)


@pytest.mark.parametrize("kernel", ["naive", "register", "mma", "wgmma"])
def test_the_other_rungs(kernel):
    a = integers(24, 24)
    assert_exact(tm.matmul(tf.constant(a), tf.Variable(a), kernel=kernel, device="emulator").numpy(), wide(a) @ wide(a))


@pytest.mark.parametrize("dtype", [tm.bfloat16, tm.float64, tm.int8, tm.int64], ids=str)
def test_types_and_several_results(dtype):
    a = integers(8, 8, dtype=dtype)
    found = tm.fuse(lambda a: {"z": (z := a @ a), "positive": z > 0, "copy": a})(tf.constant(a))
    for name, exact in {"z": wide(a) @ wide(a), "positive": wide(a) @ wide(a) > 0, "copy": wide(a)}.items():
        assert_exact(found[name].numpy(), exact)


def test_results_are_aligned_and_their_own():
    """TensorFlow aborts on a tensor that is not on 64 bytes."""
    results = [tm.matmul(tf.ones((n, 1)) * scale, tf.ones((1, 3))) for n in range(1, 20) for scale in (1, 2)]
    assert [float(tf.reduce_max(tf.nn.relu(result))) for result in results] == [1, 2] * 19
    assert not tf.zeros((1, 3)).numpy().any()


@pytest.mark.parametrize(
    ("x_shape", "expected"),
    [((None, 4), [None, 5]), ((None, 7, 4), [None, 7, 5]), ((None, None), [None, 5])],
    ids=str,
)
def test_shape_inference(x_shape, expected):
    w, bias = tf.ones((4, 5)), tf.ones(5)
    graph = tf.function(lambda x: dense(x, w, bias)).get_concrete_function(tf.TensorSpec(x_shape))
    assert graph.outputs[0].shape.as_list() == expected
    assert graph(tf.ones([size or 4 for size in x_shape])).shape[-1] == 5


def test_shapes_that_do_not_fit_are_refused_at_tracing():
    with pytest.raises(tm.ShapeError, match="equal inner sizes"):
        tf.function(tm.matmul).get_concrete_function(tf.TensorSpec((None, 4)), tf.TensorSpec((5, 6)))
    with pytest.raises(tm.TraceError, match="out= is refused"):
        tm.matmul(tf.ones(2), tf.ones(2), out=tf.ones(()))
    with pytest.raises(tm.DTypeError, match="cannot share"):
        tm.matmul(tf.ones(2), tf.ones(2), out_dtype=tm.float8_e5m2)


@MODES
def test_gradients(mode):
    x, w, bias = (tf.Variable(normal(*shape, dtype=np.float64)) for shape in ((2, 3, 4), (4, 5), (5,)))
    labels = tf.constant([[0, 4, 2], [1, 1, 3]], tf.int64)

    @tm.fuse
    def ours(x, w, bias, labels, scale):
        z = dense(x, w, bias) * scale
        return tm.logsumexp(z, -1) - tm.where(tm.col_index(z) == labels[..., None], z, 0).sum(-1), z.argmax(-1)

    def theirs(x, w, bias, labels, scale):
        return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, tf.tanh(x @ w + bias) * scale), None

    def gradients(function):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(function(x, w, bias, labels, 3.0)[0])
        return loss, *tape.gradient(loss, [x, w, bias])

    for got, exact in zip(mode(lambda: gradients(ours))(), gradients(theirs), strict=True):
        assert_close(np.asarray(got), np.asarray(exact), 1e-12)


@MODES
def test_a_second_derivative_is_never_a_silent_zero(mode):
    x = tf.Variable([[1.0]])

    def second():
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                y = tm.matmul(x, x)
            first = inner.gradient(y, x)
        return outer.gradient(first, x)

    assert mode(second)() == 2


def test_the_keras_layer_trains_as_its_twin_and_is_saved(tmp_path):
    x = normal(128, 6, dtype=np.float32)
    y = np.abs(x[:, :2])
    ours = keras.Sequential([keras.Input((6,)), Dense(16, epilogue=tm.gelu), Dense(2, use_bias=False)])
    theirs = keras.Sequential(
        [keras.Input((6,)), keras.layers.Dense(16, "gelu"), keras.layers.Dense(2, use_bias=False)]
    )
    ours.set_weights(theirs.get_weights())
    curves = []
    for model in (ours, theirs):
        model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=model is ours)
        curves.append(model.fit(x, y, batch_size=48, epochs=8, shuffle=False, verbose=0).history["loss"])
    assert ours.jit_compile
    np.testing.assert_allclose(*curves, rtol=1e-3)
    assert curves[0][-1] < 0.7 * curves[0][0]
    ours.save(tmp_path / "model.keras")
    np.testing.assert_array_equal(keras.saving.load_model(tmp_path / "model.keras")(x), ours(x))


KERAS_ARGUMENTS = {
    "initialisers": {"activation": "relu", "kernel_initializer": "ones", "bias_initializer": "ones"},
    "regularisers": {"kernel_regularizer": "l2", "bias_regularizer": "l1", "activity_regularizer": "l2"},
    "constraints": {"activation": "softmax", "kernel_constraint": "unit_norm", "bias_constraint": "non_neg"},
    "lora": {"activation": "gelu", "lora_rank": 2, "lora_alpha": 4},
}


@pytest.mark.parametrize("name", KERAS_ARGUMENTS)
def test_the_keras_layer_takes_the_arguments_of_kerass_own(name, tmp_path):
    x, y, models = normal(16, 6, dtype=np.float32), normal(16, 4, dtype=np.float32), []
    for kind in (Dense, keras.layers.Dense):
        keras.utils.set_random_seed(0)
        models.append(model := keras.Sequential([keras.Input((6,)), kind(4, **KERAS_ARGUMENTS[name])]))
        model.compile(keras.optimizers.SGD(0.1), "mse", run_eagerly=True)
        for _ in range(2):
            model.train_on_batch(x, y)
    ours, theirs = models
    for one, other in zip(ours.get_weights(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-5)
    ours.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(loaded(x), theirs(x), atol=1e-5)
    np.testing.assert_allclose(sum(loaded.losses), sum(theirs.losses), rtol=1e-5)


def test_the_keras_layers_activation_follows_its_epilogue():
    x, weights = tf.constant([-3.0, 1.0]), {"kernel_initializer": "ones"}
    for name in ("relu", "gelu", "swish", "tanh", "softplus", "exponential", "sigmoid"):
        layer = Dense(1, lambda z: z + 1, activation=name, **weights)
        np.testing.assert_allclose(layer(x), keras.activations.get(name)(tf.constant([-1.0])), rtol=1e-5)


def test_the_keras_layers_refusals():
    with pytest.raises(tm.OptionError, match="activation="):
        Dense(4, "relu")
    with pytest.raises(tm.OptionError, match="quantised"):
        Dense(4, dtype="int8_from_float32")
    model = keras.Sequential([keras.Input((6,)), Dense(4, tm.relu)])
    with pytest.warns(UserWarning):
        model.quantize("int8")
    assert model.layers[0].quantization_mode is None


def test_a_config_of_version_2_opens():
    layer = Dense.from_config(json.loads((ROOT / "tests/stored/dense_v2.json").read_text()))
    assert (layer.epilogue, layer.activation, layer.lora_rank) == (tm.gelu, keras.activations.tanh, 2)
    assert layer.kernel_regularizer.l2 == pytest.approx(0.01)
    assert layer.get_config()["version"] == 2
    with pytest.raises(tm.OptionError, match="Upgrade"):
        Dense.from_config(layer.get_config() | {"version": 3})


def test_a_model_that_0_1_0_saved_opens_whole():
    model = keras.saving.load_model(ROOT / "tests/stored/dense_v1.keras")
    first, second = model.layers
    assert (first.epilogue, first.options, second.epilogue, second.bias) == (
        tm.gelu,
        {"precision": "split"},
        None,
        None,
    )
    np.testing.assert_allclose(first.bias.numpy(), np.linspace(-1, 1, 8), rtol=1e-6)
    x = normal(5, 6, dtype=np.float32)
    np.testing.assert_allclose(
        model(x), keras.ops.gelu(x @ first.kernel + first.bias, False) @ second.kernel, atol=1e-5
    )


@MODES
def test_gradients_at_the_edges(mode):
    pair, total = tm.fuse(lambda z: (2 * z, z**0.5)), tm.fuse(tm.logsumexp)

    def gradients(zero, far):
        with tf.GradientTape() as tape:
            tape.watch([zero, far])
            loss = pair(zero)[0] + total(far)
        return tape.gradient(loss, [zero, far])

    of_zero, of_far = mode(gradients)(tf.zeros(1), tf.fill([4], -1e9))
    assert (of_zero.numpy().tolist(), of_far.numpy().tolist()) == ([2], [0.25] * 4)
