"""Compares a fused function with the same function undecorated, in its own library."""

import numpy as np
import torch

import tilemm as tm
from tilemm.tracing.pytree import leaves


def tensor(values, dtype=torch.float64, grad=False):
    return torch.tensor(values, dtype=dtype, requires_grad=grad)


def fresh(argument):
    if isinstance(argument, torch.Tensor):
        return argument.detach().clone().requires_grad_(argument.requires_grad)
    return argument.copy() if isinstance(argument, np.ndarray) else argument


def outcome(function, args):
    """Its results, its arguments afterwards, and their gradients."""
    args = list(map(fresh, args))
    returned = function(*args)
    results = [] if returned is None else leaves(returned)
    wanted = [arg for arg in args if getattr(arg, "requires_grad", False) and arg.is_leaf]
    tracked = [result for result in results if getattr(result, "requires_grad", False)]
    weights = [torch.arange(1, r.numel() + 1, device=r.device).reshape(r.shape).to(r.dtype) % 5 + 1 for r in tracked]
    gradients = torch.autograd.grad(tracked, wanted, weights, materialize_grads=True) if tracked else ()
    return results, [arg for arg in args if hasattr(arg, "shape")], list(gradients)


def assert_as_plain(function, *args, wrap=lambda fused: fused, tolerance=None, **options):
    got, expected = outcome(wrap(tm.fuse(function, **options)), args), outcome(function, args)
    tolerances = {} if tolerance is None else {"rtol": tolerance, "atol": tolerance}
    torch.testing.assert_close(got, expected, equal_nan=True, **tolerances)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")
