"""Predicts the microseconds of a Hopper schedule, from counts of its work and rates fitted on an H100.

tools/fit_cost_model.py fits the rates to random problems. `microseconds` uses arithmetic only, so that the fit
can run it on arrays.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from tilemm.kernels.kernel import ceil_div
from tilemm.kernels.wgmma import BLOCK_K, GROUP_ROWS, PANEL_COLUMNS, Store
from tilemm.plan.candidates import Candidate
from tilemm.plan.hopper import ENOUGH_STAGES, Cluster, boxes, operand_bytes
from tilemm.plan.problem import Tensor
from tilemm.plan.target import Target

_LINE_BYTES, _SECTOR_BYTES = 128, 32


class Work(NamedTuple):
    """A line is the 128 bytes that one row of an operand has in a k-block."""

    waves: Any  # the tiles of the busiest block
    last_wave: Any  # the share of the SMs that work in the last wave
    busy: Any  # and on average
    k_blocks: Any  # a tile
    area: Any  # of the tile
    shared_lines: Any  # that wgmma reads in a k-block
    lines_in: Any  # that arrive in a k-block
    lines_from_l2: Any  # that one block asks for
    lines_issued: Any  # by the busiest block
    lines_multicast: Any  # that arrive by multicast
    lines_outside: Any  # in the most ragged tile, beyond the matrix
    split_lines: Any  # the share of the lines that straddle two cache lines
    split_sectors: Any  # and that start inside a sector
    split_results: Any
    boxes: Any  # that the busier producer issues in a k-block
    stages: Any
    memory_bytes: Any  # the operands'
    reread_bytes: Any  # of operands that more than one cluster reads, and so both halves of L2 hold
    result_bytes: Any  # with the full-matrix inputs
    instructions: Any  # of the epilogue, an element
    direct_share: Any  # of the tile's columns, that are stored straight from registers
    row_stores: Any
    fetch_waits: Any  # the share of the fetched panels that are not prefetched
    store_waits: Any  # 1 if a warp has a single panel for its TMA stores
    one_group: Any  # 1 if a tile has one warpgroup
    ping_pong: Any
    paired: Any
    shares_a: Any
    cluster_slices: Any  # 0 if the cluster does not sum
    partials_bytes: Any  # 0 if there is no second launch


class Rates(NamedTuple):
    launch: float = 1.163
    pairing: float = 0.02462
    tensor: float = 1.444e-05
    heat: float = 0.2273
    shared: float = 0.0003696
    l2: float = 0.0007814
    issue: float = 3.369e-06
    multicast: float = 0.001191
    outside: float = 0.0003571
    split_line: float = 1.795
    split_sector: float = 2.165
    split_result: float = 0.3047
    box: float = 0.0714
    loop: float = 0.1597
    latency: float = 0.2639
    energy: float = 8.533e-05
    lone_group: float = 6.738e-05
    share_a: float = 0.002976
    block_sharpness: float = 4.626
    tail: float = 0.0006738
    read: float = 3.262e-07
    reread: float = 4.861e-08
    write: float = 3.637e-07
    sharpness: float = 3.973
    tile: float = 0.001348
    element: float = 2.068e-05
    instruction: float = 2.008e-06
    direct: float = 0.0001375
    rows: float = 0.001625
    fetch_wait: float = 5.428e-06
    store_wait: float = 9.476e-06
    slow_group: float = 0.2354
    drain: float = 0.5218
    overlap_sharpness: float = 3.131
    first_load: float = 0.002115
    cluster_sum: float = 0.195
    cluster_area: float = 0.0001356
    cluster_size: float = 0.1079
    second_launch: float = 1.212
    partials: float = 3.626e-07


RATES = Rates()


class _Loads(NamedTuple):
    arriving: int
    from_l2: float
    issued: int
    outside: int
    boxes: int
    split_lines: float
    split_sectors: float


def _loads(operand: Tensor, rows: int, tile_rows: int, box_rows: int, shared: bool) -> _Loads:
    """One operand's lines in a k-block."""
    count = ceil_div(min(rows, tile_rows), box_rows)
    own = ceil_div(count, 1 + shared)
    average = rows / ceil_div(rows, tile_rows) / (1 + shared)
    splits = _split_share(operand, _LINE_BYTES), _split_share(operand, _SECTOR_BYTES)
    return _Loads(count * box_rows, average, own * box_rows, -(rows % tile_rows) % box_rows, own, *splits)


def _split_share(tensor: Tensor, unit: int) -> float:
    """The share of its contiguous runs that do not start on a multiple of `unit` bytes."""
    pitch = max(tensor.strides[2:]) * tensor.dtype.size if min(tensor.strides[2:]) else 0
    return 1 - math.gcd(pitch, unit) / unit


