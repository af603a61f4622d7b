"""Complex products and maths, on every backend, and the plans that they get."""

import itertools

import numpy as np
import pytest
from harness import Guarded, blank, cut_from_nan, families, integers, normal, plan_of

import tilemm as tm
from tilemm.ir.ops.on_parts import FORMULAS
from tilemm.ir.values import apply


def whole(*shape, dtype=tm.complex64, seed=0, order="C"):
    values = (integers(*shape, seed=seed).astype(dtype) + 1j * integers(*shape, seed=seed + 50)).astype(dtype)
    return np.ascontiguousarray(values.mT).mT if order == "F" else values


def smooth(*shape, seed=0):
    return normal(*shape, dtype=np.float64, seed=seed) + 1j * normal(*shape, dtype=np.float64, seed=seed + 50)


def assert_same(function, *args, **options):
    np.testing.assert_array_equal(tm.fuse(function, **options)(*args), function(*args), strict=True)


def both_forms(a, b, c):
    return a @ b + c, (a.conj() @ b) * c


@pytest.mark.on("cpu", "wgmma", "gpu")
@pytest.mark.parametrize(("dtype", "precision"), [(tm.complex64, "split"), (tm.complex128, "ieee")], ids=str)
def test_whole_numbers_are_exact(backend, dtype, precision):
    backend.needs(np.finfo(dtype).dtype, precision)
    args = whole(70, 33, dtype=dtype), whole(33, 41, dtype=dtype), whole(41, dtype=dtype)
    for got, exact in zip(backend.fuse(both_forms, precision=precision)(*args), both_forms(*args), strict=True):
        np.testing.assert_array_equal(got, exact, strict=True)


@pytest.mark.on("cpu", "gpu-wgmma")
@pytest.mark.parametrize(("precision", "eps"), [("split", 2.0**-23), ("tf32", 2.0**-10)])
def test_each_part_has_the_bound_of_a_real_sum(backend, precision, eps):
    """The imaginary parts are tiny. Gauss's three products would lose them in the real ones."""
    a, b = ((x.real + 1e-3j * x.imag).astype(tm.complex64) for x in (smooth(40, 64), smooth(64, 24)))
    error = backend.matmul(a, b, precision=precision) - a.astype(complex) @ b
    sizes = abs(a.real) @ abs(b.real) + abs(a.imag) @ abs(b.imag), abs(a.real) @ abs(b.imag) + abs(a.imag) @ abs(b.real)
    assert (abs(error.real) <= 8 * eps * sizes[0]).all() and (abs(error.imag) <= 8 * eps * sizes[1]).all()
    assert precision != "tf32" or (abs(error.real) > 1e-5 * sizes[0]).any()


@pytest.mark.parametrize("sizes", [(9, 8, 10), (2, 30, 40), (3, 100, 3), (1, 1, 1), (0, 3, 2), (3, 0, 2)], ids=str)
def test_every_layout_and_conjugate(sizes):
    def products(a, b):
        return a @ b, a.conj() @ b, a @ b.conj() * (1 + 2j), (a.conj() @ b.conj()).T

    m, k, n = sizes
    for first, second in itertools.product("CF", repeat=2):
        a, b = cut_from_nan(whole(m, k), first, 1, 1), whole(k, n, order=second)
        for got, exact in zip(tm.fuse(products)(a, b), products(a, b), strict=True):
            np.testing.assert_array_equal(got, exact, strict=True)


