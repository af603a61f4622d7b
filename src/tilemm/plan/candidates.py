"""Lists the schedules with which the Hopper kernel can run a problem."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilemm.kernels.epilogue import Role
from tilemm.kernels.kernel import ceil_div
from tilemm.kernels.wgmma import BLOCK_K, GROUP_ROWS, MAX_STAGES, MAX_SUMS, PANEL_COLUMNS, Tiling, WgmmaConfig
from tilemm.plan.hopper import Choice, Cluster, Traits, inbox_bytes, partials_problem, partials_strides
from tilemm.plan.launch import refusal, shared_memory_limit
from tilemm.plan.options import Config
from tilemm.plan.problem import Problem, Tensor
from tilemm.plan.target import Target
from tilemm.program.dtypes import FLOAT32

TILINGS = (
    *(Tiling(128, n, 2) for n in (256, 224, 192, 160, 128, 96, 64)),
    *(Tiling(256, n, 2) for n in (192, 128)),
    *(Tiling(128, n, 2, ping_pong=True) for n in (208, 192, 160, 128)),
    *(Tiling(64, n, 2, ping_pong=True) for n in (256, 128)),
    *(Tiling(64, n, 1) for n in (128, 64, 32, 16)),
)
MAX_PARTIALS_BYTES = 48 << 20
_SWAP_UP_TO = 96  # rows
_LARGE_CLUSTER_SHARE = 0.91  # of the SMs: a cluster must fit one GPC, and their sizes differ
_WORKING_REGISTERS = 12  # addresses and loop state, beside the sums and the epilogue's values


class Candidate(NamedTuple):
    choice: Choice
    problem: Problem  # as the main kernel sees it, but for the slices of K
    traits: Traits
    config: WgmmaConfig


def candidates(problem: Problem, target: Target, pinned: Config, batch_invariant: bool) -> list[Candidate]:
    """Never empty: a pinned tile that cannot run is refused."""
    tilings = _tilings_of(pinned, target) if pinned.tile else TILINGS
    found: list[Candidate] = []
    limit = None
    for swap in (False, True) if problem.m <= _SWAP_UP_TO and problem.m < problem.n and not pinned.tile else (False,):
        for through_workspace in (False, True) if problem.batch[0] == 1 and not batch_invariant else (False,):
            seen = problem
            if through_workspace:
                seen = partials_problem(problem, 1, Tensor(0, FLOAT32, 0, partials_strides(problem)))
            seen = seen.transposed() if swap else seen
            traits = Traits.of(seen)
            for tiling in tilings:
                config = traits.config(tiling, target, pinned.stages)
                if broken := _broken_limit(config, traits, target, pinned):
                    limit = limit or broken
                elif pinned.tile or not _is_wasteful(tiling, seen, swap):
                    for cluster, slices in _clusters(seen, tiling, target, through_workspace, batch_invariant):
                        choice = Choice(tiling, swap, cluster, slices, pinned.stages)
                        if config.fixed_bytes + inbox_bytes(choice) <= target.shared_bytes:
                            found.append(Candidate(choice, seen, traits, config))
    if not found:
        raise refusal(pinned, "wgmma", target, limit or "no tile suits it")
    return found


def _tilings_of(pinned: Config, target: Target) -> Sequence[Tiling]:
    assert pinned.tile
    m, n, k = pinned.tile
    if m not in (64, 128, 192, 256) or n % 8 or n > 256 or k != BLOCK_K:
        limit = f"its tile's M must be 64, 128, 192 or 256, its N a multiple of 8 up to 256, and its K {BLOCK_K}"
        raise refusal(pinned, "wgmma", target, limit)
    return [Tiling(m, n, 1 if m % (2 * GROUP_ROWS) else 2), Tiling(m, n, 2, ping_pong=True)]


def _broken_limit(config: WgmmaConfig, traits: Traits, target: Target, pinned: Config) -> str | None:
    tiling, epilogue = config.tiling, traits.epilogue
    if tiling.sums > MAX_SUMS:
        return f"a thread would hold {tiling.sums} sums, and it has registers for {MAX_SUMS}"
    if not config.b_k_major and tiling.n % 32:
        return "its tile's N must be a multiple of 32 where B is not contiguous along K"
    if pinned.stages and not 2 <= pinned.stages <= MAX_STAGES:
        return f"it needs from 2 to {MAX_STAGES} stages"
    if not pinned.tile and tiling.sums > 32:
        registers = tiling.sums + _WORKING_REGISTERS + {4: 32, 8: 96}.get(epilogue.formula.result.size, 16)
        registers += 2 * tiling.strips * epilogue.registers(Role.ROW)
        registers += 2 * ceil_div(tiling.n, PANEL_COLUMNS) * epilogue.registers(Role.COLUMN)
        registers += 24 * epilogue.registers(Role.ELEMENT) + 12 * epilogue.registers(Role.FETCHED)
        registers += 96 * epilogue.outlined + epilogue.cost // 4
        if registers > tiling.registers:
            return "this function's inputs do not fit its registers"
    return shared_memory_limit(config.fixed_bytes + (pinned.stages or (2 if pinned.tile else 3)) * config.stage_bytes, target)


def _is_wasteful(tiling: Tiling, problem: Problem, swap: bool) -> bool:
    """Whether a tile of half the size would do as well. The smallest ones are always kept."""
    if swap and not problem.n <= tiling.n <= _SWAP_UP_TO:
        return True
    return (tiling.m > 64 and tiling.m >= 2 * problem.m) or (tiling.n > 32 and tiling.n >= 2 * problem.n)


def _clusters(
    problem: Problem, tiling: Tiling, target: Target, through_workspace: bool, batch_invariant: bool
) -> Iterator[tuple[Cluster, int]]:
    down, across = ceil_div(problem.m, tiling.m), ceil_div(problem.n, tiling.n)
    pairings = [Cluster.NONE]
    pairings += [Cluster.SHARE_B] * (down > 1) + [Cluster.SHARE_A] * (across > 1)
    k_blocks = ceil_div(problem.k, BLOCK_K)
    room = target.sms / (problem.batches * down * across)  # how many slices would run at once

    if through_workspace:
        slices = min(int(room), k_blocks // 4, MAX_PARTIALS_BYTES // (problem.result.strides[0] * FLOAT32.size))
        if slices > 1 and not tiling.ping_pong:
            yield from ((cluster, slices) for cluster in pairings)
        return
    yield from ((cluster, 1) for cluster in pairings)
    if tiling.sums_in_cluster and not batch_invariant:
        for slices in (2, 4, 8):
            if slices <= min(room * (_LARGE_CLUSTER_SHARE if slices > 2 else 1), k_blocks // 2):
                yield Cluster.SUM, slices
