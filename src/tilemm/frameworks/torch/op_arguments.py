"""What the op `tilemm::fused` takes beside tensors: a Program and its options as text, and numbers in two lists."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch

from tilemm.errors import TraceError
from tilemm.frameworks import stored_options
from tilemm.ir.dtypes import Kind
from tilemm.ir.graph import Program
from tilemm.ir.primitives import Number
from tilemm.ir.stored import from_json, to_json
from tilemm.options import Options
from tilemm.runtime.binding import ProgramBinder
from tilemm.runtime.dispatch import Dispatcher

FORMAT_VERSION = 1


@lru_cache(maxsize=1024)
def text_of(program: Program, options: Options) -> str:
    stored = stored_options.to_dict(options)
    return json.dumps({"version": FORMAT_VERSION, "options": stored, "program": json.loads(to_json(program))})


@lru_cache(maxsize=1024)
def loaded(text: str) -> tuple[Program, Dispatcher]:
    try:
        data = json.loads(text)
        version, options, program = data["version"], data["options"], json.dumps(data["program"])
        if version == FORMAT_VERSION:
            options = stored_options.from_dict(options)
    except (KeyError, TypeError, ValueError) as error:
        raise TraceError(f"This is not a tilemm program ({error!r}). Export it again.") from None
    if version != FORMAT_VERSION:
        raise TraceError(
            f"This model has format version {version}, and this tilemm reads {FORMAT_VERSION}. Upgrade it."
        )
    read = from_json(program)
    return read, Dispatcher(ProgramBinder(read), options, heeds_modes=False)


def ints_and_floats(numbers: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """A complex number is two floats."""
    reals = [part for n in numbers for part in ((n.real, n.imag) if isinstance(n, complex) else (n,))]
    floats = [number for number in reals if isinstance(number, float | torch.SymFloat)]
    return [number for number in reals if not isinstance(number, float | torch.SymFloat)], floats


def numbers_of(program: Program, ints: Sequence[Any], floats: Sequence[float]) -> list[Any]:
    """The opposite."""
    if not ints and not floats:
        return []
    sources: dict[Kind, Any] = {Kind.INTEGER: iter(ints), Kind.FLOAT: iter(floats)}
    sources[Kind.COMPLEX] = map(complex, sources[Kind.FLOAT], sources[Kind.FLOAT])
    return [next(sources[node.dtype.kind], None) for node in program.inputs(Number)]
