"""NumPy's functions, ufuncs and methods give under the decorator what they give without it."""

import jax
import numpy as np
import pytest
from harness import normal

import tilemm as tm
from tilemm.tracing.numpy.table import NAMES
from tilemm.tracing.pytree import leaves

# x is (2, 3, 4), m is (3, 4), s is (4, 4), v is (4,), i holds 5 indices into v, and q is m with NaN and infinities.
ELEMENTWISE = """
np.arcsin(m / 9), np.arccos(m / 9), np.arctan(m), np.arcsinh(m), np.arccosh(m * m + 1), np.arctanh(m / 9), np.tan(m)
np.arctan2(m, v), np.hypot(m, 2), np.sinh(m), np.cosh(m), np.expm1(m), np.log10(m * m), np.cbrt(m), np.copysign(v, m)
np.trunc(m * 3), np.fix(m * 3), np.fmod(m, v), np.fmod(i, 3), np.divmod(m, 0.3), np.modf(q), np.float_power(i, 2)
np.isinf(q), np.isfinite(q), np.isfinite(i), np.isposinf(q), np.isneginf(q), np.signbit(m * 0), np.logical_xor(i, i > 1)
np.fmax(q, v), np.fmin(v, q), np.logaddexp(q, q[0]), np.logaddexp(0, 800 * m), np.logaddexp2(q, v), np.heaviside(q, 0.5)
np.radians(m), np.deg2rad(m), np.degrees(m), np.rad2deg(m), np.sinc(m - m[0]), np.real(m), np.imag(m), m.real, m.imag
np.conj(m), m.conj(), m.conjugate(), np.round(m, 2), np.around(m * 99, -1), m.round(1), np.round(i * 17, -1), i.round(1)
np.nan_to_num(q), np.nan_to_num(q, nan=1, posinf=2, neginf=3), np.isclose(q, q + 1e-9), np.isclose(q, q, equal_nan=True)
np.select([m < -1, m > 0], [m, 2], 7), np.polyval(v, m), np.polyval([1, 2, 3], m), m * [1, 2, 3, 4], m @ (1., 2, 3, 4)
np.multiply.outer(v, m), np.subtract.outer(i, i), np.add(m, v, dtype=np.float32), np.maximum(m, [0.0, 1, 0, 1])
np.angle(m + 1j * v), np.angle(m, deg=True), np.iscomplex(m + 1j * (v > 0)), np.isreal(m), np.conjugate(m * 1j)
m * np.iscomplexobj(m) + np.isrealobj(m), m.astype(np.float64, copy=False), m * m.itemsize + m.nbytes
"""
SHAPES = """
x.reshape(6, -1), x.reshape((4, 6)), x.reshape(-1), np.reshape(x, [3, 8]), x.reshape(4, 6, order="F"), v[:1].reshape(())
x.ravel(), np.ravel(x, "F"), x.flatten(), m.T.flatten(), m.T.ravel(), x[:, ::2].reshape(x.shape[0], -1)
np.transpose(a=m), np.split(x, 2, -1), np.split(m, [1, 3], axis=1), np.reciprocal(i + 1), np.reciprocal(v)
np.split(v, np.array([1, 2]).cumsum()), np.split(m, range(1, 3)), np.unravel_index(i, 4), divmod(m, 0.3), divmod(7, v)
np.moveaxis(x, 0, -1), np.moveaxis(x, (0, 1), (2, 0)), np.matrix_transpose(x), np.linalg.matrix_transpose(x)
np.expand_dims(m, (0, -1)), np.expand_dims(m, axis=1), np.swapaxes(x, axis1=0, axis2=2), x.swapaxes(1, 2)
np.atleast_1d(m.sum()), np.atleast_2d(v, x), np.atleast_3d(v, m), m * np.shape(m)[0] + np.ndim(m) + np.size(x, 1)
np.flip(x), np.flip(x, (0, 2)), np.flipud(m), np.fliplr(m), np.rot90(m), np.rot90(x, -1, (1, 2)), np.rot90(m, 2)
np.broadcast_to(v, (2, 3, 4)), np.broadcast_arrays(v, m[:, :1]), m.astype(np.result_type(i, np.float32, 1.0))
np.meshgrid(v, i), np.meshgrid(v, i, m[0], indexing="ij"), np.meshgrid(v, i, sparse=True), s[np.ix_(i, i[:2])]
np.tile(v, 3), np.tile(m, (2, 1, 2)), np.tile(x, 2), np.tile(v, 0), np.tile([1, -1], 2) * v
np.repeat(m, 2), m.repeat(3, axis=0), np.repeat(m, [1, 0, 2], 0), np.repeat(m, [2], 1), np.repeat([1.0, 2.0], 2) * v
np.lib.stride_tricks.sliding_window_view(v, 2), np.lib.stride_tricks.sliding_window_view(x, (2, 3), (1, 2))
np.concatenate([m, s]), np.concatenate((m, m[:, :1]), axis=-1), np.concatenate([m, v], None), np.concatenate([[0], v])
np.concatenate(x), np.concatenate([v[:0], v]), np.stack([m, -m], 1), np.stack((v, v), dtype=np.float32), np.stack(x, -1)
np.hstack([v, 1.0, v]), np.hstack([m, m]), np.vstack([v, m])
np.dstack([m, m]), np.column_stack([v, s]), np.append(m, 2)
np.append(m, s, axis=0), np.block([[s, m.T], [m, m @ m.T]]), np.block([v, 2.0]), np.r_[0, v, [1, 2]], np.c_[v, s, v]
np.insert(m, 0, 1, axis=1), np.insert(m, -1, v, axis=0), np.insert(v, 4, [1, 2]), np.insert(m, 1, m[:, 0], 1)
np.delete(m, 1, 0), np.delete(m, -1, 1), np.delete(m, -3), np.array_split(v, 3), np.array_split(m, [1, 3], 1)
np.hsplit(m, 2), np.hsplit(v, [1]), np.vsplit(s, 2), np.unstack(x, axis=1) if hasattr(np, "unstack") else x
np.roll(v, 1), np.roll(m, -5), np.roll(x, (1, -2), (1, 2)), np.roll(m, 1, (0, 1)), np.roll(v, 4)
np.pad(m, 1), np.pad(m, ((0, 2), (1, 0)), constant_values=7), np.pad(v, (1, 2), constant_values=(3, 4)), np.pad(i, 0)
[np.pad(m, (7, 2), mode) for mode in ("edge", "reflect", "symmetric", "wrap")], np.pad(v[:1], 2, "reflect")
"""
SELECTING = """
np.take(m, i), np.take(m, i, axis=1), m.take(2, 0), m.take([[0, 1], [2, -1]], 0), np.take(v, i * 3, mode="wrap")
np.take(v, i * 3 - 2, mode="clip"), np.take_along_axis(m, i[None], 1), np.take_along_axis(m, i, None)
np.diagonal(m), m.diagonal(1), np.diagonal(x, -1, 2, 1), m.diagonal(9), np.linalg.diagonal(x), np.diag(m, -1)
np.trace(s), m.trace(1), np.trace(x, axis1=1, axis2=2), np.linalg.trace(x), np.trace(s > 0), np.diag([1, 2, 3]) @ m
np.diag(q[0]), np.diag(v, 2), np.diag(i, -1), np.diagflat(m), np.diag(v > 0), np.tril(q), np.triu(x, 1), np.tril(v, -1)
np.zeros_like(m), np.ones_like(m, dtype=bool), np.full_like(i, 2.7), np.full_like(m, v), np.ones_like(m, shape=(2, 1))
np.searchsorted(np.arange(-1, 2), q), np.arange(4).searchsorted(i, "right")
np.isin(i, [0, 3]), np.isin(i, 1, invert=True)
np.digitize(i, [0, 1, 3]), np.digitize(i, [3, 1, 0]), np.digitize(i, [0, 1, 3], True), np.digitize(i, [3, 1, 0], True)
np.interp(q, [-1, 0, 0.5, 1], v), np.interp(i, np.arange(1, 3), v[:2], left=9, right=8), np.empty_like(m)[:0]
"""
SUMMARIES = """
np.any(m > 1), (m > 0).any(0), np.all(q, axis=1, keepdims=True), (m > -9).all(), np.count_nonzero(i), np.ptp(m, 0)
np.prod(x), x.prod((0, 1)), np.prod(i + 1, keepdims=True), np.prod(m[:0], 0), np.prod(m > 0, 1), np.prod(q, 0)
np.cumsum(m), m.cumsum(0), np.cumsum(q, 1), np.cumsum(i > 0), np.cumprod(m, 1), i.cumprod(), np.cumsum(v[:0])
np.sum(m, 1, where=m > 0), np.mean(m, 0, where=v < 9), m.max(1, where=m < 0, initial=-9), np.min(m[:0], 0, initial=1)
m.sum(initial=3), np.amax(m, initial=0.5), np.add.reduce(m), np.multiply.reduce(m, 1), np.logaddexp.reduce(m, None)
np.maximum.reduce(m, 1, keepdims=True), np.minimum.reduce(m), np.logical_and.reduce(m > 0), np.logical_or.reduce(i)
np.add.accumulate(m), np.multiply.accumulate(m, 1), np.maximum.accumulate(m), np.minimum.accumulate(i)
np.var(m), m.var(0, ddof=1), np.std(x, (0, 2), keepdims=True)
np.std(m, correction=1), np.var(i), np.logaddexp.accumulate(v)
np.nansum(q, 0), np.nanmean(q, 0), np.nanmax(q, 0), np.nanmin(q[:1], 0), np.nanvar(q, 0, ddof=1), np.nanstd(q[:, 0])
np.average(m), np.average(m, 1, v * v)
np.average(x, 1, m[:, 0] ** 2, True), np.average(m, weights=m * m, keepdims=True)
np.average(i, weights=i + 1), np.average(i, returned=True), np.cov(v), np.cov(v, m[0]), np.cov(m, s, bias=True)
np.cov(m, rowvar=False, ddof=2), np.cov(m, aweights=v * v), np.cov(m, fweights=[1, 2, 1, 3], aweights=v * v), np.cov(i)
np.corrcoef(m), np.corrcoef(v, m[0]), np.corrcoef(v), np.corrcoef(m, rowvar=False), np.cov(m.astype(np.float32))
np.diff(m), np.diff(x, 2, 1), np.diff(i > 1), np.diff(m, prepend=0), np.diff(m, axis=0, append=m[:1]), np.diff(v, 0)
np.gradient(m), np.gradient(v, 0.5), np.gradient(m, 2, 3)
np.gradient(i), np.gradient(x, 0.1, axis=1), np.gradient(v[:2])
np.trapezoid(m), np.trapezoid(x, m[:, 0], axis=1), np.trapezoid(m, dx=0.1, axis=0), np.trapezoid(x, m)
"""
ALGEBRA = """
np.einsum("ij,kj", m, s, optimize=True), np.einsum(x, [0, 1, 2], v, [2], [1, 0]), np.einsum(m, [..., 1], v, [1])
np.einsum(",i->i", 2, v), np.einsum("i,i", i, i), np.einsum("ij,j", m > 0, v > 0), np.einsum("i,i", [1, 2, 3, 4], v)
np.tensordot(x, m), np.tensordot(x, s, 1), np.tensordot(m, x, ([1, 0], [2, 1])), np.linalg.tensordot(v, m, axes=0)
np.dot(m, 2), np.dot(v, v), np.dot(m, x.mT), m.dot(s), np.inner(x, m), np.inner(v, 2.0), np.vdot(m, m), np.outer(m, i)
np.linalg.outer(v, v), np.vecdot(x, v), np.linalg.vecdot(m, m, axis=0)
np.linalg.matmul(m, s), np.kron(m, s), np.kron(v, x)
(np.matvec(x, v), np.vecmat(v, x.mT)) if hasattr(np, "matvec") else x, np.vander(v), np.vander(i, 3, increasing=True)
np.linalg.multi_dot([m, s, s, v]), np.linalg.multi_dot([v, s, m.T]), [np.linalg.matrix_power(s, n) for n in (0, 1, 5)]
np.cross(m.T, m.T[0]), np.cross(m, m[::-1], axis=0), np.linalg.cross(x[..., :3], v[1:]), np.cross(m.T, [0, 0, 1])
[np.convolve(m.ravel(), k, mode) for k in (v, v[:3]) for mode in ("full", "same", "valid")], np.convolve(i[:2], i)
[np.correlate(*pair, mode) for pair in ((v, i), (i, v), (v[:2], v)) for mode in ("full", "same", "valid")]
np.linalg.norm(x), np.linalg.norm(i), np.linalg.norm(x, axis=(0, 2), keepdims=True), np.linalg.norm(v * 0)
[np.linalg.norm(m, order, 1) for order in (None, 0, 1, 2, 3, -1.5, np.inf, -np.inf)], np.linalg.vector_norm(x, ord=1)
[np.linalg.norm(x, order, (2, 0)) for order in ("fro", 1, -1, np.inf, -np.inf)], np.linalg.matrix_norm(x)
"""
MAKERS = """
np.zeros(3), np.ones((2, len(v)), np.int8), np.full(m.shape, 0.1), np.full(2, 7), np.full((2, 4), v), np.empty((0, 2))
np.eye(3), np.eye(*m.shape, k=1, dtype=int), np.identity(v.size) @ s, np.tri(3), np.tri(3, 5, -1, bool), np.eye(4)[i]
np.arange(len(v)), np.arange(2, 11, 3), np.arange(5, 0, -2), np.arange(0, 1, 0.3), np.arange(4.0), np.arange(3, 1)
np.arange(4) / 3 * v, np.sqrt(np.arange(4))
0.9 ** np.arange(4), np.where(np.arange(4) > 1, 0.1, 0.2), np.arange(7).mean()
np.linspace(0, 1, 7), np.linspace(-1, 2, len(v), endpoint=False), np.linspace(v.min(), v.max(), 5), np.linspace(v, 2, 3)
np.linspace(0, 9, 4, dtype=int), np.linspace(2, 3, 1), np.logspace(-1, 2, 4) * v, np.geomspace(1, 8, 4) * v
np.array([1, 2, 3]), np.array([[0.1, 2], [3, 4]]), np.array([True, False]), np.array([v[0], 1.0]), np.array(range(99))
np.array([[v[0], -v[1]], [v[1], 0]]), np.array([v, v], np.float32)
np.array(m.shape), np.array(v, ndmin=2), np.array(0.1)
np.asarray(m), np.asarray(i, dtype=float), np.asanyarray(m), np.ascontiguousarray(m.T), np.array([0.5, 1, 2, 4])[i]
np.indices(m.shape), np.indices((2, 3), sparse=True), np.fromfunction(lambda r, c: 1 / (r + c + 1), m.shape)
s[np.triu_indices(4, 1)], np.tril_indices(30), np.tril_indices(5, -2), np.triu_indices(4, -1), np.triu_indices(2, 5)
s[np.triu_indices_from(s)], s[np.tril_indices_from(s, -1)], s[np.diag_indices(4)], s[np.diag_indices_from(s)]
np.mgrid[:3, 1:5:2], np.ogrid[:2, -1:1:5j], np.mgrid[0:1:0.25], np.r_[1:4, 0]
np.dot(m.astype(np.float32), [1, 2, 3, 4]), s[range(4), range(3, -1, -1)], np.less(m, np.zeros(4), dtype=bool)
np.eye(4, dtype=int)[i].sum(0) / 3, (i[:, None] == np.arange(4)).T @ v[i].astype(np.float32)
s[~np.eye(4, dtype=bool)], x[..., np.tri(3, 4, dtype=bool)], x[:, [True, False, True], 1], m[np.zeros(3, bool)]
np.kron(s, s)[np.tri(16, dtype=bool)], np.tile(m, 40)[None, :, np.arange(160) % 3 > 0]
np.hanning(99), np.hamming(len(v)), np.blackman(5), np.hanning(1), np.bartlett(4) * v, np.kaiser(4, 2.0) * v
np.linalg.inv(np.eye(4) + np.tri(4)) @ v, v[np.argsort(np.array([3, 1, 2]))], np.eye(4) @ s.astype(np.float32)
"""
SIGNALS = """
np.fft.fft(m), np.fft.ifft(m + 1j, 6, 0), np.fft.rfft(x, 3, norm="ortho"), np.fft.irfft(m * (1 + 2j)), np.fft.fft(i)
np.fft.irfft(m, 9, norm="forward"), np.fft.fft2(x), np.fft.ifft2(x, (2, 5)), np.fft.rfft2(x), np.fft.irfft2(x + 1j)
np.fft.fftn(x), np.fft.ifftn(x, axes=(0, 2)), np.fft.rfftn(x, (3, 3), (2, 0)), np.fft.irfftn(x), np.fft.fft(v, 390)
np.fft.fftshift(m), np.fft.ifftshift(m, 0), np.fft.fftfreq(5), np.fft.rfftfreq(len(v), 0.1), np.unwrap(m * 5, axis=0)
np.sort(q), np.sort(m, None), np.argsort(i, kind="stable"), m.argsort(0)
np.partition(v, 1)[1], np.argpartition(v, 2)[2], np.nancumsum(q, 0), np.unravel_index(i * 5, x.shape)
np.median(x), np.median(q, 0), np.median(x, (0, 2), keepdims=True), np.median(i), np.quantile(m, [0, 0.3, 1], 1)
np.percentile(x, 40), np.histogram(m), np.histogram(i, 3, (0, 3), True), np.histogram(m, [-1, 0, 2], weights=m * m)
"""
LINES = [
    line
    for text in (ELEMENTWISE, SHAPES, SELECTING, SUMMARIES, ALGEBRA, MAKERS, SIGNALS)
    for line in text.strip().splitlines()
]


