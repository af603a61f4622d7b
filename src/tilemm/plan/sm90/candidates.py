"""Lists the schedules with which the Hopper kernel can run a problem."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilemm.ir.dtypes import Kind
from tilemm.kernels.epilogue.generator import Role
from tilemm.kernels.kernel import ceil_div
from tilemm.kernels.sm90.config import (
    GROUP_ROWS,
    MAX_STAGES,
    MAX_SUM_REGISTERS,
    PANEL_COLUMNS,
    Products,
    Tiling,
    WgmmaConfig,
)
from tilemm.options import Config
from tilemm.plan.launch import refusal, shared_memory_limit
from tilemm.plan.problem import Problem
from tilemm.plan.sm90.launches import inbox_bytes
from tilemm.plan.sm90.schedules import Choice, Cluster, Traits
from tilemm.plan.split_k import most_slices, partials_problem
from tilemm.plan.target import Target

TILINGS = (
    *(Tiling(128, n, 2) for n in (256, 224, 192, 160, 128, 96, 64)),
    *(Tiling(256, n, 2) for n in (192, 128)),
    *(Tiling(128, n, 2, ping_pong=True) for n in (208, 192, 160, 128)),
    *(Tiling(64, n, 2, ping_pong=True) for n in (256, 128)),
    *(Tiling(64, n, 1) for n in (128, 64, 32, 16)),
)
_SWAP_UP_TO = 96  # rows
_LARGE_CLUSTER_SHARE = 0.91  # of the SMs: a cluster must fit one GPC, and their sizes differ
_INVARIANT_COLUMNS = 128
_WORKING_REGISTERS = 12  # addresses and loop state, beside the sums and the epilogue's values


class Candidate(NamedTuple):
    choice: Choice
    problem: Problem  # as the main kernel sees it, but for the slices of K
    traits: Traits
    config: WgmmaConfig


def candidates(problem: Problem, target: Target, pinned: Config, batch_invariant: bool) -> list[Candidate]:
    """Never empty: a pinned tile that cannot run is refused."""
    # A batch-invariant reduction must cut a row into the same parts whatever M is.
    fixed_parts = batch_invariant and bool(problem.mergings)
    tilings = _tilings_of(pinned, target, problem.method.line) if pinned.tile else TILINGS
    if fixed_parts and not pinned.tile:
        tilings = [tiling for tiling in tilings if tiling.n == _INVARIANT_COLUMNS]
    may_split = not batch_invariant and not problem.fixed_order
    may_swap = (
        problem.m <= _SWAP_UP_TO and problem.m < problem.n and not (pinned.tile or fixed_parts or problem.interleaved)
    )

    found: list[Candidate] = []
    limit = None
    for seen, swap, through_workspace in _forms(problem, may_swap, may_split):
        traits, workspace_slices = Traits.of(seen), most_slices(problem) if through_workspace else 0
        for tiling in tilings:
            config = traits.config(tiling, target, pinned.stages)
            if broken := _broken_limit(config, target, pinned):
                limit = limit if pinned.tile and limit else broken  # of the pinned tile, or else of the smallest
            elif pinned.tile or not _is_wasteful(config, seen, swap, fixed_parts):
                for cluster, slices in _clusters(seen, config, target, workspace_slices, may_split):
                    choice = Choice(tiling, swap, cluster, slices, pinned.stages)
                    if config.fixed_bytes + inbox_bytes(choice, config) <= target.shared_bytes:
                        found.append(Candidate(choice, seen, traits, config))
    if not found:
        raise refusal(pinned, "wgmma", target, limit or "no tile suits it")
    spare = [min(0, _spare_registers(candidate.config, candidate.traits)) for candidate in found]
    best = max(spare)
    return [candidate for candidate, count in zip(found, spare, strict=True) if count == best or pinned.tile]


def _forms(problem: Problem, may_swap: bool, may_split: bool) -> Iterator[tuple[Problem, bool, bool]]:
    """Each problem that the main kernel could run, with whether it is swapped, and whether it writes partial sums."""
    forms = [(problem, False)]
    if may_split and most_slices(problem) > 1:
        forms.append((partials_problem(problem, 1), True))
    yield from ((seen, False, through_workspace) for seen, through_workspace in forms)
    if may_swap:
        yield from ((seen.transposed(), True, through_workspace) for seen, through_workspace in forms)


def _tilings_of(pinned: Config, target: Target, line: int) -> Sequence[Tiling]:
    assert pinned.tile
    m, n, k = pinned.tile
    if m not in (64, 128, 192, 256) or n % 8 or n > 256 or k != line:
        limit = f"its tile's M must be 64, 128, 192 or 256, its N a multiple of 8 up to 256, and its K {line} here"
        raise refusal(pinned, "wgmma", target, limit)
    return [Tiling(m, n, 1 if m % (2 * GROUP_ROWS) else 2), Tiling(m, n, 2, ping_pong=True)]


def _broken_limit(config: WgmmaConfig, target: Target, pinned: Config) -> str | None:
    tiling = config.tiling
    if config.loop_registers > MAX_SUM_REGISTERS:
        return f"a thread's sums would take {config.loop_registers} registers, and it has {MAX_SUM_REGISTERS} for them"
    if tiling.ping_pong and config.method.promotes:
        return "these types need both consumers at each tile"
    if config.method.a.kind is Kind.INTEGER and config.loop_n > 32 and config.loop_n % 16:
        return f"its tile's N must be a multiple of {16 * config.products.loops} for integers"
    if config.tile_n % 8:
        return "its tile's N must be a multiple of 16 where two products share it"
    if not config.b_k_major and config.loop_n % 32:
        return f"its tile's N must be a multiple of {32 * config.products.loops} where B is not contiguous along K"
    if pinned.stages and not 2 <= pinned.stages <= MAX_STAGES:
        return f"it needs from 2 to {MAX_STAGES} stages"
    stages = pinned.stages or (2 if pinned.tile else 3)
    return shared_memory_limit(config.fixed_bytes + stages * config.stage_bytes, target)


def _spare_registers(config: WgmmaConfig, traits: Traits) -> int:
    """An estimate, on the safe side. Below zero the epilogue would spill."""
    tiling, epilogue, panels = config.tiling, traits.epilogue, ceil_div(config.tile_n, PANEL_COLUMNS)
    if config.sum_registers <= 32:
        return 0
    registers = config.sum_registers + _WORKING_REGISTERS
    widened = 96 if config.method.sum_type.size < 8 else 32
    registers += sum({4: 32, 8: widened}.get(output.dtype.size, 16) for output in epilogue.formula.outputs)
    registers += 24 * epilogue.registers(Role.ELEMENT) + 14 * epilogue.registers(Role.FETCHED)
    registers += 96 * epilogue.outlined + epilogue.cost // 4 + 16 * (config.products is Products.INTERLEAVED)
    for reducer in epilogue.reductions:
        registers += (2 * tiling.strips + 1 if reducer.across else 20) * reducer.state_bytes // 4
    held = 2 * tiling.strips * epilogue.registers(Role.ROW) + 2 * panels * epilogue.registers(Role.COLUMN)
    in_main_loop = config.loop_registers + 2 * _WORKING_REGISTERS + held if config.method.promotes else 0
    return config.registers - max(registers + held, in_main_loop)


def _is_wasteful(config: WgmmaConfig, problem: Problem, swap: bool, fixed_n: bool) -> bool:
    """Whether a tile of half the size would do as well. The smallest ones are always kept."""
    m, n = config.tiling.m, config.tile_n
    if swap and not problem.n <= n <= _SWAP_UP_TO:
        return True
    return (m > 64 and m >= 2 * problem.m) or (n > 32 and n >= 2 * problem.n and not fixed_n)


def _clusters(
    problem: Problem, config: WgmmaConfig, target: Target, workspace_slices: int, may_split: bool
) -> Iterator[tuple[Cluster, int]]:
    """`workspace_slices` is the most that fit, or 0 if the problem does not go through the workspace."""
    tiling = config.tiling
    down, across = ceil_div(problem.m, tiling.m), ceil_div(problem.n, config.tile_n)
    pairings = [Cluster.NONE]
    pairings += [Cluster.SHARE_B] * (down > 1) + [Cluster.SHARE_A] * (across > 1)
    k_blocks = ceil_div(problem.k, config.method.line)
    room = target.sms / (problem.batches * down * across)  # how many slices would run at once

    if config.method.planes > 1 and room < 2 and len(pairings) > 1:
        pairings.remove(Cluster.NONE)  # L2 is the limit for planes of bytes, and the cost model was not fitted to them

    if workspace_slices:
        slices = min(int(room), k_blocks // 4, workspace_slices)
        if slices > 1 and not tiling.ping_pong:
            yield from ((cluster, slices) for cluster in pairings)
        return
    yield from ((cluster, 1) for cluster in pairings)
    if tiling.sums_in_cluster and may_split and config.products.loops == 1:
        for slices in (2, 4, 8):
            if slices <= min(room * (_LARGE_CLUSTER_SHARE if slices > 2 else 1), k_blocks // 2):
                yield Cluster.SUM, slices
