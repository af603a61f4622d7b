"""Gives a Chain one more leading axis, for vmap. A batch that shares its weights then folds into M as any other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilemm.fusion.chain import Buffer, Chain, Fusion, Maths
from tilemm.fusion.views import BLOCKS, INDEXED, Access, Run, along


def with_batch(chain: Chain, size: int, batched: Sequence[bool]) -> Chain:
    """`batched` tells which arrays have the new axis. All results and temporaries do."""

    def shifted(axis: int | None) -> int | None:
        return None if axis is None else axis + 1

    def moved(run: Run) -> Run:
        return run if run.axis in (INDEXED, BLOCKS) else run._replace(axis=run.axis + 1)

    def access(old: Access) -> Access:
        has_axis = old.buffer is not None and (old.buffer >= chain.arrays or batched[old.buffer])
        view = (walk._replace(runs=tuple(map(moved, walk.runs))) for walk in old.view)
        return old._replace(view=(along(0, size), *view) if has_axis else tuple(view))

    def maths(old: Maths) -> Maths:
        return old._replace(inputs=tuple(map(access, old.inputs)), outputs=tuple(map(access, old.outputs)))

    def fusion(old: Fusion) -> Fusion:
        products = tuple(
            p.with_accesses(access)._replace(
                row_axis=shifted(p.row_axis), column_axis=shifted(p.column_axis), group_axis=shifted(p.group_axis)
            )
            for p in old.products
        )
        finishes = tuple(
            f._replace(axes=tuple(axis + 1 for axis in f.axes), maths=maths(f.maths)) for f in old.finishes
        )
        shape = size, *old.shape
        return replace(old, shape=shape, products=products, maths=maths(old.maths), finishes=finishes, only_if=None)

    def buffers(old: tuple[Buffer, ...]) -> tuple[Buffer, ...]:
        return tuple(buffer._replace(shape=(size, *buffer.shape)) for buffer in old)

    fusions = tuple(map(fusion, chain.fusions)) if size else ()
    lodgings = tuple(one._replace(start=size * one.start) for one in chain.lodgings)
    return replace(
        chain,
        lodgings=lodgings,
        results=buffers(chain.results),
        temporaries=buffers(chain.temporaries),
        fusions=fusions,
    )