def arrays():
    x, m, s, v = (normal(*shape, dtype=np.float64) for shape in ((2, 3, 4), (3, 4), (4, 4), (4,)))
    q = m.copy()
    q[0] = np.nan, np.inf, -np.inf, 0
    return x, m, s, v, np.array([3, 0, 1, 1, 2]), q


def assert_same(got, expected):
    for number, (found, wanted) in enumerate(zip(leaves(got), leaves(expected), strict=True)):
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), number
        tolerance = 1e-12 if found.itemsize == 8 else 1e-6
        np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance, err_msg=str(number))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("line", LINES)
def test_the_same_values_shapes_and_types(line):
    function = eval(f"lambda x, m, s, v, i, q: ({line})", {"np": np})
    assert_same(tm.fuse(function)(*arrays()), function(*arrays()))


# Each changes `a`, which is a copy of m, or else shows that it does not.
STATEMENTS = """
np.exp(a, out=a); np.add(a, v, a); np.divide(1, m, out=a[::-1], where=m > 0); np.sum(x, axis=0, out=a)
np.matmul(m, s, out=a); np.clip(a, -1, 1, out=a); np.dot(m, s, out=a); x.max(0, out=a); np.cumsum(m, 1, out=a)
np.divmod(m, 0.3, out=(a, None)); np.multiply(a, 9, out=i[:1].repeat(12).reshape(3, 4), casting="unsafe")
np.fill_diagonal(a, 0); np.fill_diagonal(a, [1, 2]); np.fill_diagonal(a.T, v); a.fill(2); np.copyto(a, v, where=m > 0)
np.put_along_axis(a, i[:3, None], 9, 1); np.put_along_axis(a, i, v[0], None); np.nan_to_num(a, copy=False)
np.add.at(a, (0, i), 1); np.add.at(a.T, i, x[0, :, 0]); np.subtract.at(a, 1, v); a[np.diag_indices(3)] += 1
a.reshape(-1)[5] = 0; a.ravel()[5] = 0; a.flatten()[5] = 0; np.flip(a)[0] = 0; np.moveaxis(a, 0, 1)[0] = 0
a.flat[::5] += 1; a.T.flat[[1, 2]] = v[:2]; a.flat[:3][0] = 0; a[0] = sum(m.flat) + m.flat[2]; a.copy()[0] = 0
a[0] = [1, 2, 3, 4]; a[np.eye(3, 4, dtype=bool)] = v[:3]; a[:, np.arange(4) > 1] += 1; a[np.arange(3) > 0] = v
np.asarray(a)[0] = 0; np.array(a)[0] = 0; a.astype(float)[0] = 0; a.astype(float, copy=False)[0] = 0; a.real[0] = 0
np.tile(a, 1)[0] = 0; np.roll(a, 0, 0)[0] = 0; np.pad(a, 0)[0] = 0; np.concatenate([a])[0] = 0; a.take(0, 0)[0] = 0
np.einsum("ij->ji", a)[0] = 0; np.atleast_3d(a)[0] = 0; np.array_split(a, 2)[1][0] = 0; a[[0]][0] = 0
a[np.arange(3)[1]][0] = 0; np.cumsum(a[:1], 0)[0] = 0; np.prod(a[None], 0)[0] = 0; np.meshgrid(a[0])[0][0] = 0
"""


