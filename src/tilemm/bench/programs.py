"""The suite `programs`: whole layers, written for torch, raced with and without the decorator."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilemm.api import fuse
from tilemm.backends.cuda.graphs import Stream
from tilemm.bench import framework_peers
from tilemm.bench.cases import random_array
from tilemm.bench.device_arrays import DeviceArray
from tilemm.bench.results import Row
from tilemm.bench.suites import TORCH_PEERS
from tilemm.bench.timing import race, set_count
from tilemm.errors import OptionError
from tilemm.ir.dtypes import BFLOAT16
from tilemm.ir.shapes import Shape
from tilemm.plan.tensors import Layout
from tilemm.testing import accuracy
from tilemm.testing.sampling import spread

Array = NDArray[Any]


@dataclass(frozen=True)
class Layer:
    name: str
    sizes: tuple[int, int, int]  # M, N and K
    function: Callable[..., Any]  # takes torch.nn.functional first
    shapes: tuple[str, ...]  # of its arguments, such as "mk". A matrix of another shape than the first is a weight.
    check: Callable[..., accuracy.Accuracy]  # takes the results as one list, and then the arguments
    products: int = 1
    trains: bool = False  # it takes its result's gradient last, and gives those of the other arguments too
    peers: tuple[str, ...] = TORCH_PEERS

    def arrays(self) -> list[Array]:
        def values(number: int, shape: Shape) -> Array:
            is_weight = len(shape) == 2 and self.shapes[number] != self.shapes[0]
            return random_array(Layout.contiguous(shape, BFLOAT16), 1 / math.sqrt(shape[1]) if is_weight else 1, number)

        sizes = dict(zip("mnk", self.sizes, strict=True))
        return [values(number, tuple(sizes[axis] for axis in axes)) for number, axes in enumerate(self.shapes)]


def _check_gated(results: list[Array], x: Array, gate: Array, up: Array) -> accuracy.Accuracy:
    rows, columns = spread(len(x)), spread(len(gate))
    got = results[0][np.ix_(rows, columns)]
    return accuracy.check(got, x[rows], gate[columns].T, lambda g, u: g / (1 + np.exp(-g)) * u, up[columns].T)


def _check_nearest(results: list[Array], a: Array, b: Array, q: Array) -> accuracy.Accuracy:
    """Another centre is right too, if it is as near as the sums can tell."""
    rows = spread(len(a))
    product, slack = accuracy.product_and_slack(a[rows], b.T)
    distances = q.astype(np.float64) - 2 * product
    return accuracy.compare(distances[np.arange(len(rows)), results[0][rows]], distances.min(1), 4 * slack.max(1))


def _check_logsumexp(results: list[Array], a: Array, b: Array) -> accuracy.Accuracy:
    rows = spread(len(a))
    return accuracy.check(results[0][rows], a[rows], b.T, lambda z: np.log(np.exp(z).sum(1)))


def _mlp(functional: Any, x: Any, w: Any, b: Any, v: Any, c: Any) -> Any:
    return x + functional.linear(functional.gelu(functional.linear(x, w, b), approximate="tanh"), v, c)


def _check_mlp(results: list[Array], *arrays: Array) -> accuracy.Accuracy:
    """The operands between the products are rounded, so an element may be off by a few ulps of a typical one."""
    torch = framework_peers.cuda_torch()
    wide = [torch.tensor(array.astype(np.float32), device="cuda").double() for array in arrays]
    checks = []
    for got, exact in zip(results, _with_gradients(partial(_mlp, torch.nn.functional), *wide), strict=True):
        values = exact.detach().cpu().numpy()
        checks.append(accuracy.compare(got, values, 4 * accuracy.ulp(values.std(), got.dtype)))
    return accuracy.worst(checks)


def _with_gradients(function: Callable[..., Any], *args: Any) -> tuple[Any, ...]:
    leaves = [arg.detach().requires_grad_() for arg in args[:-1]]
    result = function(*leaves)
    return result, *framework_peers.cuda_torch().autograd.grad(result, leaves, args[-1])


LAYERS = [
    Layer(
        "SwiGLU", (4096, 14336, 4096), lambda f, x, g, u: f.silu(x @ g.T) * (x @ u.T),
        ("mk", "nk", "nk"), _check_gated, products=2,
    ),
    Layer(
        "nearest centre", (262144, 4096, 128), lambda f, a, b, q: (q - 2 * (a @ b.T)).argmin(dim=-1),
        ("mk", "nk", "n"), _check_nearest,
    ),
    Layer("logsumexp", (8192, 50304, 768), lambda f, a, b: (a @ b.T).logsumexp(dim=-1), ("mk", "nk"), _check_logsumexp),
    Layer(
        "logsumexp of columns", (50304, 8192, 768), lambda f, a, b: (a @ b.T).logsumexp(dim=0),
        ("mk", "nk"), lambda results, a, b: _check_logsumexp(results, b, a), peers=TORCH_PEERS[:2],
    ),
    Layer(
        "MLP, forward and backward", (8192, 3072, 768), _mlp,
        ("mk", "nk", "n", "kn", "k", "mk"), _check_mlp, products=6, trains=True,
    ),
]  # fmt: skip


def run_layer(stream: Stream, layer: Layer) -> list[Row]:
    if not (torch := framework_peers.cuda_torch()):
        raise OptionError("The suite `programs` races torch functions. Install a build of torch for CUDA.")
    arrays = layer.arrays()
    count = set_count(sum(array.nbytes for array in arrays))
    memory = [[DeviceArray.copy_of(stream, array) for array in arrays] for _ in range(count)]
    sets = [[framework_peers.as_tensor(array) for array in one] for one in memory]
    function = partial(layer.function, torch.nn.functional)
    entrants: dict[str, Any] = {"tilemm": fuse(function), **framework_peers.variants(function, layer.peers)}
    contenders = {
        name: framework_peers.contender(stream, partial(_with_gradients, work) if layer.trains else work, sets)
        for name, work in entrants.items()
    }

    torch.cuda.reset_peak_memory_stats()
    returned: Any = contenders["tilemm"].call(0)
    stream.synchronize()
    extra_bytes = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    found = layer.check([_on_host(torch, result) for result in (returned if layer.trains else [returned])], *arrays)
    times = race(stream, contenders, count) if found.right else {}
    problem = layer.name, "x".join(map(str, layer.sizes)), BFLOAT16.name, "ieee", "NT"
    flops = 2 * layer.products * math.prod(layer.sizes)
    return [Row(*problem, "auto", flops, found.right, None, None, times.pop("tilemm", None), times, extra_bytes)]


def _on_host(torch: Any, tensor: Any) -> Array:
    raw = tensor.detach().cpu().contiguous().view(torch.uint8).numpy()
    dtype = BFLOAT16.numpy if tensor.dtype == torch.bfloat16 else str(tensor.dtype).removeprefix("torch.")
    return np.asarray(raw.view(dtype))
