"""Every op, on each implementation of it, against references that share no code with the op table."""

import math
import operator
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from harness import assert_exact, wide

import tilemm as tm
from tilemm.ir.dtypes import FLOAT32, INT32
from tilemm.ir.ops import OPS, complexes
from tilemm.ir.primitives import PRIMITIVES
from tilemm.ir.values import apply
from tilemm.testing.accuracy import ulp
from tilemm.tracing.dialect import Dialect
from tilemm.tracing.trace import ArraySpec, trace

# Without a product the kernel is the same on every rung. sm_75 lacks some of the instructions.
pytestmark = pytest.mark.on("cpu", "naive", "mma75")

erf, erfc = (np.vectorize(f, otypes=[float]) for f in (math.erf, math.erfc))


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


SMOOTH = {
    "gelu": (tm.gelu, lambda x: x * erfc(-x / math.sqrt(2)) / 2),
    "gelu_tanh": (
        lambda x: tm.gelu(x, "tanh"),
        lambda x: x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)),
    ),
    "normal_cdf": (lambda x: apply("normal_cdf", x), lambda x: erfc(-x / math.sqrt(2)) / 2),
    "silu": (tm.silu, lambda x: x * sigmoid(x)),
    "sigmoid": (tm.sigmoid, sigmoid),
    "softplus": (tm.softplus, lambda x: np.logaddexp(0, x)),
    "leaky_relu": (lambda x: tm.leaky_relu(x, 0.25), lambda x: np.where(x < 0, x / 4, x)),
    "erf": (tm.erf, erf),
    "log2": (lambda x: np.log2(x), np.log2),
    "binade": (
        lambda x: apply("binade", tm.maximum(tm.abs(x), 1e-20)),
        lambda x: np.where(np.isfinite(x), np.ldexp(0.5, np.frexp(np.maximum(np.abs(x), 1e-20))[1]), 1),
    ),
    "rsqrt": (tm.rsqrt, lambda x: 1 / np.sqrt(x)),
    "power": (lambda x: x**1.5, lambda x: x**1.5),
    "divide": (lambda x: 3 / x, lambda x: 3 / x),
    "erfc": (lambda x: apply("erfc", x), erfc),
    "atan2": (lambda x: apply("atan2", x, -0.75), lambda x: np.arctan2(x, -0.75)),
    "hypot": (lambda x: apply("hypot", x, 3), lambda x: np.hypot(x, 3)),
    **{name: (partial(apply, name), getattr(np, name)) for name in ("expm1", "log10", "cbrt", "tan", "sinh", "cosh")},
    **{
        f"a{name}": (partial(apply, f"a{name}"), getattr(np, f"arc{name}"))
        for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")
    },
    **{
        name: (getattr(tm, name), getattr(np, name))
        for name in ("tanh", "exp", "exp2", "log", "log1p", "sqrt", "sin", "cos")
    },
}
UNARY = [
    (tm.relu, lambda x: np.maximum(x, 0)),
    (operator.neg, operator.neg),
    (np.trunc, np.trunc),
    *((getattr(tm, name), getattr(np, name)) for name in ("abs", "sign", "square", "floor", "round")),
]
BINARY = [
    *(
        (getattr(operator, name),) * 2
        for name in ("add", "sub", "mul", "floordiv", "mod", "lt", "le", "gt", "ge", "eq", "ne")
    ),
    (np.fmod, np.fmod),
    (tm.maximum, np.maximum),
    (tm.minimum, np.minimum),
    (lambda x, y: x.clamp(min=y), np.maximum),
    (lambda x, y: x.clamp(max=y), np.minimum),
    (lambda x, y: x.clamp(-y, y), lambda x, y: np.clip(x, -y, y)),
    (lambda x, y: tm.where(x, y, x), lambda x, y: np.where(x, y, x)),
]
BITWISE = [
    *((getattr(operator, name),) * 2 for name in ("and_", "or_", "xor", "lshift", "rshift")),
    (lambda x, y: ~x + y,) * 2,
    (lambda x, y: x ** (y & 63),) * 2,
]
SLOPED = "silu", "gelu", "gelu_tanh"
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan]


def all_of(pairs, arity):
    """One fused function for several ops: its last argument says which."""

    def function(*args):
        *values, which = args
        result = values[0]
        for number, (ours, _) in enumerate(pairs):
            result = tm.where(which == number, ours(*values[:arity]), result)
        return result

    return function


