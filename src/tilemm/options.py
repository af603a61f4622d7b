"""The options of a fused function, checked when they are given."""

from __future__ import annotations

import operator
import re
from dataclasses import dataclass, fields, replace
from typing import Any

from tilemm.errors import OptionError
from tilemm.ir.dtypes import ResultTypes, resolve
from tilemm.ir.primitives import PRECISIONS

FAMILIES = ("naive", "shared", "register", "mma", "wgmma")  # the ladder, from rung 1
_DEVICE = re.compile(r"cpu|cuda(:\d+)?|emulator(:sm_(75|80|90))?")


@dataclass(frozen=True)
class Config:
    """Pins a kernel family and, if given, its tile (M, N, K) and stages. The planner fills what is left out."""

    kernel: str = "auto"
    tile: tuple[int, int, int] | None = None
    stages: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.kernel, str) or self.kernel not in ("auto", *FAMILIES):
            raise OptionError(f"There is no kernel {self.kernel!r}. Use 'auto', or one of {', '.join(FAMILIES)}.")
        if self.tile is not None:
            if not isinstance(self.tile, tuple | list) or len(self.tile) != 3 or not all(map(_is_count, self.tile)):
                raise OptionError(f"tile is {self.tile!r}. Give three positive ints, such as (128, 128, 16).")
            object.__setattr__(self, "tile", tuple(map(int, self.tile)))
        if self.stages is not None:
            if not _is_count(self.stages):
                raise OptionError(f"stages is {self.stages!r}. Give a positive int, or None.")
            object.__setattr__(self, "stages", int(self.stages))


def _is_count(value: Any) -> bool:
    return hasattr(value, "__index__") and not isinstance(value, bool) and operator.index(value) > 0


@dataclass(frozen=True)
class Options:
    out_dtype: ResultTypes = None
    device: str | None = None
    kernel: Config = Config()
    precision: str | None = None  # "ieee", unless it is inlined into a function that has another
    batch_invariant: bool = False
    tune: bool = False

    def updated(self, changes: dict[str, Any]) -> Options:
        return replace(self, **{name: _checked(name, value) for name, value in changes.items()})


def _checked(name: str, value: Any) -> Any:
    match name:
        case "out_dtype":
            if isinstance(value, tuple | list):
                return tuple(None if entry is None else resolve(entry, "out_dtype") for entry in value)
            return None if value is None else resolve(value, "out_dtype")
        case "device":
            if value is not None and not _DEVICE.fullmatch(str(value)):
                raise OptionError(
                    f"device is {value!r}. "
                    "Use 'cpu', 'cuda', 'cuda:1', 'emulator', 'emulator:sm_75' or 'emulator:sm_80'."
                )
            return None if value is None else str(value)
        case "kernel":
            return value if isinstance(value, Config) else Config(value)
        case "precision":
            if value is not None and (not isinstance(value, str) or value not in PRECISIONS):
                raise OptionError(f"precision is {value!r}. Use one of {', '.join(map(repr, PRECISIONS))}.")
            return value
        case "batch_invariant" | "tune":
            if not isinstance(value, bool):
                raise OptionError(f"{name} is {value!r}. Use True or False.")
            return value
    raise OptionError(f"There is no option {name!r}. The options are {', '.join(f.name for f in fields(Options))}.")
