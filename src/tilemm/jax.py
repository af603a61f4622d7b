"""Importing this registers tilemm's custom call with JAX, which running an exported function needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax

from tilemm.frameworks.jax.primitive import register_targets
from tilemm.frameworks.xla.custom_call import PORTABLE_TARGET
from tilemm.quant import trees
from tilemm.quant.quantized import Quantized
from tilemm.tracing.ordering import TopK
from tilemm.tracing.reducing import Extreme

__all__ = ["export"]


def export(jitted: Any, *, disabled_checks: Sequence[Any] = (), **options: Any) -> Callable[..., Any]:
    """`jax.export.export`, allowing tilemm's custom call. What it stores runs on any card that tilemm supports."""
    allowed = jax.export.DisabledSafetyCheck.custom_call(PORTABLE_TARGET)
    return jax.export.export(jitted, disabled_checks=(*disabled_checks, allowed), **options)  # type: ignore[no-any-return]


def _register_nests() -> None:
    """Those of tilemm's that an exported function can take or give."""
    trees.register()
    jax.export.register_pytree_node_serialization(
        Quantized,
        serialized_name=trees.STORED_NAME,
        serialize_auxdata=lambda metadata: trees.stored(metadata).encode(),
        deserialize_auxdata=trees.read,
    )
    for kind in (TopK, Extreme):
        jax.export.register_namedtuple_serialization(kind, serialized_name=f"tilemm.{kind.__name__}")


register_targets()
_register_nests()
