"""What a custom call holds, and its stored text. Sizes come from XLA's buffers, and plans are made where it runs."""

from __future__ import annotations

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from tilemm.errors import TraceError
from tilemm.frameworks import stored_options
from tilemm.ir import stored
from tilemm.ir.dtypes import NUMBER_TYPES
from tilemm.ir.graph import Program, sources
from tilemm.ir.primitives import Array, Number
from tilemm.options import Options

FORMAT_VERSION = 1
ATTRIBUTE = "call"  # which holds the text
# The first asks XLA's allocator for its workspace as it runs, so it suits any card and is the one that is stored. The
# second has the workspace as a last result. That fixes its size, and lets XLA replay the call in a CUDA graph.
PORTABLE_TARGET, RESERVING_TARGET = "tilemm_fused", "tilemm_fused_reserving"


class Batch(NamedTuple):
    """A leading axis from vmap. Every result has it."""

    size: int
    arrays: tuple[bool, ...]  # which have it


@dataclass(frozen=True)
class CustomCall:
    program: Program = field(repr=False)  # which would fill a printed jaxpr
    options: Options
    numbers: tuple[Any, ...] = field(compare=False)
    absent: tuple[int, ...] = ()  # arrays that lend only their shapes, and are passed empty, as (0, *shape)
    batches: tuple[Batch, ...] = ()  # the innermost first
    _exact_numbers: str = field(init=False, repr=False)  # since 0.0 equals -0.0, and 1 equals 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "_exact_numbers", repr(self.numbers))

    @cached_property
    def text(self) -> str:
        contents = {
            "options": stored_options.to_dict(self.options),
            "numbers": [[n.real, n.imag] if isinstance(n, complex) else n for n in self.numbers],
            "absent": self.absent,
            "batches": self.batches,
            "program": json.loads(stored.to_json(self.program)),
        }
        # The checksum comes early, since native/known_calls.c hashes only the start.
        return _compact({"version": FORMAT_VERSION, "checksum": _checksum(contents), "contents": contents})

    @staticmethod
    def from_text(text: str | bytes) -> CustomCall:
        try:
            data = json.loads(text)
            if (version := data["version"]) == FORMAT_VERSION:
                if data["checksum"] != _checksum(data["contents"]):
                    raise ValueError("its checksum is wrong")
                return _read(data["contents"])
        except TraceError:
            raise
        except (LookupError, TypeError, ValueError, RecursionError) as error:
            raise TraceError(f"This stored call is damaged ({error!r:.200}). Export it again.") from None
        raise TraceError(
            f"This stored call has format version {version!r:.20}, and this tilemm reads {FORMAT_VERSION}. "
            "Upgrade tilemm."
        )


def _compact(data: Any) -> str:
    return json.dumps(data, separators=(",", ":"))


def _checksum(contents: Any) -> int:
    return zlib.crc32(_compact(contents).encode())


def _read(contents: dict[str, Any]) -> CustomCall:
    program = stored.from_json(json.dumps(contents["program"]))
    options = stored_options.from_dict(contents["options"])
    numbers = tuple(complex(*number) if isinstance(number, list) else number for number in contents["numbers"])
    absent = tuple(contents["absent"])
    batches = tuple(Batch(size, tuple(arrays)) for size, arrays in contents["batches"])
    arrays = len(program.inputs(Array))
    if len(numbers) != len(program.inputs(Number)) or not _are_all(numbers, *NUMBER_TYPES):
        raise ValueError("its numbers are not its program's")
    if not _are_all(absent, int) or not set(absent) <= set(range(arrays)) - _arrays_read(program):
        raise ValueError("it leaves out an array that its program reads")
    if not all(type(size) is int and size >= 0 and len(has) == arrays and _are_all(has, bool) for size, has in batches):
        raise ValueError("a batch does not fit its program")
    if not all(any(batch.arrays) for batch in batches):
        raise ValueError("no array has the axis of a batch")
    return CustomCall(program, options, numbers, absent, batches)


def _are_all(values: Sequence[Any], *types: type) -> bool:
    return all(type(value) in types for value in values)


def _arrays_read(program: Program) -> set[int]:
    ops = (program.nodes[position].op for position in sources(program.nodes, program.results))
    return {op.number for op in ops if isinstance(op, Array)}
