"""From a function that is written for JAX to traced values: JAX makes its jaxpr, and one table lowers that."""

from tilemm.interop.jaxpr import arranging, calls, control, gathers, groups, pointwise, signals, sums
from tilemm.interop.jaxpr.staging import OwnCall, Staged, staged_call

# Importing the others fills the table.
__all__ = [
    "OwnCall",
    "Staged",
    "arranging",
    "calls",
    "control",
    "gathers",
    "groups",
    "pointwise",
    "signals",
    "staged_call",
    "sums",
]
