"""Whether a tile of the Hopper kernel can run at all, and whether its epilogue fits the registers."""

from __future__ import annotations

from tilemm.ir.dtypes import DType, Kind
from tilemm.kernels.epilogue.description import Role
from tilemm.kernels.kernel import VECTOR_BYTES, ceil_div
from tilemm.kernels.sm90.config import MAX_STAGES, WgmmaConfig
from tilemm.kernels.sm90.registers import MAX_ACCUMULATOR_REGISTERS
from tilemm.kernels.sm90.tiling import PANEL_COLUMNS, Products
from tilemm.options import Config
from tilemm.plan.launch import shared_memory_limit
from tilemm.plan.sm90.schedules import Traits
from tilemm.plan.target import Target
from tilemm.plan.triangles import can_tile

NARROW_COLUMNS = 32  # a tile is never too wide up to here, and an integer wgmma can have any multiple of 8
FEWEST_GATHERED = 16  # rows: eight for each of the loader's warps
_FEWEST_STAGES = 3  # that are worth choosing. A pinned tile can have 2.

# What the epilogue needs of a thread's registers, fitted to the assembler's reports so that nothing spills.
_ALWAYS_FITS = 32  # registers of accumulators
_WORKING_REGISTERS = 12  # addresses and loop state
_PANEL_REGISTERS = {1: 16, 2: 16, 4: 32, 8: 96}  # a panel of one result on its way out, by its element's bytes
_WIDE_ACCUMULATOR_PANEL = 32  # the same for 8 bytes, where the accumulators have that width already
_UNCHANGED_PANEL = 16  # and for 4, where the accumulators are the result
_ELEMENT_INPUT, _FETCHED_INPUT = 24, 14  # for each register of an input's element: its loads are in flight together
_ALL_FETCHED_INPUTS = 48  # shared memory is near, so the assembler does not start more loads than this
_CALL_REGISTERS = 96  # that outlined maths may overwrite
_INSTRUCTIONS_A_REGISTER = 4
_SEPARATING_REGISTERS = 16  # for the shuffles that separate interleaved products
_COLUMN_STATES = 20  # of a reduction down columns: a panel's 16, and those in flight


def broken_limit(config: WgmmaConfig, traits: Traits, target: Target, pinned: Config) -> str | None:
    tiling = config.tiling
    if config.loop_registers > MAX_ACCUMULATOR_REGISTERS:
        return f"its accumulators take {config.loop_registers} registers, and the limit is {MAX_ACCUMULATOR_REGISTERS}"
    if config.triangular and not can_tile((tiling.m, config.tile_n)):
        return "its tile's sides must be powers of two for a triangle"
    if config.gathered_side == 1 and config.loop_n < FEWEST_GATHERED:
        return f"its tile's N must be at least {FEWEST_GATHERED} where B is gathered"
    if tiling.ping_pong and config.method.promotes:
        return "these types need both consumers at each tile"
    if config.method.a.kind is Kind.INTEGER and config.loop_n > NARROW_COLUMNS and config.loop_n % 16:
        return f"its tile's N must be a multiple of {16 * config.products.loops} for integers"
    if config.tile_n % 8:
        return "its tile's N must be a multiple of 16 where two products share it"
    if any(config.tile_n * dtype.size % VECTOR_BYTES for dtype in traits.moved_by_tma(config)):
        return f"its tile's N must be a multiple of {16 * config.products.count} where TMA moves single bytes"
    if not config.b_k_major and config.loop_n % 32:
        return f"its tile's N must be a multiple of {32 * config.products.loops} where B is not contiguous along K"
    if pinned.stages and not 2 <= pinned.stages <= MAX_STAGES:
        return f"it needs from 2 to {MAX_STAGES} stages"
    stages = pinned.stages or (2 if pinned.tile else _FEWEST_STAGES)
    return shared_memory_limit(config.fixed_bytes + stages * config.stage_bytes, target)


def spare_registers(config: WgmmaConfig, traits: Traits) -> int:
    """An estimate, on the safe side. Below zero the epilogue would spill."""
    tiling, epilogue, panels = config.tiling, traits.epilogue, ceil_div(config.tile_n, PANEL_COLUMNS)
    if config.accumulator_registers <= _ALWAYS_FITS:
        return 0
    registers = config.accumulator_registers + _WORKING_REGISTERS
    for output in set(epilogue.formula.outputs):  # a mirror often has the same values
        registers += _panel_registers(output.dtype, config.method.accumulator_type, epilogue.cost)
    registers += _ELEMENT_INPUT * epilogue.registers(Role.ELEMENT)
    registers += min(_FETCHED_INPUT * epilogue.registers(Role.FETCHED), _ALL_FETCHED_INPUTS)
    registers += epilogue.cost // _INSTRUCTIONS_A_REGISTER
    if epilogue.outlined:
        registers += _CALL_REGISTERS
    if config.products is Products.INTERLEAVED:
        registers += _SEPARATING_REGISTERS
    for reducer in epilogue.reductions:
        registers += (2 * tiling.strips + 1 if reducer.across else _COLUMN_STATES) * reducer.state_bytes // 4
    registers += sum(2 * (reducer.state_bytes // 4 + 1) for reducer in epilogue.row_reductions)
    held = 2 * tiling.strips * epilogue.registers(Role.ROW) + 2 * panels * epilogue.registers(Role.COLUMN)
    if config.loop_registers > config.accumulator_registers:  # the main loop may then need more than the epilogue
        registers = max(registers, config.loop_registers + 2 * _WORKING_REGISTERS)
    return config.registers - registers - held


def _panel_registers(result: DType, accumulator: DType, instructions: int) -> int:
    if result.size == accumulator.size == 8:
        return _WIDE_ACCUMULATOR_PANEL
    return _UNCHANGED_PANEL if result is accumulator and not instructions else _PANEL_REGISTERS[result.size]
