"""From torch's ATen ops to traced values: one table, and torch's own decompositions for the ops that it lacks.

`lower` takes one op, as a node of an FX graph holds it. `call` takes any function of torch's Python interface.
"""

from tilemm.interop.aten import (
    activations,
    arranging,
    complexes,
    factories,
    gathers,
    groups,
    losses,
    norms,
    ordering,
    pointwise,
    products,
    reductions,
    spectra,
    windows,
)
from tilemm.interop.aten.calls import call
from tilemm.interop.aten.lowering import lower

# Importing the others fills the table.
__all__ = [
    "activations",
    "arranging",
    "call",
    "complexes",
    "factories",
    "gathers",
    "groups",
    "losses",
    "lower",
    "norms",
    "ordering",
    "pointwise",
    "products",
    "reductions",
    "spectra",
    "windows",
]