def count_work(candidate: Candidate, target: Target) -> Work:
    choice, problem, traits, config = candidate
    tiling, (rows, columns) = choice.tiling, choice.cluster_tile
    down, across = ceil_div(problem.m, rows), ceil_div(problem.n, columns)
    units = problem.batches * down * across * (choice.slices if choice.through_workspace else 1)
    size = choice.cluster_size
    resident = max(1, target.sms // size)
    waves = ceil_div(units, resident)
    a_box, b_box = boxes(problem, choice, config)
    a = _loads(problem.a, problem.m, tiling.m, a_box, choice.cluster is Cluster.SHARE_A)
    b = _loads(problem.b, problem.n, tiling.n, b_box, choice.cluster is Cluster.SHARE_B)
    a_bytes, b_bytes = operand_bytes(problem)
    lines = a.from_l2 + b.from_l2
    elements = problem.batches * problem.m * problem.n
    return Work(
        waves=waves,
        last_wave=(units - (waves - 1) * resident) * size / target.sms,
        busy=units * size / waves / target.sms,
        k_blocks=ceil_div(ceil_div(problem.k, BLOCK_K), choice.slices),
        area=tiling.m * tiling.n,
        shared_lines=tiling.m // GROUP_ROWS * (GROUP_ROWS + tiling.n),
        lines_in=a.arriving + b.arriving,
        lines_from_l2=lines,
        lines_issued=a.issued + b.issued,
        lines_multicast={Cluster.SHARE_A: a.arriving, Cluster.SHARE_B: b.arriving}.get(choice.cluster, 0),
        lines_outside=a.outside + b.outside,
        split_lines=(a.from_l2 * a.split_lines + b.from_l2 * b.split_lines) / lines,
        split_sectors=(a.from_l2 * a.split_sectors + b.from_l2 * b.split_sectors) / lines,
        split_results=_split_share(problem.result, _SECTOR_BYTES),
        boxes=max(a.boxes, b.boxes),
        stages=choice.stages or min(ENOUGH_STAGES, config.stages_within(target.shared_bytes)),
        memory_bytes=a_bytes + b_bytes,
        reread_bytes=a_bytes * (1 - 2.0 ** (1 - across)) + b_bytes * (1 - 2.0 ** (1 - down)),
        result_bytes=elements * (config.result_bytes + config.fetched_bytes),
        instructions=traits.epilogue.cost,
        direct_share=1 if config.store is Store.DIRECT else tiling.n % PANEL_COLUMNS / tiling.n,
        row_stores=config.store is Store.ROWS,
        fetch_waits=config.fetched_bytes * (1 - config.fetch_slots / tiling.panels),
        store_waits=config.store is Store.TMA and config.store_slots < min(2, tiling.panels),
        one_group=tiling.ping_pong or tiling.consumers == 1,
        ping_pong=tiling.ping_pong,
        paired=choice.cluster in (Cluster.SHARE_A, Cluster.SHARE_B),
        shares_a=choice.cluster is Cluster.SHARE_A,
        cluster_slices=choice.slices * (choice.cluster is Cluster.SUM),
        partials_bytes=elements * config.result_bytes * choice.slices * choice.through_workspace,
    )


def _slowest(sharpness: float, *times: Any) -> Any:
    """A rounded maximum: things that overlap still hinder each other when their times are close."""
    return sum(time**sharpness for time in times) ** (1 / sharpness)


def microseconds(w: Work, r: Rates = RATES) -> Any:
    splitting = 1 + r.split_line * w.split_lines + r.split_sector * w.split_sectors
    k_block = _slowest(
        r.block_sharpness,
        r.tensor * w.area * (1 + r.heat * w.busy),  # a busy card lowers its clock
        r.shared * (w.shared_lines + w.lines_in),
        r.issue * w.lines_issued * splitting + r.multicast * w.lines_multicast + r.outside * w.lines_outside,
        r.box * w.boxes,
        r.l2 * w.lines_from_l2 * w.busy * splitting,
        r.loop + r.latency / (w.stages - 1),
    )
    k_block += r.energy * w.lines_from_l2 * w.busy + r.lone_group * w.one_group + r.share_a * w.shares_a
    main_loop = w.k_blocks * k_block

    element = r.element + r.instruction * w.instructions + r.direct * w.direct_share + r.rows * w.row_stores
    element += r.fetch_wait * w.fetch_waits + r.store_wait * w.store_waits
    epilogue = r.tile + w.area * element * (1 + r.slow_group * w.one_group)
    hidden = _slowest(r.overlap_sharpness, main_loop, (main_loop + epilogue) / 2)
    steady = w.ping_pong * hidden + (1 - w.ping_pong) * (main_loop + epilogue)
    thin_last_wave = 1 - r.tail * (w.busy - w.last_wave)
    compute = (w.waves - 1) * steady + main_loop * thin_last_wave

    writing = r.write * w.result_bytes * (1 + r.split_result * w.split_results)
    earlier_writing = writing * (w.waves - 1) / (w.waves - 1 + w.last_wave)
    memory = r.read * w.memory_bytes + r.reread * w.reread_bytes + earlier_writing
    ends = r.first_load * w.lines_in + epilogue + r.drain * (writing - earlier_writing)
    summing = (w.cluster_slices > 0) * (r.cluster_sum + r.cluster_area * w.area + r.cluster_size * w.cluster_slices)
    summing += (w.partials_bytes > 0) * r.second_launch + r.partials * w.partials_bytes
    return r.launch + r.pairing * w.paired + _slowest(r.sharpness, compute, memory) + ends + summing


def predict(candidate: Candidate, target: Target) -> float:
    return float(microseconds(count_work(candidate, target)))