def check_all(backend, pairs, *values):
    which = np.arange(len(pairs), dtype=np.int32).reshape(-1, *[1] * values[0].ndim)
    got = backend.fuse(all_of(pairs, len(values)))(*values, which)
    with np.errstate(all="ignore"):
        for found, (_, reference) in zip(got, pairs, strict=True):
            assert_exact(found, reference(*values))


@pytest.mark.on("cpu")
def test_these_tests_reach_every_op(backend):
    def ops_of(function, dtype, count):
        return {
            str(node.op)
            for node in trace(function, (ArraySpec(dtype, (2,)),) * count, {}, None, Dialect()).program.nodes
        }

    reached = ops_of(all_of([*SMOOTH.values(), *UNARY], 1), FLOAT32, 2) | ops_of(all_of(BINARY + BITWISE, 2), INT32, 3)
    assert reached - set(PRIMITIVES) == set(OPS) - {op.name for op in complexes.TABLE} - {
        "mix",
        "draw",
        "copysign",
        "e4m3_code",
        "quotient",
        *(f"{name}_slope" for name in SLOPED),
    }


@pytest.mark.on("cpu", "emulator-register", "gpu-register", "gpu-mma80")
def test_the_float8_code_of_every_16_bit_value(backend):
    x = np.arange(2**16, dtype=np.uint16).view(tm.float16)
    codes = backend.fuse(lambda x: apply("e4m3_code", x.astype("float32")).astype("uint8"))(x)
    exact = np.clip(x.astype(np.float32), -448, 448).astype(tm.float8_e4m3fn)
    np.testing.assert_array_equal(codes.view(exact.dtype).astype(np.float32), exact.astype(np.float32))
    assert not codes[x == 0].any()


@pytest.mark.on("emulator-register", "gpu-register")
def test_a_quotient_of_moderate_size_is_rounded_as_a_division(backend):
    random = np.random.default_rng(0)
    y = np.ldexp(random.uniform(1, 2, (500, 1)), random.integers(-85, 64, (500, 1))).astype(np.float32)
    y[:3, 0] = np.nextafter(np.float32([2, -1, 2**-80]), 0)
    x = (y * random.uniform(-500, 500, (500, 200))).astype(np.float32)
    np.testing.assert_array_equal(backend.fuse(lambda x, y: apply("quotient", x, y, 1 / y))(x, y), x / y)


@pytest.mark.parametrize("dtype", [tm.float16, tm.bfloat16], ids=str)
@pytest.mark.parametrize("name", SMOOTH)
def test_every_16_bit_value_is_within_an_ulp(backend, name, dtype):
    """These results take the approximate instructions."""
    ours, reference = SMOOTH[name]
    x = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(256, 256)
    with np.errstate(all="ignore"):
        if name == "rsqrt" or name == "power":
            x = np.where(np.isinf(wide(x)) | (wide(x) == 0), dtype.type(1), x)
        exact = reference(wide(x))
        got = wide(backend.fuse(ours)(x))
        close = np.abs(got - exact) <= np.maximum(0.75 * ulp(exact, dtype), 1e-35)
        assert (close | (got == wide(exact.astype(dtype))) | (np.isnan(got) & np.isnan(exact))).all()


@pytest.mark.parametrize("dtype", [tm.float32, tm.float64], ids=str)
def test_wide_results_keep_their_precision(backend, dtype):
    sizes = [1e-30, 1e-8, 12, 50, 300, 60000]
    x = np.array([*np.linspace(-8, 8, 1001), *sizes, *np.negative(sizes), np.nan], dtype)
    got = backend.fuse(all_of(list(SMOOTH.values()), 1))(x, np.arange(len(SMOOTH))[:, None])
    for found, (name, (_, reference)) in zip(got, SMOOTH.items(), strict=True):
        # In a GELU's tail, one rounding of the argument moves the value by about x^2 ulp.
        ulps = 8 + 3 * np.minimum(np.abs(wide(x)), 50) ** 2 * name.startswith(("gelu", "sig", "silu", "normal", "erfc"))
        with np.errstate(all="ignore"):
            exact = reference(wide(x))
            close = np.abs(found - exact) <= np.maximum(ulps * ulp(exact, dtype), np.finfo(dtype).tiny)
            assert (close | (found == exact.astype(dtype)) | (np.isnan(found) & np.isnan(exact))).all(), name


