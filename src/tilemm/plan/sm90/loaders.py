"""Fills in the parameters of the Hopper kernel's loaders."""

from __future__ import annotations

from tilemm.kernels.common.params import Divisor
from tilemm.kernels.kernel import round_up
from tilemm.kernels.quantized.params import CodingParams
from tilemm.kernels.sm90.config import WgmmaConfig
from tilemm.kernels.sm90.params import (
    CodedLoaderParams,
    GatheringLoaderParams,
    JoinedLoaderParams,
    TmaLoaderParams,
)
from tilemm.kernels.sm90.params import Multicast as MulticastParams
from tilemm.kernels.structs import Struct
from tilemm.plan.codings import coding_params
from tilemm.plan.groups import lines_of
from tilemm.plan.parameters import address_of, batch_moves
from tilemm.plan.problem import Problem
from tilemm.plan.sm90 import traffic
from tilemm.plan.sm90.grids import Grid
from tilemm.plan.sm90.schedules import Schedule
from tilemm.plan.sm90.tensor_maps import b_array_rows


def multicast_params(schedule: Schedule, config: WgmmaConfig) -> MulticastParams:
    size, down = schedule.multicast.size, schedule.multicast.b_sharers
    return MulticastParams(size - 1, down - 1, size - down, (schedule.width or config.tile_n) // down)


def loader_params(
    problem: Problem,
    schedule: Schedule,
    config: WgmmaConfig,
    box_rows: tuple[int, int],
    grid: Grid,
) -> tuple[Struct, Struct]:
    sizes, ranks = traffic.operand_bytes(problem), multicast_params(schedule, config)
    one_wave = grid.waves == 1
    blocks_ahead = traffic.blocks_ahead(problem, grid.tile_blocks) if one_wave and grid.starts_early else 0
    clears = config.clears_edges and not one_wave  # only a launch that lasts meets the power limit

    def loader(side: int, sharers: int, tile_rows: int) -> Struct:
        if side == problem.gathered_side:
            return _gathering_loader(problem)
        products = problem.products * (2 if len(problem.products) == 1 else 1)
        tensors = ((product.a, product.b)[side] for product in products)
        rows = (problem.m, problem.b_rows)[side]
        params = TmaLoaderParams(
            moves=list(map(batch_moves, tensors)),
            box_rows=Divisor.of(box_rows[side]),
            tile_rows=tile_rows,
            sharers=sharers,
            receivers=sum(1 << rank for rank in range(sharers + 1) if not rank & ~sharers),
            # When all tiles run at once, each part of an operand is needed for one moment only.
            evict_first=one_wave and sizes[side] > traffic.STAYS_IN_L2,
            blocks_ahead=blocks_ahead,
            cleared_rows=round_up(tile_rows, box_rows[side]) if clears and rows > tile_rows else 0,
        )
        if config.method.codings[side]:
            return CodedLoaderParams(params, codings_of(problem, side))
        return JoinedLoaderParams(params, problem.k_blocks) if problem.joined else params

    return loader(0, ranks.across, config.tiling.m), loader(1, ranks.down, schedule.width or b_array_rows(config))


def _gathering_loader(problem: Problem) -> Struct:
    gather = problem.gather
    assert gather.indices.indexed
    table, _, _, length = lines_of(problem, (problem.a, problem.b)[gather.side])
    indices, stride = address_of(gather.indices), gather.indices.indexed[1]
    return GatheringLoaderParams(address_of(table), indices, stride, table.row_stride, gather.lines, length)


def codings_of(problem: Problem, side: int) -> list[CodingParams]:
    pairs = zip(problem.operands(side), problem.products, strict=True)
    return [coding_params(operand, (problem.m, problem.n)[side], product.k) for operand, product in pairs]
