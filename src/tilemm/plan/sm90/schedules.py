"""A schedule of the Hopper kernel, and the kernel config that it needs for a problem."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

from tilemm.fusion.chain import Ragged
from tilemm.ir.dtypes import DType
from tilemm.kernels.common.methods import Method
from tilemm.kernels.epilogue.description import Epilogue, Role
from tilemm.kernels.kernel import VECTOR_BYTES
from tilemm.kernels.sm90.config import MAX_FETCH_SLOTS, WgmmaConfig
from tilemm.kernels.sm90.tiling import ONE_TERM, PANEL_COLUMNS, Heads, Products, Store, Terms, Tiling, slab_length
from tilemm.plan.codings import rows_sharing_scales
from tilemm.plan.epilogues import epilogue_for
from tilemm.plan.operands import majors
from tilemm.plan.problem import NO_SPLIT, Problem, SplitK
from tilemm.plan.sm90.heads import head_by_head
from tilemm.plan.target import Target
from tilemm.plan.tensors import Tensor

_WANTED_STAGES = 4  # with fewer, the main loop waits for memory
_LARGE_CLUSTER_SHARE = 0.91  # of the SMs: a cluster must fit one GPC, and their sizes differ
_STORES_IN_FLIGHT = 2  # of each result: one panel is filled while the last one leaves


class Multicast(Enum):
    """The blocks of a cluster that each load of A serves, whose tiles lie side by side, and the same for B."""

    NONE = 1, 1
    A = 2, 1
    B = 1, 2
    A_AND_B = 2, 2
    A4 = 4, 1
    B4 = 1, 4
    A4_AND_B = 4, 2
    A_AND_B4 = 2, 4

    def __init__(self, a_sharers: int, b_sharers: int) -> None:
        self.a_sharers, self.b_sharers, self.size = a_sharers, b_sharers, a_sharers * b_sharers

    def __str__(self) -> str:
        """A tuned choice is stored under these words."""
        sharers = zip("AB", self.value, strict=True)
        shared = [name if count == 2 else f"{name} to {count}" for name, count in sharers if count > 1]
        return " and ".join(shared) or "none"


def resident_clusters(size: int, target: Target) -> int:
    return max(1, int(target.sms * (_LARGE_CLUSTER_SHARE if size > 2 else 1)) // size)


class Binary(NamedTuple):
    """What needs a kernel of its own. The rest of a schedule is made at launch."""

    tiling: Tiling
    swap: bool = False
    through_workspace: bool = False
    is_trimmed: bool = False
    shares_last_wave: bool = False


class Schedule(NamedTuple):
    tiling: Tiling
    swap: bool = False  # computes the transpose, so that a small M becomes wgmma's N, which can be as low as 8
    multicast: Multicast = Multicast.NONE
    split_k: SplitK = NO_SPLIT  # a cluster serves either this or multicast
    stages: int | None = None
    triangular: bool = False
    shares_last_wave: bool = False  # wherever that gains: see last_wave.py
    width: int = 0  # of a trimmed tile: see trimming.py
    in_zones: bool = False  # see zones.py

    @property
    def binary(self) -> Binary:
        return Binary(self.tiling, self.swap, self.split_k.through_workspace, self.width > 0, self.shares_last_wave)

    @property
    def cluster_size(self) -> int:
        return self.split_k.splits if self.split_k.in_cluster else self.multicast.size

    def resident_clusters(self, target: Target) -> int:
        return resident_clusters(self.cluster_size, target)

    def cluster_tile(self, config: WgmmaConfig) -> tuple[int, int]:
        """The part of the result that a cluster covers."""
        return self.tiling.m * self.multicast.b_sharers, (self.width or config.tile_n) * self.multicast.a_sharers


@dataclass(frozen=True)
class Traits:
    """What the kernel's code depends on in a problem."""

    method: Method
    a_k_major: bool
    b_k_major: bool
    products: Products
    stores: tuple[Store, ...]  # the best way for each result
    epilogue: Epilogue
    terms: Terms
    heads: Heads
    ragged: Ragged
    gathered_side: int | None
    rows_sharing_scales: int

    @staticmethod
    def of(problem: Problem) -> Traits:
        head_columns, problem = problem.head_columns, head_by_head(problem)
        products = Products.INTERLEAVED if problem.interleaved else Products.ONE
        if len(problem.products) > 1 and not problem.joined:
            products = Products.STACKED if problem.shares_a and not problem.is_coded else Products.IN_TURN
        stores = tuple(_best_store(problem, result, bool(head_columns)) for result in problem.results)
        stores = (*stores[: len(stores) - problem.mirrors], *[Store.DIRECT] * problem.mirrors)
        terms = Terms(len(problem.products), problem.joined.scale is not None) if problem.joined else ONE_TERM
        epilogue = epilogue_for(problem, width=2, fetch=not problem.method.decodes)
        repeats = not any(tensor.strides[1] for tensor in fetched(problem, epilogue))
        heads = Heads(head_columns, repeats and head_columns > 0 and PANEL_COLUMNS % head_columns == 0)
        return Traits(
            problem.method,
            *majors(problem),
            products=products,
            stores=stores,
            epilogue=epilogue,
            terms=terms,
            heads=heads,
            ragged=problem.ragged,
            gathered_side=problem.gathered_side,
            rows_sharing_scales=rows_sharing_scales(problem.operands(1)) if all(problem.method.codings) else 1,
        )

    def trimmed(self) -> Traits:
        return replace(self, stores=(Store.TRANSPOSED,) * len(self.stores))

    def config(self, tiling: Tiling, target: Target, stages: int | None = None) -> WgmmaConfig:
        return _config(self, tiling, target.shared_bytes, stages)

    def moved_by_tma(self, config: WgmmaConfig) -> list[DType]:
        """The types of the epilogue's arrays whose boxes start at a tile's first column."""
        outputs = zip(self.epilogue.formula.outputs, config.stores, strict=True)
        stored = [output.dtype for output, way in outputs if way is Store.TMA]
        return stored + [spec.dtype for spec in self.epilogue.inputs if spec.role is Role.FETCHED]


