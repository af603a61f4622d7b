"""A call's options, as torch's op and XLA's custom call both store them. The result types are in the Program."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from tilemm.options import Config, Options

_PLAIN = ("device", "precision", "batch_invariant", "tune")


def to_dict(options: Options) -> dict[str, Any]:
    return {name: getattr(options, name) for name in _PLAIN} | {"kernel": asdict(options.kernel)}


def from_dict(stored: dict[str, Any]) -> Options:
    return Options().updated(stored | {"kernel": Config(**stored["kernel"])})
