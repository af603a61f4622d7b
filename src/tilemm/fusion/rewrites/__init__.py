"""Identities of the graph that are applied ahead of the cut. Each has a file, which states its conditions."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial

from tilemm.fusion import squares
from tilemm.fusion.rewrites.comparisons import compare_with_rounded_numbers
from tilemm.fusion.rewrites.decoding import decode_in_products
from tilemm.fusion.rewrites.gathers import mask_products, push_gathers
from tilemm.fusion.rewrites.gradient_marks import drop_gradient_marks
from tilemm.fusion.rewrites.joins import sink_joins
from tilemm.fusion.rewrites.norms import move_row_scales
from tilemm.fusion.rewrites.pairwise import pair_in_tiles
from tilemm.fusion.rewrites.powers import multiply_out_powers
from tilemm.fusion.rewrites.quantized import expand_in_chunks, expand_whole, select_parts
from tilemm.fusion.rewrites.ranks import narrow_sorts, select_in_segments
from tilemm.fusion.rewrites.rewriting import with_identity
from tilemm.fusion.rewrites.routes import expand_routes, gather_in_loaders
from tilemm.fusion.rewrites.scales import move_scales
from tilemm.fusion.rewrites.sized import SizedIdentity, with_sized_identity
from tilemm.fusion.rewrites.sums import join_products
from tilemm.fusion.rewrites.thin_sums import for_squares_above
from tilemm.fusion.rewrites.transposes import merge_transposes
from tilemm.fusion.rewrites.variances import spread_in_one_pass
from tilemm.ir.graph import Node, Program
from tilemm.ir.host_numbers import Numbers
from tilemm.ir.primitives import Assemble, Combine, Dispatch, Product, Reduce, Take, Top
from tilemm.ir.primitives.quantized import Dequantize
from tilemm.ir.shapes import Shape, infer_shapes
from tilemm.ir.values import Scope

# In their order, each with what a program must have for it. They run for each new shape, and most programs need none.
_SIZED: dict[SizedIdentity, tuple[type | tuple[type, ...], int]] = {
    narrow_sorts: (Top, 1),
    select_in_segments: (Top, 1),
    push_gathers: (Take, 1),
    mask_products: (Take, 1),
    move_row_scales: (Reduce, 1),
    spread_in_one_pass: (Reduce, 1),
    sink_joins: (Assemble, 1),
    select_parts: (Dequantize, 1),
    decode_in_products: (Dequantize, 1),
    expand_in_chunks: (Dequantize, 1),
    expand_whole: (Dequantize, 1),
    gather_in_loaders: (Dispatch, 1),
    expand_routes: ((Dispatch, Combine), 1),
    join_products: (Product, 2),
}


@lru_cache(maxsize=256)
def rewritten(program: Program) -> Program:
    """For any sizes. Its inputs and guards stay. Derive gradients first: they must follow the user's order."""
    for identity in (
        drop_gradient_marks,
        merge_transposes,
        multiply_out_powers,
        compare_with_rounded_numbers,
        move_scales,
    ):
        program = with_identity(program, identity)
    return program


def rewritten_for(
    program: Program, array_shapes: Sequence[Shape], batch_invariant: bool = False
) -> tuple[Program, list[Shape]]:
    """For these sizes alone. It comes with the shape of each node."""
    program = rewritten(program)
    shapes = infer_shapes(program, array_shapes)
    most = squares.most_elements(program.nodes, shapes, program.results)
    # The number of rows decides what is a square, and these identities change the order of sums.
    has_squares = not batch_invariant and max(map(math.prod, shapes), default=0) > most
    for_squares = for_squares_above(most) if has_squares else []
    if not for_squares and not any(_can_apply(identity, program.nodes) for identity in _SIZED):
        return program, shapes
    # No rewrite looks at a number that a call supplies.
    unknown = {position: 1 for position, node in enumerate(program.nodes) if node.dtype.is_number}
    scope = Scope.continuing(program, shapes, unknown | Numbers.of(program, shapes).fixed)
    results: Sequence[int] = program.results
    for identity in for_squares:
        results = with_sized_identity(scope, results, identity)
    for identity in _SIZED:
        if _can_apply(identity, scope.nodes):
            results = with_sized_identity(scope, results, identity)
    if has_squares:  # last, so that no other identity takes it for a product
        results = with_sized_identity(scope, results, partial(pair_in_tiles, most))
    return scope.finish(results), scope.shapes


def _can_apply(identity: SizedIdentity, nodes: Sequence[Node]) -> bool:
    primitive, fewest = _SIZED[identity]
    return sum(isinstance(node.op, primitive) for node in nodes) >= fewest
