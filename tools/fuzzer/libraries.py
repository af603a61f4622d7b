"""The array libraries in whose own terms a function is written, and run for its expected values."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, NamedTuple

import ml_dtypes  # noqa: F401  (it gives NumPy the names of its types)
import numpy as np


class Argument(NamedTuple):
    values: np.ndarray  # in float64, or in an integer type
    dtype: str
    column_major: bool = False
    margins: tuple[int, int] = (0, 0)  # of other values, before and after each contiguous line
    wants_gradient: bool = False

    def stored(self, convert: Callable[[np.ndarray], Any]) -> Any:
        """A view with this layout, of what `convert` makes of the whole storage."""
        if not self.values.ndim:
            return convert(self.values.copy())
        lines = self.values.mT if self.column_major else self.values
        whole = np.ascontiguousarray(np.pad(lines, [(0, 0)] * (lines.ndim - 1) + [self.margins], constant_values=77))
        view = convert(whole)[..., self.margins[0] : self.margins[0] + lines.shape[-1]]
        return view.mT if self.column_major else view


class Outcome(NamedTuple):
    results: list[Any]
    gradients: dict[str, Any]


def upstream_for(shape: tuple[int, ...], number: int) -> np.ndarray:
    return np.random.default_rng([number, *shape]).integers(-1, 2, shape).astype(np.float64)


class NumPy:
    name, has_gradients, has_out = "numpy", False, True
    spellings: ClassVar[Mapping[str, str]] = {
        "cast": "{}.astype({}.dtype)",
        "copy": "{}.copy()",
        "maximum": "np.maximum({}, {})",
        "where": "np.where({}, {}, {})",
        "clip": "np.clip({}, {}, {})",
        "sign": "np.sign({})",
        "max": "{}.max(axis={}, keepdims={})",
        "min": "np.min({}, axis={}, keepdims={})",
        "argmax": "{}.argmax(axis={})",
        "halves": "np.split({}, 2, axis={})",
        "is an array": "isinstance({}, np.ndarray)",
        "smooth 1": "np.tanh({} / 16)",
        "smooth 2": "np.sqrt(abs({}) + 1)",
        "smooth 3": "{}.mean(axis=-1)",
    }

    def __init__(self, device: str) -> None:
        self.options: dict[str, Any] = {"device": device} | ({"kernel": "auto"} if device == "cpu" else {})
        self._device = "cuda" if device == "cuda" else "cpu"
        self.names: dict[str, Any] = {"np": np}

    def array(self, argument: Argument, dtype: str, for_tilemm: bool = False) -> Any:
        return argument.stored(lambda whole: whole.astype(dtype))

    def to_numpy(self, array: Any) -> np.ndarray:
        return np.asarray(array)

    def modes(self) -> AbstractContextManager[Any]:
        return np.errstate(all="ignore")

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function

    def run(
        self, function: Callable[..., Any], arguments: dict[str, Any], wanted: list[str], used: list[int]
    ) -> Outcome:
        """The gradients are those of the `wanted` arguments, from the `used` results alone."""
        return Outcome(list(function(**arguments)), {})


class Torch(NumPy):
    name, has_gradients = "torch", True
    spellings: ClassVar[Mapping[str, str]] = {
        "cast": "{}.to({}.dtype)",
        "copy": "{}.clone()",
        "detach": "{}.detach()",
        "maximum": "torch.maximum({}, {})",
        "where": "torch.where({}, {}, {})",
        "clip": "{}.clamp({}, {})",
        "clamp": "{}.clamp(min={})",
        "relu": "torch.relu({})",
        "sign": "{}.sign()",
        "max": "{}.amax(dim={}, keepdim={})",
        "min": "torch.min({}, dim={}, keepdim={}).values",
        "argmax": "{}.argmax(dim={})",
        "halves": "{}.chunk(2, dim={})",
        "is an array": "torch.is_tensor({})",
        "custom function": "Steep.apply({})",
        "smooth 1": "F.gelu({} / 16)",
        "smooth 2": "torch.logsumexp({} / 4, -1)",
        "smooth 3": "F.softmax({} / 8, dim=-1)",
    }

    def __init__(self, device: str) -> None:
        import torch

        class Steep(torch.autograd.Function):
            @staticmethod
            def forward(ctx: Any, x: Any) -> Any:
                ctx.save_for_backward(x > 0)
                return torch.floor(x / 2)

            @staticmethod
            def backward(ctx: Any, gradient: Any) -> Any:
                return torch.where(ctx.saved_tensors[0], gradient * 2, -gradient)

        super().__init__(device)
        self.names = {"torch": torch, "F": torch.nn.functional, "Steep": Steep}

    def array(self, argument: Argument, dtype: str, for_tilemm: bool = False) -> Any:
        torch = sys.modules["torch"]
        device = self._device if for_tilemm else "cpu"
        return argument.stored(lambda whole: torch.from_numpy(whole).to(getattr(torch, dtype)).to(device)).detach()

    def to_numpy(self, array: Any) -> np.ndarray:
        wide = array.detach().cpu().double() if array.is_floating_point() else array.cpu()
        return wide.numpy().astype(str(array.dtype).removeprefix("torch."))

    def modes(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        torch = sys.modules["torch"]
        torch.compiler.reset()
        return torch.compile(function, backend="aot_eager", fullgraph=True)

    def run(
        self, function: Callable[..., Any], arguments: dict[str, Any], wanted: list[str], used: list[int]
    ) -> Outcome:
        torch = sys.modules["torch"]
        leaves = [arguments[name].requires_grad_() for name in wanted]
        results = list(function(**arguments))
        sources = {number: results[number] for number in used if results[number].requires_grad}
        upstream = [torch.as_tensor(upstream_for(tuple(r.shape), number)).to(r) for number, r in sources.items()]
        if sources:
            found = torch.autograd.grad(list(sources.values()), leaves, upstream, materialize_grads=True)
        else:
            found = map(torch.zeros_like, leaves)
        return Outcome(results, dict(zip(wanted, found, strict=True)))


class Jax(NumPy):
    """Its functions take no stand-ins, so this is operators and methods alone."""

    name, has_gradients, has_out = "jax", True, False
    spellings: ClassVar[Mapping[str, str]] = {
        **{name: NumPy.spellings[name] for name in ("cast", "copy", "max", "argmax", "smooth 3")},
        "is an array": "isinstance({}, jax.Array)",
    }

    def __init__(self, device: str) -> None:
        import jax

        super().__init__(device)
        self.names = {"jax": jax}

    def array(self, argument: Argument, dtype: str, for_tilemm: bool = False) -> Any:
        jax = sys.modules["jax"]
        return jax.device_put(argument.values.astype(dtype), jax.devices(self._device if for_tilemm else "cpu")[0])

    def modes(self) -> AbstractContextManager[Any]:
        return sys.modules["jax"].enable_x64()

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return sys.modules["jax"].jit(function)

    def run(
        self, function: Callable[..., Any], arguments: dict[str, Any], wanted: list[str], used: list[int]
    ) -> Outcome:
        jax = sys.modules["jax"]
        if not wanted:
            return Outcome(list(function(**arguments)), {})

        def loss(chosen: dict[str, Any]) -> Any:
            results = function(**arguments | chosen)
            terms = [(results[i].astype(np.float64) * upstream_for(results[i].shape, i)).sum() for i in used]
            return sum(terms, 0.0), results

        gradients, results = jax.grad(loss, has_aux=True)({name: arguments[name] for name in wanted})
        return Outcome(list(results), gradients)


LIBRARIES = {kind.name: kind for kind in (Torch, NumPy, Jax)}