@pytest.mark.parametrize("statement", [one for line in STATEMENTS.strip().splitlines() for one in line.split("; ")])
def test_writes_views_and_copies(statement):
    names = {"np": np}
    exec(f"def function(x, m, s, v, i, q):\n a = m.copy()\n {statement}\n return a", names)
    assert_same(tm.fuse(names["function"])(*arrays()), names["function"](*arrays()))


def test_scipys_ufuncs():
    special = pytest.importorskip("scipy.special")

    def function(x):
        p = special.ndtr(x)
        by_logs = special.xlogy(np.floor(p + 0.5), p - p[0, 0])
        return p, special.logit(p), special.log_expit(x), special.erfc(x), special.entr(x), by_logs

    assert_same(tm.fuse(function)(arrays()[1]), function(arrays()[1]))


def test_these_tests_reach_every_name():
    text = "\n".join(LINES) + STATEMENTS
    absent = {name for name in NAMES if f"{name}(" not in text}
    assert absent == {"ndtr", "logit", "log_expit", "xlogy", "entr", "trapz"}


def test_the_methods_serve_jax():
    def function(x, i):
        flat = x.reshape(-1, 2).ravel()
        changed = x.at[i].add(1.0).at[:, 0].set(2.0).at[1, 1].add(x[0, 0]).at[i[:2], 1:].set(x[0, 1:])
        return changed, x.at[i].get(), flat.repeat(2), x.var(0), x.ptp(1), x.trace(), x.take(i, 1), x.cumsum(1)

    args = jax.numpy.asarray(normal(4, 4, dtype=np.float32)), jax.numpy.array([3, 0, 0])
    assert_same(tm.fuse(function)(*args), function(*args))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda m: np.linalg.solve(m, m), tm.TraceError, r"np\.linalg\.solve is not supported.*before or after"),
        (lambda m: np.unique(m), tm.TraceError, r"np\.unique is not supported"),
        (lambda m: np.linalg.norm(m, 2), tm.TraceError, "matrix norm is 2.*'fro'"),
        (lambda m: np.pad(m, 1, "mean"), tm.TraceError, "'mean'.*'reflect'"),
        (lambda m: m.ravel("K"), tm.TraceError, "order is 'K'"),
        (lambda m: m.trace(depth=1), tm.TraceError, r"\.trace.*depth.*It takes"),
        (lambda m: np.repeat(m, m.argmax(1), 0), tm.TraceError, "depends on values"),
        (lambda m: m.reshape(5, -1), tm.ShapeError, r"\(3, 4\)"),
        (lambda m: np.concatenate([m, m.T]), tm.ShapeError, "must agree"),
        (lambda m: np.broadcast_to(m, (-1, 4)), tm.ShapeError, "negative"),
        (lambda m: np.inner(m, m[:, :1]), tm.ShapeError, "must have one size"),
        (lambda m: np.vecdot(m, m[:, :1]), tm.ShapeError, "equal inner sizes"),
        (lambda m: np.exp(m, out=np.zeros_like(m, dtype=int)), tm.DTypeError, "floats.*int64"),
        (lambda m: np.float32(m), tm.TraceError, "astype|tm.where"),
        (lambda m: np.diagonal(m).__iadd__(1), tm.TraceError, "a diagonal shares"),
    ],
)
def test_a_refusal_names_the_line_and_the_cause(function, error, message):
    with pytest.raises(error, match=rf"^test_numpy_names\.py:{function.__code__.co_firstlineno}: .*(?:{message})"):
        tm.fuse(function)(arrays()[1])
