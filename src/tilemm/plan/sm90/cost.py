"""Predicts the microseconds of Hopper schedules, from the work that they do and the card's own figures.

What happens inside an SM or in L2 counts clocks, and what goes to memory counts shares of its bandwidth. So the rates
are those of the design, and hold on any card that has it. tools/fit_cost_model.py fits them, and writes rates.json.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilemm.fusion.chain import Ragged
from tilemm.kernels.common.methods import LINE_BYTES
from tilemm.plan.sm90 import decoding_cost, grouped_cost
from tilemm.plan.sm90.candidates import Candidate
from tilemm.plan.sm90.work import Work, count_work
from tilemm.plan.target import Target

RATES_FILE = Path(__file__).with_name("rates.json")
_SUMS_A_CLOCK = 32  # that an SM's tensor cores advance by a k-block
_WORTH_COMPILING = 1.002  # a trimmed tile's kernel takes twice as long, so the other wins a tie
# The timings are of short bursts, in which multicast often ties. Under a lasting load the card runs at its power limit,
# so a long launch breaks the tie for the schedule that asks less of L2.
_UNSHARED_LOADS, _LONG_MICROSECONDS, _DEEP_BLOCKS = 1.01, 50, 4


class Rates(NamedTuple):
    # Clocks of a k-block, for the limits that compete in it
    tensor: float  # for each clock of the tensor cores at their peak
    cooperative: float  # as a share more than with ping-pong
    promotion: float  # a sum
    shared_read: float  # a line
    shared_write: float
    l2: float  # a line, of all the SMs together
    neighbours_line: float  # here and in the next, as shares of that
    next_clusters_line: float
    alike_line: float  # here and in the next, how readily a GPC merges such requests
    clusters_alike_line: float
    zone_line: float  # here and in the next, as shares of a request, for a launch in zones
    zone_half_line: float
    zone_merging: float  # its requests fall as this power of the share that is distinct
    crossing_line: float  # from one half of L2 to the other, as a share of a request
    half_line: float  # here and in the next two, as shares more
    straddling_line: float
    straddling_sector: float
    crowding: float  # as so many more blocks, for each split in a cluster
    arrival: float  # a line, into one SM
    line_outside: float
    column_outside: float
    box: float
    turn: float  # of the loop
    multicast_turn: float
    stall: float  # as a share more with one stage in flight. It falls with the square of their number.
    multicast_stall: float  # the same, for waiting on the cluster's slowest block
    block_sharpness: float
    # Energy, as the clocks in which the card's power limit allows it, on all the SMs together
    tensor_energy: float
    l2_energy: float
    arrival_energy: float
    memory_energy: float  # a byte
    idle_sms: float  # the limit falls as this power of the share of the SMs that work
    power_sharpness: float
    # Clocks of the epilogue, for an element
    instruction: float
    stored_byte: float
    direct_store: float
    fetch_wait: float
    transposing: float
    lone_group: float  # as a share, where no second warpgroup hides the latencies
    tile_stored_directly: float  # for a whole tile
    overlap_sharpness: float
    # Memory, as times that of a byte at its peak bandwidth
    read: float
    reread: float  # unless neighbours ask together
    contention: float  # as a share more, if every SM asks for the same line
    look_ahead: float  # the share of that reading which is hidden
    workspace_read: float  # here and in the next, as shares more: memory is idle between the launches
    shared_wave_read: float
    write: float
    straddling_result: float
    uneven_ports: float
    idle_ports: float
    memory_sharpness: float
    # Clocks of a launch
    launch: float
    set_up: float  # unless that happens under the launch before
    zone_start: float  # in place of that, once the device is idle
    first_line: float
    first_contended_line: float
    first_alike_line: float
    cluster_sum: float
    cluster_sum_element: float
    cluster_sum_split: float
    second_launch: float
    partial_byte: float
    shared_wave: float
    piece_element: float


def _slowest(sharpness: float, *times: Any) -> Any:
    """A rounded maximum: things that overlap still hinder each other when their times are close."""
    return sum((time**sharpness for time in times), start=1) ** (1 / sharpness)  # from 0 it would have no gradient


def _requests(w: Work, r: Rates) -> Any:
    """A block's, in a k-block, that reach L2. Its GPC merges the others on the way."""
    alone = w.lines_from_l2 - w.neighbours_lines - w.next_clusters_lines
    asked = alone + r.neighbours_line * w.neighbours_lines + r.next_clusters_line * w.next_clusters_lines
    merging = np.where(w.sharers > 1, r.clusters_alike_line, r.alike_line) * w.alike_lines / w.lines_from_l2
    in_a_zone = r.zone_line * w.lines_from_l2 * w.distinct_lines**r.zone_merging + r.zone_half_line * w.half_lines
    return np.where(w.in_zones, in_a_zone, asked * np.exp(-merging) + r.half_line * w.half_lines)


def _k_block(w: Work, r: Rates, blocks: Any) -> Any:
    """Its clocks, while so many blocks work."""
    straddling = 1 + r.straddling_line * w.straddling_lines + r.straddling_sector * w.straddling_sectors
    requests = _requests(w, r) * straddling
    crossings = r.crossing_line * w.reread / LINE_BYTES / _all_k_blocks(w)
    tensor = r.tensor * (1 + r.cooperative * (1 - w.ping_pong))
    crowding = r.crowding * np.maximum(w.cluster_splits - 2, 0)  # a cluster lies in one GPC, and shares its way to L2
    stalls = (r.stall + r.multicast_stall * (w.sharers > 1)) / (w.stages - 1) ** 2
    return (1 + stalls) * _slowest(
        r.block_sharpness,
        tensor * w.steps * w.tile_m * w.tile_n / _SUMS_A_CLOCK + r.promotion * w.promoted / w.groups,
        r.shared_read * w.steps * w.shared_lines + r.shared_write * w.lines_in,
        r.l2 * (requests * (blocks + crowding) + crossings * blocks),
        r.arrival * w.lines_in * straddling + r.line_outside * w.lines_outside + r.column_outside * w.columns_outside,
        r.turn + r.box * w.boxes + r.multicast_turn * (w.sharers > 1),
    )


def _epilogue(w: Work, r: Rates) -> Any:
    element = r.instruction * w.instructions + r.stored_byte * w.stored_bytes
    element += r.direct_store * w.direct_stores + r.fetch_wait * w.fetch_waits + r.transposing * w.transposes
    tile = r.tile_stored_directly * (w.direct_stores >= 1)
    return tile + w.tile_m * w.tile_n * element * (1 + r.lone_group * (w.groups == 1))


def _all_k_blocks(w: Work) -> Any:
    return (w.waves - 1) * w.blocks * w.k_blocks + w.last_blocks * w.last_k_blocks


def _power_limit(w: Work, r: Rates, target: Target) -> Any:
    """The clocks that the launch's energy needs."""
    tensor = r.tensor_energy * w.steps * w.tile_m * w.tile_n / _SUMS_A_CLOCK
    k_block = tensor + r.l2_energy * w.lines_from_l2 + r.arrival_energy * w.lines_in
    energy = _all_k_blocks(w) * k_block + r.memory_energy * (w.operands + w.evicted + w.results)
    return energy * (w.blocks / target.sms) ** r.idle_sms


def _ends(w: Work, r: Rates) -> Any:
    """The clocks before the first k-block, and those that add the parts of K."""
    area = w.tile_m * w.tile_n
    set_up = r.set_up * (1 - w.fits_twice * (w.partial_bytes == 0))
    start = r.launch + np.where(w.in_zones, r.zone_start, set_up)
    start += r.first_line * w.lines_in + r.first_contended_line * w.next_clusters_lines
    start += r.first_alike_line * w.alike_lines
    in_cluster = r.cluster_sum + r.cluster_sum_element * area + r.cluster_sum_split * w.cluster_splits
    second_launch = r.second_launch + r.partial_byte * w.partial_bytes
    pieces = r.shared_wave + r.piece_element * area * (1 + w.pieces)
    return start + in_cluster * (w.cluster_splits > 0) + second_launch * (w.partial_bytes > 0) + pieces * (w.pieces > 0)


def _reading(w: Work, r: Rates, target: Target) -> Any:
    """As so many bytes at the peak bandwidth."""
    merged = w.neighbours_lines / w.lines_from_l2
    moved = r.read * (w.operands + w.evicted) + r.reread * (1 - merged) * w.reread
    hindrance = r.contention * w.readers / target.sms
    hindrance += r.workspace_read * (w.partial_bytes > 0) + r.shared_wave_read * (w.pieces > 0)
    return moved * (1 + hindrance) * np.exp(-r.look_ahead * w.looked_ahead)


def formula(w: Work, r: Rates, target: Target) -> Any:
    """The last wave cannot use the bandwidth that the earlier ones leave, so each has its own limits."""
    main_loop, epilogue = w.k_blocks * _k_block(w, r, w.blocks), _epilogue(w, r)
    a_tile = np.where(
        w.ping_pong, _slowest(r.overlap_sharpness, main_loop, (main_loop + epilogue) / 2), main_loop + epilogue
    )

    a_byte = target.megahertz / (1e3 * target.gigabytes_a_second)
    reading = _reading(w, r, target) * a_byte
    writing = r.write * w.results * (1 + r.straddling_result * w.straddling_results) * a_byte
    last = w.last_blocks * w.last_k_blocks / _all_k_blocks(w)
    # Two SMs share a port. Where only some ports serve two blocks, those fall behind.
    unevenness = np.where(2 * w.last_blocks > target.sms, 2 - 2 * w.last_blocks / target.sms, 0)
    last_reading = last * reading * (1 + r.uneven_ports * unevenness + r.idle_ports * (1 - w.last_blocks / target.sms))

    clocks = _slowest(r.memory_sharpness, (w.waves - 1) * a_tile, (1 - last) * (reading + writing))
    clocks += _slowest(r.memory_sharpness, w.last_k_blocks * _k_block(w, r, w.last_blocks), last_reading)
    clocks += epilogue + _ends(w, r)
    return _slowest(r.power_sharpness, clocks, _power_limit(w, r, target)) / target.megahertz


@cache
def fitted_rates() -> Rates:
    return Rates(**json.loads(RATES_FILE.read_text(encoding="utf-8")))


def as_arrays(counted: Sequence[Work]) -> Work:
    return Work(*np.fromiter(itertools.chain.from_iterable(counted), float).reshape(len(counted), -1).T)


def predict(candidates: Sequence[Candidate], target: Target) -> NDArray[Any]:
    if candidates[0].config.decoded:
        return np.array([decoding_cost.microseconds(candidate, target) for candidate in candidates])
    work = as_arrays(count_work(candidates, target))
    factors: Any = 1
    if candidates[0].config.ragged is not Ragged.NONE:
        work, factors = grouped_cost.adapted(work, candidates)
    times = formula(work, fitted_rates(), target)
    is_long = (work.waves > 1) & (work.k_blocks >= _DEEP_BLOCKS) & (times > _LONG_MICROSECONDS)
    times *= np.where(is_long & (work.sharers == 1), _UNSHARED_LOADS, 1) * _WORTH_COMPILING**work.transposes
    return np.asarray(times * factors)
