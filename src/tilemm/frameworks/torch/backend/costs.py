"""The microseconds of a region: as tilemm's op, and as cuBLAS's products with a kernel of Inductor's after them."""

from __future__ import annotations

import math
from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

from torch.fx import Node

from tilemm.autodiff.passes import Gradient
from tilemm.frameworks.torch.backend.arguments import Arguments, layout_of
from tilemm.frameworks.torch.backend.boundary import is_stored, shares_a_kernel
from tilemm.frameworks.torch.backend.heads import Head
from tilemm.frameworks.torch.backend.nodes import (
    Role,
    aten,
    bytes_of,
    has_example,
    operands_of,
    shape_of,
    tensors_of,
    value_of,
)
from tilemm.frameworks.torch.backend.outline import Outline
from tilemm.frameworks.torch.backend.regions import Region
from tilemm.interop.aten.table import type_of
from tilemm.ir.graph import Program
from tilemm.ir.values import Scope
from tilemm.kernels.kernel import VECTOR_BYTES
from tilemm.options import Options
from tilemm.plan.estimates import BYTES_A_MICROSECOND, SHORTEST_KERNEL, microseconds
from tilemm.plan.target import Target
from tilemm.plan.tensors import Layout
from tilemm.runtime.lowered import Lowered

_CUBLAS_OVER_OURS = 0.99  # of the bare product's time, where that is long
# Ours overlaps the kernel before it. In suite `sweep`, skinny and tiny products gain that much, and others nothing.
_CUBLAS_LAUNCH, _SKINNY_UP_TO, _TINY_MICROSECONDS = 0.6, 256, 5
_FLOPS_AN_SM_MICROSECOND = 7.0e6  # of 16-bit operands
_LEAST_GAIN = 0.01  # of Inductor's time. The cost model cannot tell a smaller one from a loss.
_CONCATENATING_SLOWDOWN = 2.0  # of a kernel of Inductor's, whose loads are then masked, as in a rotary embedding
_UNALIGNED_SLOWDOWN = 3.0  # it is 4 to 7 in suite `unaligned`, since cuBLAS then does without wgmma


class Times(NamedTuple):
    ours: float
    inductors: float

    @property
    def gain(self) -> float:
        return self.inductors - self.ours

    @property
    def pays(self) -> bool:
        return self.gain > _LEAST_GAIN * self.inductors

    def __str__(self) -> str:
        return f"{self.ours:.1f} us, against Inductor's {self.inductors:.1f}"


def times_of(region: Region, ours: float, outline: Outline, target: Target, options: Options) -> Times | None:
    """`ours` is the op's time. What the region leaves to Inductor's kernels, or forces on them, is added to it."""
    products = [
        cublas_time(*(layout_of(value_of(operand)) for operand in operands_of(product)), target, options)
        for product in region.products
    ]
    if None in products:
        return None
    return Times(ours + _left(region, outline), sum(filter(None, products)) + _replaced(region, outline))


def times_of_head(
    head: Head, program: Program, gradient: Gradient | None, target: Target, options: Options
) -> Times | None:
    """Of both passes. Inductor reads the logits in each, and writes their gradient."""
    passes = [Lowered.of(gradient.forward if gradient else program, Arguments(head.inputs).layouts)]
    passes_over_the_logits = 1
    if gradient:
        backward = gradient.backward(gradient.differentiable).program
        passes.append(Lowered.of(backward, gradient.backward_inputs(passes[0].layouts)))
        passes_over_the_logits += 4 if head.logits else 2  # for returned ones, it writes and reads zeros too
    ours = [microseconds(one.chain, one.layouts, target, options) for one in passes]

    logits, x, weight = map(value_of, (head.product, *operands_of(head.product)))
    m, n, k = math.prod(shape_of(logits)[:-1]), shape_of(logits)[-1], shape_of(x)[-1]
    n += -n % VECTOR_BYTES  # as Inductor pads it

    def cublas(rows: int, columns: int, depth: int) -> float | None:
        a, b = (Layout.contiguous(shape, type_of(logits.dtype)) for shape in ((rows, depth), (depth, columns)))
        return cublas_time(a, b, target, options)

    products = [cublas(m, n, k)]
    products += [cublas(m, k, n)] if gradient and x.requires_grad else []
    products += [cublas(n, k, m)] if gradient and weight.requires_grad else []
    if None in (*ours, *products):
        return None
    reading = passes_over_the_logits * (SHORTEST_KERNEL + bytes_of(head.product) / BYTES_A_MICROSECOND)
    # Under autocast it converts each operand, and each one's gradient back.
    casts = [one for one in (x, weight) if one.dtype is not logits.dtype]
    casts += [one for one in casts if gradient and one.requires_grad]
    cast_bytes = sum(math.prod(shape_of(one)) * (one.itemsize + logits.itemsize) for one in casts)
    return Times(sum(filter(None, ours)), sum(filter(None, products)) + reading + cast_bytes / BYTES_A_MICROSECOND)