@pytest.mark.parametrize(
    "line",
    """
    x @ s @ s.conj().T; x @ v; v @ s; np.vdot(v, v); v @ x.mT; x.mT @ x.conj(); np.einsum("bij,bik->jk", x.conj(), x)
    x.real.astype(x.dtype) @ s; x @ s.imag.astype(x.dtype); s.real.astype(x.dtype) @ s.imag.astype(x.dtype)
    (x @ s + v - 2 * x @ s.T) / 4; (x @ s).sum(1); (x @ s).sum(); (x @ s)[:, 1:, 1:3]; (x @ s)[..., ::2]
    (x @ s).ravel(); (x @ s).mT; (s @ s).conj().T; (s @ s).conj()
    np.where(v.real > 0, x @ s, 1j); np.where(x[..., :1].real > 0, x @ s, x); x @ s == x; (x @ s).astype(bool); x**3
    np.concatenate([x, x.real], -1); x[:, [2, 0, 0]]; np.triu(s) @ s; np.trace(s); x.cumsum(1); v.prod(); v[0] * v[1]
    (x @ s).astype(np.complex128) + 1; x.real * np.complex64(2j); np.zeros((2, 2), complex) + [1j, 2]; np.var(s, 0) * 16
    """.replace("\n", ";")
    .strip("; ")
    .split(";"),
)
def test_as_numpy(line):
    assert_same(eval(f"lambda x, s, v: {line}", {"np": np}), whole(2, 3, 4), whole(4, 4), whole(4))


REFERENCES = {
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "rsqrt": lambda z: 1 / np.sqrt(z),
    "sigmoid": lambda z: 1 / (1 + np.exp(-z)),
}
BINARY = "add", "subtract", "multiply", "divide", "power", "equal", "not_equal"


def every_op(x, y):
    names = sorted(FORMULAS.keys() - {"where", "complex"})
    return {name: (name, (x, y) if name in BINARY else (x,)) for name in names}.values()


@pytest.mark.on("cpu", "gpu-naive")
def test_every_op(backend):
    """The last values lie on the branch cuts, on both sides."""
    cuts = [complex(a, b) for size in (-2.5, 0.5, 2.5) for zero in (0.0, -0.0) for a, b in ((size, zero), (zero, size))]
    x = np.concatenate([smooth(40) * 2, cuts])
    y = smooth(len(x), seed=1)
    for start in (0, 20):
        got = backend.fuse(lambda x, y, at: [apply(name, *args) for name, args in list(every_op(x, y))[at : at + 20]])
        for found, (name, args) in zip(got(x, y, start), list(every_op(x, y))[start:], strict=False):
            exact = (REFERENCES.get(name) or getattr(np, name))(*args)
            np.testing.assert_allclose(found, exact, rtol=1e-13, strict=True, err_msg=name)


def test_nothing_overflows_or_cancels_on_the_way():
    def function(large, small):
        return (
            abs(large),
            large / large.conj(),
            np.sqrt(large),
            np.log(large),
            np.tanh(large.real + 1j),
            np.expm1(small),
        )

    large, small = np.array([1e30 + 2e30j, -1e30 + 1j], tm.complex64), np.array([1e-20 + 1e-12j], tm.complex64)
    for got, exact in zip(tm.fuse(function)(large, small), function(large.astype(complex), small), strict=True):
        np.testing.assert_allclose(got, exact, rtol=1e-6)
    with np.errstate(all="ignore"):
        assert_same(lambda z: np.stack([np.exp(z * 1000), np.sqrt(z), z**0.5, z**z]), np.array([0, 1], complex))


def test_numbers_can_be_complex_and_change_without_a_new_trace():
    traces = []

    @tm.fuse
    def function(a, alpha):
        traces.append(1)
        return (alpha * alpha.conjugate() + 1j * a.shape[0]) * (a @ a) * alpha

    for size, alpha in ((3, 1 + 2j), (5, -1j)):
        a = whole(size, size)
        np.testing.assert_array_equal(function(a, alpha), function.__wrapped__(a, alpha), strict=True)
    assert len(traces) == 3
    np.testing.assert_array_equal(tm.gemm(a, a, a, alpha=2j, beta=np.complex64(1 - 1j)), 2j * a @ a + (1 - 1j) * a)