@pytest.mark.parametrize(("dtype", "noise"), [(tm.float16, 2e-6), (tm.float32, 2e-6), (tm.float64, 1e-9)], ids=str)
@pytest.mark.parametrize("name", SLOPED)
def test_a_slope_is_the_difference_quotient(backend, name, dtype, noise):
    x, function, step = np.linspace(-12, 12, 4001).astype(dtype), SMOOTH[name][1], 1e-5
    exact = (function(wide(x) + step) - function(wide(x) - step)) / (2 * step)
    got = wide(backend.fuse(lambda x: apply(f"{name}_slope", x))(x))
    assert (np.abs(got - exact) <= 0.75 * ulp(exact, dtype) + noise).all()


@pytest.mark.parametrize("dtype", [tm.float32, tm.float64], ids=str)
def test_exact_float_ops_match_numpy(backend, dtype):
    values = np.array([*SPECIAL, 0.1, 0.5, -0.5, 1, 1.5, 2.5, -2.5, 3, -7, 1e20, -1e-20], dtype)
    check_all(backend, UNARY, values)
    check_all(backend, BINARY, *np.meshgrid(values, values))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.int32, np.uint32, np.int64, np.uint64])
def test_integer_ops_match_numpy(backend, dtype):
    limits = np.iinfo(dtype)
    listed = [limits.min, limits.min + 1, -7, -2, -1, 0, 1, 2, 3, 7, 8, 31, 32, 63, 64, limits.max]
    values = np.array([value for value in listed if value >= limits.min], dtype)
    check_all(backend, UNARY, values)
    check_all(backend, BINARY + BITWISE, *np.meshgrid(values, values))


def test_copysign_sees_the_sign_of_zero(backend):
    x, y = np.meshgrid(*[np.array([*SPECIAL[:4], 1.5, -2], np.float32)] * 2)
    assert backend.fuse(lambda x, y: np.copysign(x, y))(x, y).tobytes() == np.copysign(x, y).tobytes()


def test_mix_gives_the_first_numbers_of_splitmix64(backend):
    states = np.arange(1, 4, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    got = backend.fuse(lambda x: apply("mix", x))(states.view(np.int64)).view(np.uint64)
    assert got.tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]


def test_bools(backend):
    x, y = np.meshgrid([False, True], [False, True])
    check_all(
        backend, [(f, f) for f in (operator.add, operator.mul, operator.xor, operator.lt, lambda x, y: ~x | y)], x, y
    )


def test_negative_integer_powers_truncate(backend):
    got = backend.fuse(operator.pow)(np.array([[-2], [-1], [1], [2]]), np.array([-1, -2]))
    assert got.tolist() == [[0, 0], [-1, 1], [1, 1], [0, 0]]


@pytest.mark.parametrize("dtype", [tm.float8_e4m3fn, tm.float8_e5m2], ids=str)
def test_float8_widens_exactly_and_saturates(backend, dtype):
    codes = np.arange(256, dtype=np.uint8).view(dtype)
    assert_exact(backend.fuse(lambda x: x.astype(tm.float32))(codes), wide(codes))
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    largest = float(ml_dtypes.finfo(dtype).max)
    with np.errstate(invalid="ignore"):
        assert_exact(backend.fuse(lambda x: x.astype(dtype))(x), np.clip(wide(x), -largest, largest))


def test_wide_values_are_rounded_once(backend):
    """Each lies just above a tie, which a detour through float32 or float64 would make an exact tie."""
    to_bfloat16, to_float16 = (backend.fuse(lambda x: x, out_dtype=dtype) for dtype in (tm.bfloat16, tm.float16))
    assert wide(to_float16(np.array([1 + 2.0**-11 + 2.0**-40]))) == 1 + 2.0**-10
    assert wide(to_bfloat16(np.array([-1 - 2.0**-8 - 2.0**-40, 1e300]))).tolist() == [-1 - 2.0**-7, np.inf]
    assert wide(to_bfloat16(np.array([2**30 + 2**22 + 1], np.int32))) == 2**30 + 2**23
    assert wide(to_bfloat16(np.array([2**60 + 2**52 + 1, -(2**60) - 2**52 - 1]))).tolist() == [
        2**60 + 2**53,
        -(2**60) - 2**53,
    ]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64])
def test_floats_saturate_on_their_way_to_integers(backend, dtype):
    limits = np.iinfo(dtype)
    got = backend.fuse(lambda x: x.astype(dtype))(np.array([np.nan, np.inf, -np.inf, 1e30, 2.9, -0.9], np.float32))
    assert got.tolist() == [0, limits.max, limits.min, limits.max, 2, 0]
