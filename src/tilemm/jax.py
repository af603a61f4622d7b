"""Importing this registers tilemm's custom call with JAX, which running an exported function needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax

from tilemm.frameworks.jax.primitive import register_targets
from tilemm.frameworks.xla.custom_call import PORTABLE_TARGET

__all__ = ["export"]


def export(jitted: Any, *, disabled_checks: Sequence[Any] = (), **options: Any) -> Callable[..., Any]:
    """`jax.export.export`, allowing tilemm's custom call. What it stores runs on any card that tilemm supports."""
    allowed = jax.export.DisabledSafetyCheck.custom_call(PORTABLE_TARGET)
    return jax.export.export(jitted, disabled_checks=(*disabled_checks, allowed), **options)  # type: ignore[no-any-return]


register_targets()
