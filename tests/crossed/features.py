"""Each primitive in a small function, mostly with another, beside the same maths in plain torch and float64."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional as F

import tilemm as tm


class Feature(NamedTuple):
    function: Callable
    plain: Callable
    # For each argument its kind and its shape. The kind is float, complex, a range of ints, or a quantised format.
    arguments: tuple

    def made(self, convert=torch.from_numpy, batch=(), batched=()):
        """Every library gets the same values. The arguments whose numbers are in `batched` have the batch's axes."""
        random, found = np.random.default_rng(0), []
        for number, (kind, *shape) in enumerate(self.arguments):
            shape = (*batch, *shape) if number in batched else shape
            real, imag = random.standard_normal((2, *shape))
            if isinstance(kind, range):
                found.append(convert(random.integers(kind.start, kind.stop, shape)))
            elif isinstance(kind, str):
                found.append(tm.quantize(convert(real.astype(np.float32)), kind))
            else:
                found.append(convert(real + 1j * imag if kind is complex else real))
        return found

    def expected(self, size=None, batched=()):
        """The results and the gradients, of a loop over the batch if it has a size."""

        def loop(*args):
            each = [
                self.plain(*(x[i] if number in batched else x for number, x in enumerate(args))) for i in range(size)
            ]
            return [torch.stack(results) for results in zip(*each, strict=True)]

        args = self.made(batch=(size,), batched=batched)
        return outcome(lambda *args: (loop if size else self.plain)(*map(_dense, args)), args)


def _dense(argument):
    return argument.dequantize().double() if isinstance(argument, tm.Quantized) else argument


def loss(results):
    return sum((abs(result) ** 2).sum() + result.real.sum() for result in results if "int" not in str(result.dtype))


def takes_a_gradient(argument):
    return not isinstance(argument, tm.Quantized) and "int" not in str(argument.dtype)


def outcome(function, args):
    args = [x.detach().requires_grad_() if takes_a_gradient(x) else x for x in args]
    results = function(*args)
    return [*results, *torch.autograd.grad(loss(results), list(filter(takes_a_gradient, args)))]


def expert(x, up, down):
    return (x @ up.T) ** 2 @ down.T


def mixture(*args):
    return (tm.mixture(expert, *args),)


def by_loop(x, ids, weights, up, down):
    return (sum(((ids == e) * weights).sum(1, keepdim=True) * expert(x, up[e], down[e]) for e in range(len(up))),)


def in_groups(a, b, sizes):
    group_of_row = (torch.arange(len(a))[:, None] >= sizes.cumsum(0)).sum(1, keepdim=True)
    return (sum((group_of_row == group) * (a @ (own + 0j)) for group, own in enumerate(b)),)


def lora(x, w, a, b):
    return (x @ w.T + 2 * (x @ a.T) @ b.T,)


FEATURES = {
    "gathers": Feature(
        lambda table, w, ids: (tm.take_along_axis(table[ids[:, 0]] @ w.T, ids, 1),),
        lambda table, w, ids: ((table[ids[:, 0]] @ w.T).gather(1, ids),),
        ((float, 9, 4), (float, 9, 4), (range(9), 6, 3)),
    ),
    "a complex grouped product": Feature(
        lambda a, b, sizes: (tm.grouped_matmul(a, b + 0j, sizes),),
        in_groups,
        ((complex, 10, 4), (float, 3, 4, 6), (range(5), 3)),
    ),
    "quantised experts": Feature(
        mixture,
        by_loop,
        ((float, 6, 32), (range(-1, 5), 6, 2), (float, 6, 2), ("int4", 4, 32, 32), ("mxfp4", 4, 6, 32)),
    ),
    "complex experts": Feature(
        mixture, by_loop, ((complex, 6, 4), (range(-1, 5), 6, 2), (float, 6, 2), (complex, 4, 5, 4), (complex, 4, 4, 5))
    ),
    "LoRA on NF4": Feature(lora, lora, ((float, 6, 128), ("nf4", 10, 128), (float, 2, 128), (float, 10, 2))),
    "top-k of a quantised product": Feature(
        lambda x, w: tm.topk(x @ w.T, 3), lambda x, w: (x @ w.T).topk(3), ((float, 6, 32), ("nvfp4", 9, 32))
    ),
    "top-k of magnitudes": Feature(
        lambda x, w: tm.topk(abs(x @ w.T), 3), lambda x, w: abs(x @ w.T).topk(3), ((complex, 6, 4), (complex, 9, 4))
    ),
    "dropout": Feature(
        lambda x, w, key: (tm.dropout(x @ w.T, 0.5, key),),
        lambda x, w, key: (x @ w.T * tm.dropout(torch.ones(6, 9), 0.5, key),),
        ((float, 6, 4), (float, 9, 4), (range(99), 2)),
    ),
    "norms and a loss": Feature(
        lambda x, gain, w, labels: (tm.cross_entropy(tm.layer_norm(tm.rms_norm(x, gain) @ w.T), labels),),
        lambda x, gain, w, labels: (
            F.cross_entropy(F.layer_norm(F.rms_norm(x, (8,), gain, 1e-6) @ w.T, (9,)), labels),
        ),
        ((float, 6, 8), (float, 8), ("int8", 9, 8), (range(9), 6)),
    ),
}