def test_outs_and_writes():
    a, b = whole(6, 6), whole(6, 6, seed=1)
    exact = a @ b
    for order in "CF":
        out = np.full((8, 8), np.nan, tm.complex128, order)
        tm.matmul(a, b, out=out[1:7, 1:7])
        np.testing.assert_array_equal(out[1:7, 1:7], exact)
        assert np.isnan(out).sum() == 28
    guarded = Guarded((6, 6), tm.complex64, offset=1)
    tm.matmul(a.real, b.real, out=guarded.array)
    np.testing.assert_array_equal(guarded.checked(), a.real @ b.real)
    np.testing.assert_array_equal(tm.matmul(a, b, out=a), exact)

    def change(z):
        z.real += 1
        z.imag[0] = z.real[1]
        z.T.imag = z.imag * 2

    expected = b.copy()
    change(expected)
    tm.fuse(change)(b)
    np.testing.assert_array_equal(b, expected)


def test_rows_that_start_between_two_elements():
    a = normal(5, 9, dtype=tm.float32)[:, 1:].view(tm.complex64)
    assert_same(lambda a: a + a, a)


def test_a_row_has_the_same_bits_in_any_batch():
    a, b = smooth(300, 64).astype(tm.complex64), smooth(64, 96).astype(tm.complex64)
    for right in (b, np.asfortranarray(b)):
        rows = [tm.matmul(a[:m], right, batch_invariant=True)[0] for m in (1, 2, 300)]
        assert (rows[0] == rows[1]).all() and (rows[0] == rows[2]).all()


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda z: z < 1, {}, "less is not defined for complex"),
        (lambda z: tm.relu(z), {}, r"relu is not defined for complex.*\.real"),
        (lambda z: z.max(), {}, "max needs an order"),
        (lambda z: tm.softmax(z), {}, "needs an order"),
        (lambda z: z @ z, {"out_dtype": tm.float32}, "would lose its imaginary part"),
        (lambda z: z.real.__imul__(z).astype(int) << z, {}, "not defined for complex"),
    ],
)
def test_what_has_no_meaning_is_refused(function, options, message):
    with pytest.raises(tm.DTypeError, match=message):
        tm.fuse(function, **options)(whole(4, 4))


# ---- Plans

SIZE = 4096
KINDS = [(tm.complex64, "split"), (tm.complex64, "tf32"), (tm.complex64, "ieee"), (tm.complex128, "ieee")]


@pytest.mark.parametrize(("dtype", "precision"), KINDS, ids=str)
@pytest.mark.parametrize("right", [lambda b: b, lambda b: b.conj().T], ids=["NN", "NC"])
def test_a_product_is_one_pass_and_the_real_product_of_four_times_the_work(dtype, precision, right):
    a, part = blank(SIZE, SIZE, dtype=dtype), np.finfo(dtype).dtype
    reals = blank(SIZE, 2 * SIZE, dtype=part), blank(2 * SIZE, 2 * SIZE, dtype=part)
    expansion, *rest = plan_of(lambda a, b: a.conj() @ right(b), (a, a), precision=precision).launches
    real = plan_of(lambda a, b: a @ right(b), reals, precision=precision).launches
    assert expansion.kernel.config.family == "pointwise"
    assert [launch.kernel for launch in rest] == [launch.kernel for launch in real]


def test_epilogues_fuse_and_a_large_matrix_is_not_copied_for_a_few_vectors():
    a, v = blank(SIZE, SIZE, dtype=tm.complex128), blank(SIZE, dtype=tm.complex128)
    for function in (lambda a, v: 2 * (a @ a) + v, lambda a, v: np.exp(a @ a * v), lambda a, v: abs(a @ a.conj().T)):
        assert families(function, a, v) == ["pointwise", "mma"]
    assert families(lambda a, v: (abs(a @ a) ** 2).sum(1), a, v) == ["pointwise", "mma", "finish"]
    assert families(lambda a, v: a + v.conj(), a, v) == ["pointwise"]
    for function in (lambda a, v: a @ v, lambda a, v: v @ a, lambda a, v: a.conj().T @ v, lambda a, v: v @ a.T):
        assert plan_of(function, (a, v)).workspace_bytes < a.nbytes / 100
