"""Identities of the graph that are applied ahead of the cut. Each has a file, which states its conditions."""

from functools import lru_cache

from tilemm.fusion.rewrites.comparisons import compare_with_rounded_numbers
from tilemm.fusion.rewrites.gradient_marks import drop_gradient_marks
from tilemm.fusion.rewrites.powers import multiply_out_powers
from tilemm.fusion.rewrites.rewriting import with_identity
from tilemm.fusion.rewrites.scales import move_scales
from tilemm.ir.graph import Program


@lru_cache(maxsize=256)
def rewritten(program: Program) -> Program:
    """For any sizes. Its inputs and guards stay. Derive gradients first: they must follow the user's order."""
    for identity in (drop_gradient_marks, multiply_out_powers, compare_with_rounded_numbers, move_scales):
        program = with_identity(program, identity)
    return program
