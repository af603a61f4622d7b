"""The rewrites that come before differentiation, since they shape the derivative too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilemm.fusion.rewrites.gathers import push_single_gathers
from tilemm.fusion.rewrites.norms import move_row_scales
from tilemm.fusion.rewrites.powers import multiply_out_powers
from tilemm.fusion.rewrites.ranks import narrow_sorts
from tilemm.fusion.rewrites.rewriting import with_identity
from tilemm.fusion.rewrites.sized import with_sized_identity
from tilemm.fusion.rewrites.slices import push_slices
from tilemm.fusion.rewrites.transposes import merge_transposes
from tilemm.ir.graph import Node, Program, pointwise_sources, sources, without_views
from tilemm.ir.host_numbers import Numbers
from tilemm.ir.primitives import Product
from tilemm.ir.shapes import Shape, infer_shapes
from tilemm.ir.values import Scope


def prepared(program: Program, array_shapes: Sequence[Shape], numbers: Sequence[Any]) -> tuple[Scope, list[int]]:
    """A scope to which the derivative can be added, and the results in it."""
    for identity in (multiply_out_powers, merge_transposes):  # a square's derivative is cheaper than a power's
        program = with_identity(program, identity)
    shapes = infer_shapes(program, array_shapes)
    values = Numbers.of(program, shapes).evaluate(numbers)
    assert values is not None, "the call has passed the same guards"
    scope = Scope.continuing(program, shapes, values)
    results = with_sized_identity(scope, program.results, narrow_sorts)
    results = with_sized_identity(scope, push_slices(scope, results), push_single_gathers)
    # A moved scale's gradient needs the product. Only one that leads to another is saved anyway.
    _, operands = products_and_operands(scope.nodes, results)
    return scope, with_sized_identity(scope, results, move_row_scales, only=pointwise_sources(scope.nodes, operands))


def products_and_operands(nodes: Sequence[Node], results: Sequence[int]) -> tuple[set[int], set[int]]:
    products = {position for position in sources(nodes, results) if isinstance(nodes[position].op, Product)}
    return products, {without_views(nodes, arg) for product in products for arg in nodes[product].args}