def fetched(problem: Problem, epilogue: Epilogue) -> list[Tensor]:
    return [tensor for tensor, spec in zip(problem.inputs, epilogue.inputs, strict=True) if spec.role is Role.FETCHED]


def _best_store(problem: Problem, result: Tensor, across_heads: bool) -> Store:
    if problem.method.decodes:  # the result runs down its columns, and the stages need the room
        return Store.DIRECT
    if problem.formula.sieves:  # few of its elements are stored
        return Store.DIRECT
    ends_on_a_vector = result.padded or problem.n * result.dtype.size % VECTOR_BYTES == 0
    if result.suits_tma(problem.m, problem.n) and ends_on_a_vector:  # TMA clips whole vectors only
        return Store.TMA
    return Store.ROWS if result.column_stride == 1 and result.dtype.size < 4 and not across_heads else Store.DIRECT


@lru_cache(maxsize=1024)
def _config(traits: Traits, tiling: Tiling, shared_bytes: int, stages: int | None) -> WgmmaConfig:
    """Gives the epilogue as many panels as leave the pipeline its stages."""
    epilogue, products = traits.epilogue, traits.products
    if products is Products.STACKED and not traits.b_k_major and tiling.n // 2 % slab_length(tiling.n, traits.method.a):
        products = Products.IN_TURN  # the two would have to share a swizzled slab
    has_panels = tiling.n // products.count >= PANEL_COLUMNS
    ways = traits.stores if has_panels else (Store.DIRECT,) * len(traits.stores)
    panelled = [output for output, way in zip(epilogue.formula.outputs, ways, strict=True) if way is not Store.DIRECT]
    result_bytes = max((output.dtype.size for output in panelled), default=0)

    most_stores = min(_STORES_IN_FLIGHT, tiling.panels(products)) * ways.count(Store.TMA)
    if Store.ROWS in ways:  # all such results pass through one panel
        most_stores += 1
    store_slots = [_STORES_IN_FLIGHT] if Store.TRANSPOSED in ways else range(most_stores, 0, -1) or [0]
    most_fetches = min(MAX_FETCH_SLOTS, tiling.fetches(products, traits.heads))
    fetch_slots = range(most_fetches, 0, -1) if epilogue.fetched_bytes else [0]
    configs = [
        WgmmaConfig(
            tiling=tiling,
            method=traits.method,
            a_k_major=traits.a_k_major,
            b_k_major=traits.b_k_major,
            products=products,
            stores=ways,
            store_slots=stores,
            fetch_slots=fetches,
            result_bytes=result_bytes,
            fetched_bytes=epilogue.fetched_bytes,
            terms=traits.terms,
            heads=traits.heads,
            ragged=traits.ragged,
            gathered_side=traits.gathered_side,
            rows_sharing_scales=traits.rows_sharing_scales,
            triangular=epilogue.mirrors > 0,
        )
        for fetches in fetch_slots
        for stores in store_slots
    ]
    wanted = min(stages or _WANTED_STAGES, configs[-1].stages_within(shared_bytes))
    return next(config for config in configs if config.stages_within(shared_bytes) >= wanted)
