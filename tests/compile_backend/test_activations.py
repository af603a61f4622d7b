"""Activations are recognised by their values, however they are spelled."""

import pytest
import torch
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

from tilemm.frameworks.torch.backend.activations import activations_in

aten = torch.ops.aten


def by_tanh(z, cubic=0.044715):
    return 0.5 * z * (1 + torch.tanh(0.7978845608 * (z + cubic * z**3)))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda z, g: F.silu(z), ("silu", False)),
        (lambda z, g: g * z * z.sigmoid(), ("silu", True)),
        (lambda z, g: F.gelu(z * 2), ("gelu", False)),
        (lambda z, g: by_tanh(z + g), ("gelu_tanh", False)),
        (lambda z, g: aten.silu_backward(g * g, z), ("silu_slope", True)),
        (lambda z, g: aten.gelu_backward(g, z), ("gelu_slope", True)),
        (lambda z, g: aten.gelu_backward(g, z, approximate="tanh"), ("gelu_tanh_slope", True)),
        (lambda z, g: by_tanh(z, cubic=0.0447), None),
        (lambda z, g: z * (z * 1.702).sigmoid(), None),
        (lambda z, g: F.silu(z) + 1e-12, None),
        (lambda z, g: F.silu(z) + 1e-25 * z.exp(), None),
        (lambda z, g: F.silu(z) * g * g / g.cos(), None),
        (lambda z, g: z.clamp(max=1e4) * z.sigmoid(), None),
    ],
)
def test_a_formula(function, expected):
    args = torch.ones(2, 3, dtype=torch.bfloat16), torch.ones(2, 3, dtype=torch.bfloat16)
    nodes = list(make_fx(function, select_decomp_table(), tracing_mode="fake")(*args).graph.nodes)
    found = activations_in(nodes).get(nodes[-1].args[0])
    assert (found and (found.function, found.factor is not None)) == expected
