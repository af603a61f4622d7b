"""JAX arrays: eager, and under each of its transforms."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import assert_close, assert_exact, integers, normal, wide

import tilemm as tm

jax = pytest.importorskip("jax")
jnp, P = jax.numpy, jax.sharding.PartitionSpec


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)], autouse=True)
def platform(request):
    with jax.default_device(jax.devices(request.param)[0]), jax.default_matmul_precision("highest"):
        yield request.param


def layer(xp, x, w, bias, scale=0.5):
    z = xp.tanh(x @ w.T * scale + bias) @ w + x
    return z, xp.max(z, axis=-1)


def plain(*args, **kwargs):
    return layer(jnp, *args, **kwargs)


fused = tm.fuse(lambda *args, **kwargs: layer(tm, *args, **kwargs))


def arguments(*batch):
    return [jnp.asarray(normal(*batch, *shape, dtype=np.float32)) for shape in ((6, 8), (12, 8), (12,))]


def loss(function):
    return lambda *args: sum(jnp.sin(result).sum() for result in function(*args))


def assert_same(found, expected):
    for got, wanted in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert isinstance(got, jax.Array)
        assert_close(np.asarray(got), wide(np.asarray(wanted)), 1e-4)


TRANSFORMS = {
    "eager": lambda f: f,
    "jit": jax.jit,
    "a traced number": lambda f: lambda *args: jax.jit(f)(*args, scale=0.25),
    "grad": lambda f: jax.grad(loss(f), (0, 1, 2)),
    "jit of one grad": lambda f: jax.jit(jax.grad(lambda *args: f(*args)[0].sum(), 2)),
    "checkpoint": lambda f: jax.grad(loss(jax.checkpoint(f)), 1),
    "scan": lambda f: jax.grad(lambda x, w, b: jax.lax.scan(lambda x, _: f(x, w / 4, b), x, length=3)[1].sum(), 1),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name):
    assert_same(*(TRANSFORMS[name](f)(*arguments()) for f in (fused, plain)))


@pytest.mark.parametrize("axes", [(0, None, None), (None, 0, None), (None, None, 0), (0, 0, 0)], ids=str)
@pytest.mark.parametrize("order", ["vmap", "vmap of grad", "grad of vmap", "twice"])
def test_vmap(axes, order):
    def transformed(f):
        if order == "twice":
            return lambda x, w, b: jax.vmap(jax.vmap(f, axes), (1, None, None))(jnp.stack([x, 2 * x], 1), w, b)
        inner = jax.vmap(jax.grad(loss(f), (0, 1, 2)) if order == "vmap of grad" else f, axes)
        return jax.grad(loss(inner), (0, 1, 2)) if order == "grad of vmap" else inner

    args = [one if axis is None else many for axis, one, many in zip(axes, arguments(), arguments(3), strict=True)]
    assert_same(*(transformed(f)(*args) for f in (fused, plain)))


def test_one_jitted_function_differentiated_for_different_arrays_in_turn():
    ours = jax.jit(fused)
    for number, mapped in ((0, False), (2, False), (0, True), (1, True), (2, True)):
        functions = (jax.vmap(f, (0, None, None)) if mapped else f for f in (ours, plain))
        args = [arguments(3)[0] if mapped else arguments()[0], *arguments()[1:]]
        assert_same(*(jax.grad(loss(f), number)(*args) for f in functions))


@pytest.mark.parametrize("dtype", [tm.float16, tm.bfloat16, tm.float8_e4m3fn, tm.int8, tm.int32], ids=str)
def test_types(dtype):
    a, b = integers(40, 24, dtype=dtype), integers(24, 16, dtype=dtype)
    assert_exact(np.asarray(jax.jit(tm.matmul)(a, b)), wide(a) @ wide(b))


def test_the_kernels_under_vmap_on_the_emulator(platform):
    if platform != "cpu":
        pytest.skip("the emulator takes host arrays")
    function = tm.fuse(lambda a, b: (a @ b).sum(axis=0), device="emulator")
    a, b = integers(3, 40, 21), integers(21, 16)
    assert_exact(np.asarray(jax.vmap(function, (0, None))(a, b)), (wide(a) @ wide(b)).sum(axis=1))
    assert "wgmma" in function.explain(jnp.asarray(a), jnp.asarray(b))


def test_positions_are_jaxs_own_integers():
    x, w, _ = arguments()
    function = tm.fuse(lambda x, w: (x @ w.T).max(dim=-1))
    assert function(x, w).indices.dtype == np.int32
    assert_exact(np.asarray(function(x, w).indices), np.asarray(x @ w.T).argmax(-1))
    assert_same(jax.grad(lambda x: function(x, w).values.sum())(x), w[function(x, w).indices])
    with jax.enable_x64():
        assert function(x, w).indices.dtype == np.int64


def test_a_new_number_or_global_is_seen():
    shift = 0
    function, x = tm.fuse(lambda x, alpha: alpha * x @ x + shift), jnp.ones((2, 2))
    assert [function(x, 1.0)[0, 0], function(x, 3.0)[0, 0]] == [2, 6]
    shift = 1
    assert function(x, 3.0)[0, 0] == 7


@pytest.mark.parametrize("specs", [(P("d"), P(), P()), (P(), P("d"), P("d"))], ids=["rows", "columns"])
def test_shard_map_and_its_gradient(platform, specs):
    devices = jax.devices(platform)[:2]
    assert len(devices) == 2 or platform == "gpu"
    mesh, rows = jax.sharding.Mesh(np.array(devices), ["d"]), specs[0] == P("d")

    def dense(xp, x, w, bias):
        return xp.tanh(x @ w.T + bias)

    local = tm.fuse(lambda *args: dense(tm, *args))
    sharded = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=P("d") if rows else P(None, "d"))
    functions = sharded, lambda *args: dense(jnp, *args)
    assert_same(*(jax.jit(jax.value_and_grad(loss(f), (0, 1, 2)))(*arguments()) for f in functions))


def test_worker_threads():
    x = jnp.ones((64, 64), jnp.float16)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: int(tm.matmul(x * n, x)[0, 0]), range(16))) == [64 * n for n in range(16)]


def test_refusals():
    x = jnp.ones((2, 2))
    with pytest.raises(tm.TraceError, match="out= is refused"):
        tm.matmul(x, x, out=x)
    with pytest.raises(tm.DTypeError, match=r"JAX arrays, and also a torch\.Tensor"):
        tm.matmul(pytest.importorskip("torch").ones(2, 2), x)


def test_gradients_at_the_edges():
    assert jax.grad(tm.fuse(tm.logsumexp))(jnp.full(4, -1e9)).tolist() == [0.25] * 4
    assert jax.grad(lambda z: tm.fuse(lambda z: (2 * z, z**0.5))(z)[0])(jnp.zeros(())) == 2
    assert jax.grad(tm.fuse(lambda z: abs(z)))(jnp.zeros(())) == jax.grad(abs)(jnp.zeros(()))
