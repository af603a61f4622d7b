"""All the private names of Dynamo and Inductor that the backend needs. They are the same in torch 2.11 and 2.13."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._dynamo.backends import registry
from torch._functorch import config as autograd_config
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import config, inductor_prims, list_mode_options
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.pattern_matcher import is_mutation_op
from torch._inductor.utils import fresh_cache
from torch.fx import Graph, Node

SEEDS, SEED, RANDOM = inductor_prims.seeds, inductor_prims.lookup_seed, inductor_prims.random
Op = torch._ops.OpOverload


def mutates(node: Node) -> bool:
    return node.op == "call_function" and bool(is_mutation_op(node))


def rounds_every_value() -> bool:
    """Otherwise Inductor rounds a short float only where it stores it."""
    return bool(config.emulate_precision_casts)


def wraps_in_cpp() -> bool:
    return bool(config.cpp_wrapper)


def hold_to_strides(call: Node, examples: Any) -> None:
    """Inductor does so by itself only for the calls that torch has traced."""
    call.meta["eager_input_vals"] = examples, {}


def fake_mode_of(example: Any) -> Any:
    return example.fake_mode


@contextmanager
def watching_guards(example: Any) -> Iterator[list[Any]]:
    """Afterwards the list has the conditions on sizes that were asked about inside. torch keeps none of them."""
    asked: list[Any] = []
    shapes = fake_mode_of(example).shape_env

    def answer(symbol: Any, *_: Any, **__: Any) -> Any:
        known = shapes._maybe_evaluate_static(symbol.expr)
        if known is not None and not known.free_symbols:
            return known
        asked.append(symbol.expr)
        return symbol.hint

    shapes.evaluate_sym_node = answer
    try:
        yield asked
    finally:
        del shapes.evaluate_sym_node


# ---- Compiling


class _Pass(CustomGraphPass):  # type: ignore[misc]
    """Ours, after any that the user has set."""

    def __init__(self, own: Callable[[Graph], None], key: str, users: Any) -> None:
        self._own, self._key = own, key
        self._users = list(users) if isinstance(users, list | tuple) else [users] if users else []

    def __call__(self, graph: Graph) -> None:
        for run in (*self._users, self._own):
            run(graph)

    def uuid(self) -> Any:
        """Part of the key of Inductor's caches. None turns them off."""
        keys = [one.uuid() if isinstance(one, CustomGraphPass) else None for one in self._users]
        return None if None in keys else (self._key, *keys)


def settings_for(
    mode: str | None,
    options: dict[str, Any],
    key: str,
    before_the_partition: Callable[[Graph], None],
    on_each_graph: Callable[[Graph], None],
) -> dict[str, Any]:
    """Inductor's settings for torch.compile's `mode` and `options`, with two passes."""
    settings = {**list_mode_options(mode or "default"), **{name.replace("-", "_"): v for name, v in options.items()}}
    for hook, own in (("joint_custom_post_pass", before_the_partition), ("post_grad_custom_pre_pass", on_each_graph)):
        settings[hook] = _Pass(own, key, settings.get(hook, getattr(config, hook)))
    return settings


def unknown_settings(options: dict[str, Any]) -> list[str]:
    known = config.get_config_copy() if options else {}
    return [name for name in options if name.replace("-", "_") not in known]


def compile_with_inductor(module: Any, examples: Sequence[Any], settings: dict[str, Any]) -> Any:
    return registry.lookup_backend("inductor")(module, examples, config_patches=settings)


def rehearse_with_inductor(
    module: Any, examples: Sequence[Any], settings: dict[str, Any], look: Callable[[Graph, bool], None]
) -> Any:
    """Shows each graph that Inductor would get, and whether it is a backward pass. They then run uncompiled."""

    def instead_of_compiling(graph_module: Any, _: Any, is_backward: bool = False, **__: Any) -> Any:
        look(graph_module.graph, is_backward)
        graph_module.recompile()
        return make_boxed_func(graph_module.forward)

    with autograd_config.patch(force_non_lazy_backward_lowering=True, enable_autograd_cache=False):
        inductor = registry.lookup_backend("inductor")
        return inductor(module, examples, config_patches=settings, inner_compile=instead_of_compiling)


def with_empty_caches(folder: str) -> Any:
    """A context in which Inductor and Triton find nothing that was compiled before."""
    return fresh_cache(dir=folder, delete=False)


def reset_cuda_graphs() -> None:
    if torch.cuda.is_initialized():
        from torch._inductor.cudagraph_trees import reset_cudagraph_trees

        reset_cudagraph_trees()
