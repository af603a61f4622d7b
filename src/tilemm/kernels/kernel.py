"""A Kernel: one family's config with one epilogue, and the source text that the two make."""

from __future__ import annotations

import importlib
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import Enum
from functools import cache
from pathlib import Path
from typing import ClassVar, NamedTuple

from tilemm.kernels.epilogue.description import Epilogue
from tilemm.kernels.epilogue.generator import epilogue_source
from tilemm.kernels.structs import Constant

WARP_SIZE = 32
VECTOR_BYTES = 16  # the widest access, and the alignment that TMA and cp.async need
KERNEL_HEADERS = Path(__file__).parent
GPU_WRAPPERS = Path(__file__).parent / "ptx"

_INCLUDE = re.compile(r'#include "(.+)"')
_FIELDS = re.compile(r"TM_FIELDS\((\w+)\);")


class Part(NamedTuple):
    """The piece of a matrix that a kernel reduces to one partial, or to one for each of the warps that share it."""

    rows: int
    columns: int
    warps: int = 1


class KernelConfig(ABC):
    """What is fixed when a kernel is compiled. Each size is derived here, and the kernel only checks it."""

    family: ClassVar[str]
    header: ClassVar[str]
    struct: ClassVar[str]

    @property
    @abstractmethod
    def threads(self) -> int: ...

    @property
    def blocks_per_sm(self) -> int:
        """The compiler keeps to few enough registers for this many."""
        return 1

    @abstractmethod
    def constants(self) -> dict[str, Constant]:
        """The members of the kernel's `Cfg`."""

    def macros(self) -> str:
        return ""

    def headers(self) -> list[str]:
        return [self.header]

    def instance(self, has_epilogue: bool) -> str:
        """The struct with `Params` and `run`."""
        return f"{self.struct}<Cfg, Epilogue>" if has_epilogue else f"{self.struct}<Cfg>"


@dataclass(frozen=True)
class Kernel:
    config: KernelConfig
    epilogue: Epilogue | None
    generation: int  # whose instructions it uses: 75, 80, 90, ...

    @property
    def name(self) -> str:
        return f"tilemm_{self.config.family}"

    def source(self, wrappers: Path = GPU_WRAPPERS) -> str:
        """One translation unit, with every header in place. `wrappers` holds the wrapper layer to use."""
        config = self.config
        constants = config.constants() | {"threads": config.threads}
        members = "".join(_member(name, value) for name, value in constants.items())
        epilogue = epilogue_source(self.epilogue) if self.epilogue else ""
        generated = (
            f"namespace tilemm {{\n\nstruct Cfg {{\n{members}}};\n\n{epilogue}\n"
            f"using Kernel = {config.instance(bool(self.epilogue))};\n\n"
            "}  // namespace tilemm\n\n"
            f"TM_KERNEL({self.name}, tilemm::Kernel, {config.threads}, {config.blocks_per_sm})\n"
        )
        seen: set[str] = set()
        headers = "".join(with_headers(name, (wrappers, KERNEL_HEADERS), seen) for name in config.headers())
        return f'#define TM_ARCH {self.generation}\n{config.macros()}{headers}#line 1 "generated.cu"\n{generated}'


def with_headers(name: str, folders: tuple[Path, ...], seen: set[str] | None = None) -> str:
    """The file's text with what it includes, each file once. `#line` keeps messages pointing at the files."""
    seen = set() if seen is None else seen
    if name in seen:
        return ""
    seen.add(name)
    lines = [f'#line 1 "{name}"']
    for number, line in enumerate(read_header(name, folders).splitlines(), start=1):
        if included := _INCLUDE.match(line):
            lines.append(f'{with_headers(included[1], folders, seen)}#line {number + 1} "{name}"')
        else:
            lines.append("" if line == "#pragma once" else line)
    return "\n".join(lines) + "\n"


@cache
def read_header(name: str, folders: tuple[Path, ...]) -> str:
    """With the fields of its structs in place: see structs.py."""
    text = next(folder / name for folder in folders if (folder / name).exists()).read_text(encoding="utf-8")
    params = f"{__package__}.{Path(name).parent}.params"
    return _FIELDS.sub(lambda match: getattr(importlib.import_module(params), match[1]).cuda(), text)


def _member(name: str, value: Constant) -> str:
    if isinstance(value, Enum):
        return f"  static constexpr auto {name} = {type(value).__name__}::{value.name.lower()};\n"
    if not isinstance(value, int):
        return f"  using {name} = {value.cuda};\n"
    return f"  static constexpr {type(value).__name__} {name} = {str(value).lower()};\n"


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit
