"""Predicts the microseconds of Hopper schedules.

A formula gives the time from the counted work and the hardware's rates. One small layer of tanh units then
corrects it by a bounded factor, for what the formula misses, which is mostly how L2 treats each pattern of
sharing. tools/fit_cost_model.py fits both to random problems on an H100, and writes cost_model.json.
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
from tilemm.plan.sm90 import decoding_cost
from tilemm.plan.sm90.candidates import Candidate
from tilemm.plan.sm90.schedules import Multicast
from tilemm.plan.sm90.work import Work, count_work
from tilemm.plan.target import Target

MODEL_FILE = Path(__file__).with_name("cost_model.json")
LARGEST_CORRECTION = 0.25  # of the time's logarithm
# A launch of so many microseconds is longer than any that was fitted. It meets the card's power limit, so of two
# schedules that are nearly as fast, the one that moves less data wins.
_POWER_LIMITED, _ENERGY_OF_A_LINE = 3000, 2.0
# Measured on the products of suite `experts`. Multicast saves less where tiles end unevenly, unless a cluster's tiles
# have the same rows, and are so large that power is the limit. A loader that gathers with the fewest registers
# waits for each copy's address in turn.
_RAGGED_MULTICAST, _SAME_ROWS, _STARVED_GATHER = 1.08, 1.02, 1.25
_TRUST_IN_A_TRIANGLE = 0.2  # of the correction, which has seen none


class Rates(NamedTuple):
    """In microseconds for one unit of work, but for the factors and sharpnesses."""

    launch: float
    tensor: float
    heat: float
    shared: float
    l2: float
    multicast: float
    straddling_line: float
    straddling_sector: float
    box: float
    loop: float
    latency: float
    energy: float
    block_sharpness: float
    element: float
    instruction: float
    direct: float
    fetch_wait: float
    lone_group: float
    overlap_sharpness: float
    read: float
    reread: float
    write: float
    straddling_result: float
    memory_sharpness: float
    first_load: float
    drain: float
    cluster_sum: float
    cluster_area: float
    cluster_size: float
    second_launch: float
    partials: float


def _slowest(sharpness: float, *times: Any) -> Any:
    """A rounded maximum: things that overlap still hinder each other when their times are close."""
    return (np.array(times) ** sharpness).sum(axis=0) ** (1 / sharpness)


def formula(w: Work, r: Rates) -> Any:
    area = w.tile_m * w.tile_n
    l2_lines = w.lines_from_l2 * w.busy
    k_block = r.energy * l2_lines + _slowest(
        r.block_sharpness,
        r.tensor * area * (1 + r.heat * w.busy),  # a busy card lowers its clock
        r.shared * (w.shared_lines + w.lines_in),
        r.l2 * l2_lines * (1 + r.straddling_line * w.straddling_lines + r.straddling_sector * w.straddling_sectors),
        r.multicast * w.lines_multicast,
        r.box * w.boxes,
        r.loop + r.latency / (w.stages - 1),
    )
    main_loop = w.k_blocks * k_block

    element = r.element + r.instruction * w.instructions + r.direct * w.direct_share + r.fetch_wait * w.fetch_waits
    epilogue = area * element * (1 + r.lone_group * w.one_group)
    overlapped = _slowest(r.overlap_sharpness, main_loop, (main_loop + epilogue) / 2)
    compute = (w.waves - 1) * np.where(w.ping_pong, overlapped, main_loop + epilogue) + main_loop

    # Only the results of earlier waves are written while operands are still being read.
    writing = r.write * w.result_megabytes * (1 + r.straddling_result * w.straddling_results)
    earlier_writing = writing * (w.waves - 1) / (w.waves - 1 + w.last_wave)
    memory = r.read * (w.a_megabytes + w.b_megabytes) + r.reread * w.reread_megabytes + earlier_writing

    ends = r.launch + r.first_load * w.lines_in + epilogue + r.drain * (writing - earlier_writing)
    summing = np.where(w.cluster_splits, r.cluster_sum + r.cluster_area * area + r.cluster_size * w.cluster_splits, 0)
    summing += np.where(w.partial_megabytes, r.second_launch + r.partials * w.partial_megabytes, 0)
    return _slowest(r.memory_sharpness, compute, memory) + ends + summing


def features(counts: NDArray[Any], lowest: NDArray[Any], highest: NDArray[Any]) -> NDArray[Any]:
    """The correction's inputs, from -1 to 1 over the range that was fitted. It never extrapolates."""
    return np.asarray(np.clip((np.log1p(counts) - lowest) / (highest - lowest), 0, 1) * 2 - 1)


@cache
def fitted() -> tuple[Rates, dict[str, NDArray[Any]]]:
    stored = json.loads(MODEL_FILE.read_text(encoding="utf-8"))
    return Rates(**stored["rates"]), {name: np.array(values) for name, values in stored["correction"].items()}


def predict(candidates: Sequence[Candidate], target: Target) -> NDArray[Any]:
    """For all of a problem's candidates."""
    if candidates[0].config.decoded:
        return np.array([decoding_cost.microseconds(candidate, target) for candidate in candidates])
    times, work = _times(candidates, target)
    if times.min() < _POWER_LIMITED:
        return times
    lines = work.shared_lines + work.lines_in + work.lines_from_l2
    return np.asarray(times * (1 + _ENERGY_OF_A_LINE * lines / (work.tile_m * work.tile_n)))


def predict_some(candidates: Sequence[Candidate], target: Target) -> NDArray[Any] | None:
    """The same for only some of them. None if the others are needed, to tell whether the power limit applies."""
    if candidates[0].config.decoded:
        return predict(candidates, target)
    times, _ = _times(candidates, target)
    return times if times.min() < _POWER_LIMITED else None


def _times(candidates: Sequence[Candidate], target: Target) -> tuple[NDArray[Any], Work]:
    numbers = itertools.chain.from_iterable(count_work(candidates, target))
    counts = np.fromiter(numbers, float).reshape(len(candidates), -1)
    rates, layer = fitted()
    # Plain sums, not BLAS: its threads must not be able to change a choice, and with it a result's bits.
    inputs = features(counts, layer["lowest"], layer["highest"])
    units = np.tanh(np.einsum("ci,ui->cu", inputs, layer["weights"], optimize=False) + layer["biases"])
    correction = LARGEST_CORRECTION * np.tanh((units * layer["outputs"]).sum(axis=1))
    correction *= [_TRUST_IN_A_TRIANGLE if candidate.config.triangular else 1 for candidate in candidates]
    work = Work(*counts.T)
    return np.asarray(formula(work, rates) * np.exp(correction) * list(map(_slowdown_in_groups, candidates))), work


def _slowdown_in_groups(candidate: Candidate) -> float:
    """The model was fitted to dense products."""
    config, multicast = candidate.config, candidate.schedule.multicast
    if config.ragged is Ragged.NONE:
        return 1.0
    is_starved = config.gathered_side is not None and config.producers_have_the_least
    has_same_rows = multicast is Multicast.A and config.ragged is Ragged.ROWS
    is_hot = config.tiling.ping_pong and config.producers_have_the_least
    sharing = 1 if multicast is Multicast.NONE else _SAME_ROWS if has_same_rows and is_hot else _RAGGED_MULTICAST
    return sharing * (_STARVED_GATHER if is_starved else 1)
