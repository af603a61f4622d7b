"""Gives a Chain one more leading axis, for vmap. A batch that shares its weights then folds into M as any other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilemm.fusion.chain import Buffer, Chain, Fusion, TileProduct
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

    def product(old: TileProduct) -> TileProduct:
        return old._replace(
            row_axis=shifted(old.row_axis), column_axis=shifted(old.column_axis), group_axis=shifted(old.group_axis)
        )

    def fusion(old: Fusion) -> Fusion:
        own = replace(old, only_if=None).with_accesses(access)
        finishes = tuple(finish._replace(axes=tuple(axis + 1 for axis in finish.axes)) for finish in own.finishes)
        return replace(own, shape=(size, *old.shape), products=tuple(map(product, own.products)), finishes=finishes)

    def buffers(old: tuple[Buffer, ...]) -> tuple[Buffer, ...]:
        return tuple(buffer._replace(shape=(size, *buffer.shape)) for buffer in old)

    fusions = tuple(map(fusion, chain.fusions)) if size else ()
    aliases = tuple(one._replace(start=size * one.start) for one in chain.aliases)
    return replace(
        chain,
        aliases=aliases,
        results=buffers(chain.results),
        temporaries=buffers(chain.temporaries),
        fusions=fusions,
    )
