"""In-place operators: every alias and the caller's array see them, and the type stays."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from differential import assert_as_plain, compiled, tensor
from harness import assert_exact, integers, wide

import tilemm as tm


def scaled_half(a, b, c):
    z = a @ b
    q, k = z[:2], z[2:]
    q *= 0.5
    return z, k, q


def accumulated(a, b, c):
    c += a @ b


def through_views(a, b, c):
    before, row, turned = c + 0, c[1], c.T[::2]
    turned -= (a @ b)[:2]
    row *= 3
    return before, c, turned @ b.T[:4], row


def by_another_name(a, b, c):
    z = alias = a @ b
    copy = z * 1
    z += c
    z **= 2
    return alias, copy


def in_a_list(a, b, c):
    parts = [a @ b, c]
    for part in parts:
        part /= 4
    return parts[0] + parts[1]


FUNCTIONS = scaled_half, accumulated, through_views, by_another_name, in_a_list
ARRAYS = [integers(*shape, dtype=np.float64, seed=seed) for seed, shape in enumerate(((4, 6), (6, 4), (4, 4)))]


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_aliases_and_arguments_see_the_change(function, convert):
    assert_as_plain(function, *map(convert, ARRAYS))


@pytest.mark.parametrize("function", FUNCTIONS)
def test_under_torch_compile(function):
    assert_as_plain(function, *map(torch.tensor, ARRAYS), wrap=compiled)


@pytest.mark.parametrize("function", [scaled_half, by_another_name, in_a_list])
def test_gradients(function):
    a, b, c = map(torch.tensor, ARRAYS)
    assert_as_plain(function, a.requires_grad_(), b.requires_grad_(), c)


def added_to_a_detached_alias(x, y):
    z = x * 2
    alias, other = z.detach(), z.detach()
    alias += y * y
    return alias * 3, alias[1], z, other * x


def written_through_both(x, y):
    z = x * 2
    alias = z[1:].detach()
    alias -= z[1:] * 2
    z += y
    return alias, z


@pytest.mark.parametrize("function", [added_to_a_detached_alias, written_through_both])
def test_a_detached_alias_shares_the_values_and_has_gradients_of_its_own(function):
    assert_as_plain(function, tensor([1.0, 2.0, 3.0], grad=True), tensor([4.0, 5.0, 7.0], grad=True))


def test_on_every_backend(backend):
    a, b, c = integers(40, 24), integers(24, 48), integers(40, 48, seed=1)
    expected = wide(c) + wide(a) @ wide(b)

    def function(a, b, c):
        c += a @ b
        return c * 2

    assert_exact(backend.fuse(function, out_dtype=tm.float32)(a, b, c), 2 * expected)
    assert_exact(c, expected)


def test_the_type_stays():
    def function(a, bias):
        z = a @ a
        z += bias
        return z

    assert_as_plain(function, torch.ones(2, 2, dtype=torch.bfloat16), torch.ones(2))


def test_an_optimiser_step_on_a_parameter():
    @torch.no_grad()
    def step(w, x, g):
        w -= 0.5 * (g.T @ x)

    assert_as_plain(step, tensor([[1.0, 2.0]], grad=True), tensor([[3.0, 4.0]]), tensor([[2.0]]))


def test_it_rebinds_where_the_library_would_not_write():
    def scaled(a):
        z = alias = a @ a
        z *= 0.5
        return z, alias

    for a in (np.ones((1, 1), np.int32), jnp.ones((1, 1))):
        assert [result.item() for result in tm.fuse(scaled)(a)] == [0.5, 1]


def test_refusals_leave_the_arguments_as_they_were():
    def both(x, y):
        x += 1
        return y * 2

    x = np.zeros(4)
    with pytest.raises(tm.TraceError, match="changes x in place and then uses y"):
        tm.fuse(both)(x, x[::-1])
    with pytest.raises(tm.ShapeError, match="read-only"):
        tm.fuse(both)(np.frombuffer(bytes(32)), x)
    with pytest.raises(tm.ShapeError, match="share memory"):
        tm.fuse(both)(torch.zeros(1).expand(4), torch.zeros(4))
    with pytest.raises(tm.TraceError, match="leaf which requires a gradient"):
        tm.fuse(both)(leaf := torch.zeros(4, requires_grad=True), torch.zeros(4))
    assert not x.any() and not leaf.any()