def time_after(products: Collection[Node], outline: Outline) -> float:
    """Of Inductor's kernel for all the maths that waits for these products."""
    after = {node for product in products for node in outline.anchored[product] if node not in products}
    maths = {node for node in after if tensors_of(node) and not outline.is_transparent(node)}
    read = {outline.source(arg) for node in maths for arg in node.all_input_nodes} - maths
    written = [node for node in maths if not maths.issuperset(outline.readers(node))]
    moved = sum(map(bytes_of, filter(has_example, (*read, *written))))
    return bool(maths) * SHORTEST_KERNEL + moved / BYTES_A_MICROSECOND


@lru_cache(maxsize=1024)
def cublas_time(a: Layout, b: Layout, target: Target, options: Options) -> float | None:
    scope = Scope()
    product = scope.matmul(scope.array("a", a.dtype, a.shape), scope.array("b", b.dtype, b.shape))
    lowered = Lowered.of(scope.finish([product]), [a, b])
    if (bare := microseconds(lowered.chain, lowered.layouts, target, options)) is None:
        return None
    flops = 2 * math.prod(a.shape) * b.shape[-1]
    computing = flops * a.dtype.size / 2 / (_FLOPS_AN_SM_MICROSECOND * target.sms)
    short, long = sorted((math.prod(a.shape[:-1]), b.shape[-1]))
    starts_later = short <= _SKINNY_UP_TO < long or bare < _TINY_MICROSECONDS
    aligned = _CUBLAS_OVER_OURS * bare + (_CUBLAS_LAUNCH if starts_later else 0)
    is_aligned = all(max(one.byte_strides[-2:]) % VECTOR_BYTES == 0 for one in lowered.layouts)
    return aligned if is_aligned else max(aligned, _UNALIGNED_SLOWDOWN * computing)


def _replaced(region: Region, outline: Outline) -> float:
    """Inductor's own kernels for the region's maths."""
    maths = [node for node in region.own if node not in region.products]
    if not maths:
        return 0.0
    read = [*(one for one in region.products if _goes_on(one, region, outline, own_too=True)), *_sides(region, outline)]
    written = [node for node in maths if node in region.outputs and is_stored(node, region.products, outline)]
    # A reduction that is not along the rows has a kernel of its own, and reads its argument again.
    apart = [node.args[0] for node in maths if outline.role[node] is Role.REDUCTION and not _is_along_rows(node)]
    moved = sum(map(bytes_of, (*read, *written, *map(outline.source, apart))))
    slowdown = _CONCATENATING_SLOWDOWN if any(node.target is aten.cat.default for node in maths) else 1
    return (1 + len(apart)) * SHORTEST_KERNEL + slowdown * moved / BYTES_A_MICROSECOND


def _left(region: Region, outline: Outline) -> float:
    """What Inductor then does beyond its share of those."""
    if len(region.own) == len(region.products):
        return 0.0
    read = [node for node in region.outputs if _goes_on(node, region, outline)]
    unstored = [
        node for node in _sides(region, outline) if outline.role[node] is Role.POINTWISE and _is_unstored(node, outline)
    ]
    # Those are written only for the op. Inductor's kernel would have read something of their size instead.
    moved = sum(map(bytes_of, (*read, *unstored, *unstored)))
    return (bool(read) + bool(unstored)) * SHORTEST_KERNEL + moved / BYTES_A_MICROSECOND


def _goes_on(node: Node, region: Region, outline: Outline, own_too: bool = False) -> bool:
    """Whether the kernel after the products reads it."""
    readers = [reader for reader in outline.readers(node) if own_too or reader not in region.own]
    return any(shares_a_kernel(reader, region.products, outline) for reader in readers)


def _sides(region: Region, outline: Outline) -> list[Node]:
    """The inputs that are no operands."""
    operands = {outline.source(operand) for product in region.products for operand in operands_of(product)}
    return [node for node in region.inputs if tensors_of(node) and node not in operands]


def _is_unstored(node: Node, outline: Outline) -> bool:
    """Whether all its readers wait for one anchor, so that one kernel would compute and use it."""
    anchors = {outline.anchor[reader] for reader in outline.readers(node)}
    return len(anchors) == 1 and not outline.is_read_from_memory(node)


def _is_along_rows(reduction: Node) -> bool:
    axes = reduction.args[1] if len(reduction.args) > 1 else None
    last = value_of(reduction.args[0]).ndim - 1
    return not isinstance(axes, tuple | list) or not axes or not {-1, last}.isdisjoint(axes)
