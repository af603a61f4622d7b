"""The array libraries in whose own terms a function is written, and run for its expected values."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, NamedTuple

import ml_dtypes  # noqa: F401  (it gives NumPy the names of its types)
import numpy as np

import tilemm as tm


class Argument(NamedTuple):
    values: np.ndarray  # in float64, or in an integer type
    dtype: str
    column_major: bool = False
    margins: tuple[int, int] = (0, 0)  # of other values, before and after each contiguous line
    wants_gradient: bool = False
    holds_indices: bool = False  # so it has its own type in every run
    quantized: dict[str, Any] | None = None  # the options of `tm.quantize`, with which tilemm gets it

    def type_for(self, dtype: str) -> str:
        return self.dtype if self.holds_indices else dtype

    def stored(self, convert: Callable[[np.ndarray], Any]) -> Any:
        """A view with this layout, of what `convert` makes of the whole storage."""
        if not self.values.ndim:
            return convert(self.values.copy())
        lines = self.values.mT if self.column_major else self.values
        whole = np.ascontiguousarray(np.pad(lines, [(0, 0)] * (lines.ndim - 1) + [self.margins], constant_values=77))
        view = convert(whole)[..., self.margins[0] : self.margins[0] + lines.shape[-1]]
        return view.mT if self.column_major else view


Spellings = Mapping[str, str | tuple[str, ...]]  # for each thing, the ways to write it
_WITH_SUMS_OR_CONSTANTS = re.compile(r"\b(sum|mean|var|einsum|softmax|logsumexp|gelu)\(")


class Outcome(NamedTuple):
    results: list[Any]
    gradients: dict[str, Any]


def upstream_for(shape: tuple[int, ...], number: int, scale: float) -> np.ndarray:
    return np.asarray(np.random.default_rng([number, *shape]).integers(-1, 2, shape) * scale if shape else scale)


@tm.fuse(device="cpu")
def _dropped(x: Any, p: float, key: int) -> Any:
    return tm.dropout(x, p, key)


class NumPy:
    name, has_gradients, has_out = "numpy", False, True
    spellings: ClassVar[Spellings] = {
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
        "reshape": ("{}.reshape({})", "np.reshape({}, {})"),
        "permute": ("{}.transpose({})", "np.transpose({}, {})"),
        "swap": ("{}.swapaxes({}, {})", "np.swapaxes({}, {}, {})"),
        "expand": "np.broadcast_to({}, {})",
        "tile": "np.tile({}, {})",
        "repeat": ("{}.repeat({}, axis={})", "np.repeat({}, {}, axis={})"),
        "concatenate": "np.concatenate(({},), axis={})",
        "stack": "np.stack(({},), axis={})",
        "roll": "np.roll({}, {}, axis={})",
        "flip": "np.flip({}, {})",
        "einsum": "np.einsum({!r}, {})",
        "tensordot": "np.tensordot({}, {}, {})",
        "take": ("np.take({}, {}, axis={})", "{}.take({}, axis={})"),
        "take along": "np.take_along_axis({}, {}, axis={})",
        "assignment": "{}{} {}= {}",
        "triangle": ("np.tril({}, {})", "np.triu({}, {})"),
        "zeros like": "np.zeros_like({})",
        "variance": ("{}.var(axis={}, ddof={})", "np.var({}, axis={}, ddof={}, keepdims=True)"),
        "rms norm": "{0} / np.sqrt(({0} * {0}).mean(axis=-1, keepdims=True) + {2}) * {1}",
        "layer norm": (
            "({0} - {0}.mean(axis=-1, keepdims=True)) / np.sqrt({0}.var(axis=-1, keepdims=True) + {2}) * {1} + {3}"
        ),
        "smooth 1": "np.tanh({} / 16)",
        "smooth 2": "np.sqrt(abs({}) + 1)",
        "smooth 3": "{}.mean(axis=-1)",
    }

    def __init__(self, device: str) -> None:
        self.options: dict[str, Any] = {"device": device} | ({"kernel": "auto"} if device == "cpu" else {})
        self._device = "cuda" if device == "cuda" else "cpu"
        self.names: dict[str, Any] = {"np": np}

    def array(self, argument: Argument, dtype: str, for_tilemm: bool = False) -> Any:
        return argument.stored(lambda whole: whole.astype(argument.type_for(dtype)))

    def to_numpy(self, array: Any) -> np.ndarray:
        return np.asarray(array)

    def dropout(self, x: Any, p: float, key: int) -> Any:
        """No library draws tilemm's mask. But it follows from the key and the shape, so that of bare ones must do."""
        factors = _dropped(np.ones(tuple(x.shape), np.float32), p, key)
        return x * self.array(Argument(factors, ""), str(x.dtype).removeprefix("torch."))

    def rounds(self, expression: str, dtype: str) -> bool:
        """Whether, on values of this type, tilemm must round along the way, so that the exact result is not known."""
        return False

    def modes(self) -> AbstractContextManager[Any]:
        return np.errstate(all="ignore")

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function

    def run(
        self, function: Callable[..., Any], arguments: dict[str, Any], wanted: list[str], used: Mapping[int, float]
    ) -> Outcome:
        """The gradients are those of the `wanted` arguments, from the `used` results alone, each with its scale."""
        return Outcome(list(function(**arguments)), {})


