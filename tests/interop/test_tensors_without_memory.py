"""A tensor with no memory of its own gives the right result or an error. Its address never reaches a kernel."""

import pytest
import torch

import tilemm as tm


def test_a_zero_tensor_as_an_argument_and_as_a_gradient():
    a = torch.ones(4, 4, requires_grad=True)
    assert not tm.matmul(torch._efficientzerotensor(4, 4), a).any()
    torch.sgn(tm.matmul(a, a)).sum().backward()
    assert not a.grad.any()


def test_functionalize_is_refused():
    with pytest.raises(tm.TraceError, match="ordinary dense tensor"):
        torch.func.functionalize(lambda a: tm.matmul(a, a))(torch.ones(4, 4))


@pytest.mark.parametrize("left", [0, 16])
@pytest.mark.parametrize("role", ["argument", "view", "out"])
def test_storage_that_was_freed_or_shrunk_is_refused(left, role):
    fused, whole, good = tm.fuse(lambda a, b: a @ b), torch.ones(8, 4), torch.ones(4, 4)
    bad = whole[4:] if role == "view" else whole[:4]

    def call():
        return fused(good, good, out=bad) if role == "out" else fused(bad, good)

    if not left:
        call()  # so that the next one is warm
    whole.untyped_storage().resize_(left)
    with pytest.raises(tm.TraceError, match="freed or resized"):
        call()


def test_a_saved_tensor_that_was_freed_before_the_backward_pass():
    a, b = torch.ones(4, 4, requires_grad=True), torch.ones(4, 4)
    result = tm.matmul(a, b)
    b.untyped_storage().resize_(0)
    with pytest.raises(tm.TraceError, match="freed or resized"):
        result.sum().backward()
