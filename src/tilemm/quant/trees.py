"""A quantised array as a node of torch's and of JAX's trees, and that node as an exported function stores it."""

from __future__ import annotations

import json
import sys
from typing import Any

from tilemm.errors import OptionError
from tilemm.quant.checkpoints import portable
from tilemm.tracing.pytree import Packed
from tilemm.tracing.quantized import op_of, text_of

STORED_NAME = "tilemm.Quantized"
Metadata = tuple[str, bool]  # its text, and whether it is transposed

_registered: set[str] = set()


def flattened(weight: Packed) -> tuple[tuple[Any, ...], Metadata]:
    return tuple(weight._parts.values()), (weight._text, weight._is_transposed)


def unflattened(metadata: Metadata, parts: Any) -> Any:
    text, is_transposed = metadata
    return Packed.users_class(text, op_of(text).named(list(parts)), is_transposed)


def stored(metadata: Metadata) -> str:
    return portable.description(op_of(metadata[0]), metadata[1])


def read(text: str | bytes) -> Metadata:
    described = json.loads(text)
    portable.check_version("An exported quantised array", described.get("version"))
    if (found := portable.described_array(described)) is None:
        raise OptionError(f"An exported quantised array is damaged ({described!r:.200}). Export it again.")
    return text_of(found[0]), found[1]


def register() -> None:
    """With each library as soon as the user has imported it, since importing one takes seconds."""
    if "jax" not in _registered and (trees := sys.modules.get("jax.tree_util")):
        _registered.add("jax")
        trees.register_pytree_node(Packed.users_class, flattened, unflattened)
    if "torch" not in _registered and (trees := sys.modules.get("torch.utils._pytree")):  # as torch.export asks
        _registered.add("torch")
        trees.register_pytree_node(
            Packed.users_class,
            lambda weight: (list(weight._parts.values()), flattened(weight)[1]),
            lambda parts, metadata: unflattened(metadata, parts),
            flatten_with_keys_fn=lambda w: ([(trees.MappingKey(k), x) for k, x in w._parts.items()], flattened(w)[1]),
            serialized_type_name=STORED_NAME,
            to_dumpable_context=stored,
            from_dumpable_context=read,
        )


vars(register)["_dynamo_marked_constant"] = True  # Dynamo calls it, and does not read it
