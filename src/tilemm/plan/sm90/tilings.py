"""The tilings of the Hopper kernel: which may serve a problem, which can run, and which would be a waste."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from tilemm.fusion.chain import Ragged
from tilemm.kernels.sm90.config import WgmmaConfig
from tilemm.kernels.sm90.tiling import GROUP_ROWS, N_STEP, PANEL_COLUMNS, Tiling
from tilemm.options import Config
from tilemm.plan.launch import refusal
from tilemm.plan.problem import Problem, SplitK
from tilemm.plan.sm90.limits import FEWEST_GATHERED, NARROW_COLUMNS, broken_limit, spare_registers
from tilemm.plan.sm90.schedules import Traits
from tilemm.plan.sm90.stages import inbox_bytes
from tilemm.plan.target import Target

Tilings = tuple[Tiling, ...]

TILINGS: Tilings = (
    *(Tiling(128, n, 2) for n in (256, 224, 192, 160, 128, 96, 64)),
    *(Tiling(192, n, 3) for n in (192, 128)),
    *(Tiling(256, n, 2) for n in (192, 160, 128)),
    *(Tiling(128, n, 2, ping_pong=True) for n in (208, 192, 176, 160, 128)),
    *(Tiling(64, n, 2, ping_pong=True) for n in (256, 128)),
    *(Tiling(64, n, 1) for n in (160, 128, 96, 80, 64, 32, 16, 8)),
)
DECODING_TILINGS: Tilings = (
    *(Tiling(128, n, 2) for n in (256, 192, 128, 64, 32, 16, 8)),
    *(Tiling(64, n, 1) for n in (128, 64, 32, 16, 8)),
)
SWAP_UP_TO = 96  # rows. With more, a tile of 64 or 128 wastes little.
_UNEVEN_GROUPS = 2  # a large group's size, over the mean
_SCALE_BLOCK = 128
_LARGE_TRIANGLE = 2048  # rows, which fill the device with tiles of 128
_INVARIANT_COLUMNS = 128  # the width that the most tilings have
_PINNED_ROWS, _WIDEST_WGMMA = (64, 128, 192, 256), 256
_CLUSTER_SPLITS = 2, 4, 8  # clusters of 3 or 6 gain nothing


class Fit(NamedTuple):
    """How a tiling suits a problem, whatever its sizes."""

    config: WgmmaConfig
    broken_limit: str | None
    missing_registers: int
    cluster_splits: tuple[SplitK, ...]  # whose partial sums fit its stages


def tilings_for(problem: Problem, target: Target, pinned: Config, fixed_n: bool) -> Tilings:
    """With `fixed_n`, all of them cover the same number of the user's columns."""
    if problem.method.decodes:  # it is swapped
        tilings = tuple(tiling for tiling in DECODING_TILINGS if tiling.m == _INVARIANT_COLUMNS or not fixed_n)
    elif pinned.tile:
        tilings = _pinned_tilings(pinned, target, problem.method.line)
    elif fixed_n:
        tilings = tuple(tiling for tiling in TILINGS if tiling.n == _INVARIANT_COLUMNS)
    else:
        tilings = TILINGS
    if problem.formula.row_reductions:  # which need whole rows
        return tuple(tiling for tiling in tilings if tiling.n >= problem.n * problem.separate_products)
    return tilings


def _pinned_tilings(pinned: Config, target: Target, line: int) -> Tilings:
    assert pinned.tile
    m, n, k = pinned.tile
    if m not in _PINNED_ROWS or n % N_STEP or n > _WIDEST_WGMMA or k != line:
        limit = f"its tile's M must be 64, 128, 192 or 256, its N a multiple of 8 up to 256, and its K {line} here"
        raise refusal(pinned, "wgmma", target, limit)
    consumers = 2 if m % (2 * GROUP_ROWS) == 0 else m // GROUP_ROWS
    return Tiling(m, n, consumers), Tiling(m, n, 2, ping_pong=True)


@lru_cache(maxsize=256)
def fits_of(traits: Traits, tilings: Tilings, target: Target, pinned: Config) -> list[Fit]:
    fits = []
    for tiling in tilings:
        config = traits.config(tiling, target, pinned.stages)
        missing = 0 if pinned.tile else max(0, -spare_registers(config, traits))
        splits = [SplitK(count, in_cluster=True) for count in _CLUSTER_SPLITS if tiling.splits_in_cluster]
        room = target.shared_bytes - config.fixed_bytes
        fitting = tuple(split_k for split_k in splits if inbox_bytes(split_k, config) <= room)
        fits.append(Fit(config, broken_limit(config, traits, target, pinned), missing, fitting))
    return fits


def is_wasteful(config: WgmmaConfig, problem: Problem, swap: bool, fixed_n: bool) -> bool:
    """Whether a tile of half the size, or of a head's width, would do as well. The smallest ones are always kept."""
    m, n = config.tiling.m, config.tile_n
    if config.method.decodes:
        return n > FEWEST_GATHERED and n >= 2 * problem.n * (_UNEVEN_GROUPS if config.ragged is Ragged.COLUMNS else 1)
    if config.triangular and problem.m >= _LARGE_TRIANGLE and min(m, config.tiling.n) == GROUP_ROWS:
        return True
    if all(config.method.codings) and config.rows_sharing_scales % _SCALE_BLOCK == 0 and _SCALE_BLOCK % n:
        return True  # it would need a scale for each column
    could_be_wide = config.ragged is Ragged.ROWS and m > 2 * GROUP_ROWS and not config.method.promotes
    if could_be_wide or (config.ragged is not Ragged.NONE and config.tiling.consumers > 2):
        return True  # more of a group's last tile is empty than with 128 rows
    if swap and not problem.n <= n <= SWAP_UP_TO:
        return True
    if config.tiling.ping_pong and n % PANEL_COLUMNS and problem.results and problem.mergings:
        return True  # such an epilogue sets the pace, and takes as long for a narrower last panel as for a whole one
    too_wide = n >= 2 * problem.n or (problem.n % PANEL_COLUMNS == 0 and n > problem.n and problem.heads > 1)
    return (m > GROUP_ROWS and m >= 2 * problem.m) or (n > NARROW_COLUMNS and too_wide and not fixed_n)
