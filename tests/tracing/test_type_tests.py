"""A function that asks what its arguments are gets the answers that it would get undecorated."""

import numbers

import jax
import numpy as np
import pytest
import torch

import tilemm as tm

NAMES = {"np": np, "torch": torch, "jax": jax, "tm": tm, "numbers": numbers}
ARRAYS = {
    "numpy": lambda: np.ones((2, 2), np.float16),
    "torch": lambda: torch.ones(2, 2, dtype=torch.float16),
    "parameter": lambda: torch.nn.Parameter(torch.ones(2, 2, dtype=torch.float16)),
    "jax": lambda: jax.numpy.ones((2, 2), np.float16),
}
QUESTIONS = """
isinstance(x, torch.Tensor); torch.is_tensor(x @ x); isinstance(x, np.ndarray); isinstance(x @ x, jax.Array)
isinstance(x, torch.nn.Parameter); isinstance(x + 1, torch.nn.Parameter); isinstance(x, (int, float))
isinstance(s, float); isinstance(s, int); isinstance(s * 2, numbers.Real); isinstance(x.shape[0], int); np.isscalar(s)
torch.is_tensor(s); hasattr(x, "shape"); hasattr(s, "shape"); x.dtype == (x @ x).dtype; x.dtype != x.dtype
"""
OF_TORCH = """
x.dtype == torch.float16; x.dtype != torch.float32; torch.float16 == x.dtype; x.dtype is torch.float16
x.dtype in (torch.bfloat16, torch.float16); x.dtype in {torch.float16}; x.dtype.is_floating_point; x.is_cuda
torch.finfo(x.dtype).max == 65504; x.is_floating_point(); x.device.type == "cpu"; torch.is_floating_point(x)
"""


def listed(text):
    return [question.strip() for question in text.strip().replace("\n", ";").split(";")]


def answer(question, x, decorate):
    return bool(decorate(eval(f"lambda x, s: x * bool({question})", dict(NAMES)))(x, 0.5)[0, 0])


@pytest.mark.parametrize("kind", ARRAYS)
def test_the_same_answers(kind):
    x = ARRAYS[kind]()
    questions = listed(QUESTIONS + OF_TORCH.lstrip() * torch.is_tensor(x))
    assert {q: answer(q, x, tm.fuse) for q in questions} == {q: answer(q, x, lambda f: f) for q in questions}


@pytest.mark.parametrize("kind", ARRAYS)
def test_a_dtype_also_equals_tilemms(kind):
    for question in ("x.dtype == tm.float16", "x.dtype != tm.float32", "x.dtype in (tm.float16,)"):
        assert answer(question, ARRAYS[kind](), tm.fuse), question


def test_an_int_and_a_float_get_traces_of_their_own():
    fused = tm.fuse(lambda x, s: x + isinstance(s, int))
    assert [fused(np.zeros(1), s).item() for s in (1, 1.0, 2)] == [1, 0, 1]


def test_a_matrix_is_refused_where_it_means_something_else():
    m = np.arange(4.0).reshape(2, 2).view(np.matrix)
    np.testing.assert_array_equal(tm.fuse(lambda m: m @ m.T * 2 + m)(m), m @ m.T * 2 + m)
    for function in (lambda m: m * m, lambda m: (m + 1) ** 2, lambda m: m.sum(axis=1) + m):
        with pytest.raises(tm.TraceError, match=r"np\.asarray"):
            tm.fuse(function)(m)