class Torch(NumPy):
    name, has_gradients = "torch", True
    spellings: ClassVar[Spellings] = {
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
        "reshape": ("{}.reshape({})", "{}.view({})", "{}.contiguous().view({})", "torch.reshape({}, {})"),
        "flatten": "{}.flatten({}, {})",
        "unflatten": "{}.unflatten({}, {})",
        "permute": "{}.permute({})",
        "swap": "{}.transpose({}, {})",
        "expand": ("{}.expand({})", "torch.broadcast_to({}, {})"),
        "tile": ("{}.repeat({})", "{}.tile({})"),
        "repeat": "{}.repeat_interleave({}, dim={})",
        "concatenate": "torch.cat(({},), dim={})",
        "stack": "torch.stack(({},), dim={})",
        "roll": "{}.roll({}, {})",
        "flip": "{}.flip({})",
        "pad": "F.pad({}, {}, value={})",
        "einsum": "torch.einsum({!r}, {})",
        "tensordot": "torch.tensordot({}, {}, {})",
        "take": "{0}.index_select({2}, {1})",
        "take along": ("{0}.gather({2}, {1})", "torch.take_along_dim({}, {}, dim={})"),
        "embedding": "F.embedding({1}, {0})",
        "add along": "{0}.scatter_add({2}, {1}, {3})",
        "put along": "{0}.scatter({2}, {1}, {3})",
        "add at": "{0}.index_add({2}, {1}, {3})",
        "assignment": "{}{} {}= {}",
        "triangle": ("{}.tril({})", "torch.triu({}, {})"),
        "zeros like": ("torch.zeros_like({})", "{0}.new_zeros({0}.shape)"),
        "positions": (
            "torch.arange({0}.shape[{1}], device={0}.device)",
            "torch.arange(3, 3 + 2 * {0}.size({1}), 2, device={0}.device)",
        ),
        "identity": "torch.eye({0}.shape[-2], {0}.shape[-1], dtype={0}.dtype, device={0}.device)",
        "masked": "{0}.masked_fill(torch.ones({0}.shape[-2:], dtype=torch.bool, device={0}.device).triu({1}), -3)",
        "one hot": "F.one_hot({}, {})",
        "variance": ("{}.var(dim={}, correction={})", "torch.var({}, {}, correction={}, keepdim=True)"),
        "rms norm": (
            "F.rms_norm({0}, {0}.shape[-1:], {1}, {2})",
            "{1} * ({0} * torch.rsqrt({0}.pow(2).mean(-1, keepdim=True) + {2}))",
        ),
        "layer norm": "F.layer_norm({0}, {0}.shape[-1:], {1}, {3}, {2})",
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
        device, wanted = self._device if for_tilemm else "cpu", getattr(torch, argument.type_for(dtype))
        return argument.stored(lambda whole: torch.from_numpy(whole).to(wanted).to(device)).detach()

    def to_numpy(self, array: Any) -> np.ndarray:
        wide = array.detach().cpu().double() if array.is_floating_point() else array.detach().cpu().resolve_conj()
        return wide.numpy().astype(str(array.dtype).removeprefix("torch."))

    def modes(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        torch = sys.modules["torch"]
        torch.compiler.reset()
        return torch.compile(function, backend="aot_eager", fullgraph=True)

    def run(
        self, function: Callable[..., Any], arguments: dict[str, Any], wanted: list[str], used: Mapping[int, float]
    ) -> Outcome:
        torch = sys.modules["torch"]
        leaves = [arguments[name].requires_grad_() for name in wanted]
        results = list(function(**arguments))
        sources = {number: results[number] for number in used if results[number].requires_grad}
        upstream = [
            torch.as_tensor(upstream_for(tuple(r.shape), number, used[number])).to(r) for number, r in sources.items()
        ]
        if sources:
            found = torch.autograd.grad(list(sources.values()), leaves, upstream, materialize_grads=True)
        else:
            found = map(torch.zeros_like, leaves)
        return Outcome(results, dict(zip(wanted, found, strict=True)))


class Jax(NumPy):
    """Operators and methods alone, which run on stand-ins."""

    name, has_gradients, has_out = "jax", True, False
    spellings: ClassVar[Spellings] = {
        **{name: NumPy.spellings[name] for name in ("cast", "copy", "max", "argmax", "smooth 3")},
        **{name: NumPy.spellings[name][0] for name in ("reshape", "permute", "swap", "repeat", "variance")},
        "is an array": "isinstance({}, jax.Array)",
        "rms norm": "{0} * (({0} * {0}).mean(axis=-1, keepdims=True) + {2}) ** -0.5 * {1}",
    }

    def __init__(self, device: str) -> None:
        import jax

        super().__init__(device)
        self.names = {"jax": jax}

    def array(self, argument: Argument, dtype: str, for_tilemm: bool = False) -> Any:
        jax = sys.modules["jax"]
        values = argument.values.astype(argument.type_for(dtype))
        return jax.device_put(values, jax.devices(self._device if for_tilemm else "cpu")[0])

    def modes(self) -> AbstractContextManager[Any]:
        return sys.modules["jax"].enable_x64()

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return sys.modules["jax"].jit(function)

    def run(
        self, function: Callable[..., Any], arguments: dict[str, Any], wanted: list[str], used: Mapping[int, float]
    ) -> Outcome:
        jax = sys.modules["jax"]
        if not wanted:
            return Outcome(list(function(**arguments)), {})

        def loss(chosen: dict[str, Any]) -> Any:
            results = function(**arguments | chosen)
            terms = [(results[i].astype(np.float64) * upstream_for(results[i].shape, i, used[i])).sum() for i in used]
            return sum(terms, 0.0), results

        gradients, results = jax.grad(loss, has_aux=True)({name: arguments[name] for name in wanted})
        return Outcome(list(results), gradients)


def _in_jax(ways: str | tuple[str, ...]) -> tuple[str, ...]:
    return tuple(way.replace("np.", "jnp.") for way in ((ways,) if isinstance(ways, str) else ways))


class JaxNumPy(Jax):
    """With JAX's functions, so that the jaxpr is lowered."""

    name = "jax.numpy"
    spellings: ClassVar[Spellings] = {
        **{name: _in_jax(ways) for name, ways in NumPy.spellings.items() if name != "assignment"},
        "is an array": "isinstance({}, jax.Array)",
        "detach": "jax.lax.stop_gradient({})",
        "relu": "jax.nn.relu({})",
        "custom function": ("steep({})", "jax.jit(doubled_slope)({})"),
        "embedding": "jnp.take({0}, {1}, axis=0)",
        "smooth 4": "jax.nn.gelu({} / 16)",
        "smooth 5": "jax.nn.softmax({} / 8)",
        "smooth 6": "jax.nn.logsumexp({} / 4, -1)",
    }

    def __init__(self, device: str) -> None:
        super().__init__(device)
        jax, jnp = sys.modules["jax"], sys.modules["jax.numpy"]
        steep, doubled_slope = jax.custom_vjp(lambda x: jnp.floor(x / 2)), jax.custom_jvp(lambda x: jnp.ceil(x / 2))
        steep.defvjp(lambda x: (steep(x), x > 0), lambda positive, g: (jnp.where(positive, g * 2, -g),))
        doubled_slope.defjvps(lambda tangent, result, x: 2 * tangent)
        self.names |= {"jnp": jnp, "steep": steep, "doubled_slope": doubled_slope}

    def rounds(self, expression: str, dtype: str) -> bool:
        """A jaxpr converts sums and constants to a short type, and tilemm does as it says."""
        return dtype in ("float16", "bfloat16") and bool(_WITH_SUMS_OR_CONSTANTS.search(expression))


LIBRARIES = {kind.name: kind for kind in (Torch, NumPy, Jax, JaxNumPy)}
