"""FILE, or FILE:NAME."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_NAMED = re.compile(r"(.+?\.(?:npz|safetensors)):(.*)", re.IGNORECASE)
_NAMES_SHOWN = 8


class Place(NamedTuple):
    path: Path
    name: str | None = None

    @staticmethod
    def of(text: str) -> Place:
        """A shell does not expand a ~ that follows an equals sign."""
        text = os.path.expanduser(text)
        named = None if os.path.lexists(text) else _NAMED.fullmatch(text)
        return Place(Path(named[1]), named[2] or None) if named else Place(Path(text))

    @property
    def extension(self) -> str:
        return self.path.suffix.lower()

    def __str__(self) -> str:
        return f"{self.path}:{self.name}" if self.name else str(self.path)


def listed(names: Sequence[str]) -> str:
    shown, more = ", ".join(map(repr, names[:_NAMES_SHOWN])), len(names) - _NAMES_SHOWN
    return f"{shown} and {more} more" if more > 0 else shown
