"""A mixture on DTensors. Each rank runs its own experts. torch's collectives bring the tokens and add the results."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from tilemm.errors import DTypeError, ShapeError
from tilemm.frameworks.sharding import local_box
from tilemm.tracing.pytree import leaves, substituted


def mixture(local_mixture: Callable[..., Any], x: Any, ids: Any, weights: Any, *params: Any) -> Any:
    """Along each dimension of the mesh, either the experts are divided, or else the tokens may be."""
    stacked = leaves(params)  # the parts of a quantised one have its axis of experts too
    if not all(isinstance(one, DTensor) and one.device_mesh == x.device_mesh for one in (x, ids, weights, *stacked)):
        raise DTypeError("mixture got DTensors and plain tensors, or several meshes. Put all on one mesh.")
    if any(one.shape[:1] != stacked[0].shape[:1] for one in stacked):  # or only some ranks might notice
        shapes = " and ".join(str(tuple(param.shape)) for param in params)
        raise ShapeError(f"mixture's parameters are {shapes}. Give each a first axis with an entry for each expert.")
    mesh = x.device_mesh
    by_expert = [all(one.placements[i] == Shard(0) for one in stacked) for i in range(mesh.ndim)]
    by_token = [not own and placement == Shard(0) for own, placement in zip(by_expert, x.placements, strict=True)]

    def placements(of_experts: Any, of_tokens: Any) -> list[Any]:
        pairs = zip(by_expert, by_token, strict=True)
        return [of_experts if experts else of_tokens if tokens else Replicate() for experts, tokens in pairs]

    split = tuple(0 if own else None for own in by_expert)
    if 0 in local_box(params[0].shape[:1], split, mesh.shape, [size - 1 for size in mesh.shape])[1]:
        raise ShapeError(f"{len(params[0])} experts leave a rank of the mesh {mesh.shape} with none. Use fewer ranks.")
    (first,), _ = local_box(params[0].shape[:1], split, mesh.shape, mesh.get_coordinate())

    tokens, summed = placements(Replicate(), Shard(0)), placements(Partial(), Shard(0))
    rows, own_ids, own_weights = (
        one.redistribute(mesh, tokens).to_local(grad_placements=summed) for one in (x, ids, weights)
    )
    experts, gradients = placements(Shard(0), Replicate()), placements(Shard(0), Partial())
    own_params = substituted(params, lambda one: one.redistribute(mesh, experts).to_local(grad_placements=gradients))
    if not (own_ids.is_floating_point() or own_ids.is_complex() or own_ids.dtype == torch.bool):  # which are refused
        own_ids = own_ids.long() - first  # the others' ids are out of range
    part = local_mixture(rows, own_ids, own_weights, *own_params)

    shape = (*x.shape[:-1], part.shape[-1])
    strides = x.to_local().new_empty(shape, device="meta").stride()
    result = DTensor.from_local(part, mesh, summed, shape=shape, stride=strides)
    return result.redistribute(mesh, [Shard(0) if one == Shard(0) else Replicate() for one in x.placements])
