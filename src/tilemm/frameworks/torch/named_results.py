"""Lets `torch.export.save` store a function that returns a named tuple, as that of `topk` is."""

from __future__ import annotations

import torch

from tilemm.interop.aten.lowering import named_tuple
from tilemm.interop.torch_internals import register_named_tuple
from tilemm.tracing.ordering import TopK
from tilemm.tracing.reducing import Extreme

_OF_TORCHS_CALLS = ("aminmax", "cummax", "cummin", "kthvalue", "max", "median", "min", "nanmedian", "sort", "topk")


def register_named_results() -> None:
    for kind in (TopK, Extreme, *(named_tuple(getattr(torch.return_types, name)) for name in _OF_TORCHS_CALLS)):
        register_named_tuple(kind, serialized_type_name=f"tilemm.{kind.__name__}")
