"""Identities of the graph that are applied ahead of the cut. Each has a file, which states its conditions."""

from tilemm.fusion.rewrites.powers import multiply_out_powers
from tilemm.fusion.rewrites.rewriting import with_identity
from tilemm.fusion.rewrites.scales import move_scales
from tilemm.ir.graph import Program


def rewritten(program: Program) -> Program:
    """The rewrites that hold for any sizes. The inputs and the guards stay as they are."""
    for identity in (multiply_out_powers, move_scales):
        program = with_identity(program, identity)
    return program
