"""`Quantized` and `quantize`."""

from __future__ import annotations

import copy
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any

from tilemm.api import built_in, call_built_in, gemm, matmul
from tilemm.errors import DTypeError, OptionError, ShapeError
from tilemm.quant import checkpoints, libraries, trees
from tilemm.quant.blocks import chosen_block
from tilemm.quant.checkpoints import portable
from tilemm.tracing import quantizing
from tilemm.tracing.pytree import Packed
from tilemm.tracing.quantized import block_of, block_text, is_quantized, op_of, text_of


class _AlsoItsStandIns(type):
    def __instancecheck__(cls, value: object) -> bool:
        return type.__instancecheck__(cls, value) or (cls is Quantized and is_quantized(value))


class Quantized(Packed, metaclass=_AlsoItsStandIns):
    """Stands for an array of shape (..., N, K) that is quantised along K. `quantize` and `from_checkpoint` make one.

    It is an argument of a fused function wherever an array is, and an operand of `@` and of torch's `linear`.
    """

    __array_ufunc__ = None  # so that NumPy leaves `x @ w` to us
    __array_priority__ = 1000  # and so that CuPy and TensorFlow do

    def __init__(self, text: str, parts: dict[str, Any], is_transposed: bool = False) -> None:
        super().__init__(text, parts, is_transposed)
        trees.register()

    @classmethod
    def from_checkpoint(cls, tensors: Mapping[str, Any], config: Any) -> Quantized:
        """From one layer's tensors, by their last names, and the model's `quantization_config`.

        It is in the tensors' library and on their device.
        """
        layer = checkpoints.Layer(tensors, config)
        return placed(checkpoints.read(layer), layer.first_read)

    def to_checkpoint(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Tensors and a config for `from_checkpoint`, which every later release reads."""
        return portable.tensors_of(op_of(self._text), self._parts, self._is_transposed), portable.config()

    def dequantize(self, **options: Any) -> Any:
        """The array that it stands for. It takes the usual options."""
        return _dequantize(self, **options)

    # ---- What it says that it is

    @property
    def format(self) -> str:
        return op_of(self._text).format

    @property
    def shape(self) -> tuple[int, ...]:
        *batch, rows, width = self._parts["codes"].shape
        op = op_of(self._text)
        columns = self._parts["places"].shape[-1] if op.has_places else op.held_columns(width)
        return (*batch, columns, rows) if self._is_transposed else (*batch, rows, columns)

    @property
    def ndim(self) -> int:
        return len(self._parts["codes"].shape)

    @property
    def dtype(self) -> Any:
        """That of `dequantize()`, as its library spells it."""
        return libraries.own_dtype(self._parts["codes"], op_of(self._text).original)

    @property
    def device(self) -> Any:
        return self._parts["codes"].device

    @property
    def nbytes(self) -> int:
        """Of the codes, the scales and all else that it holds."""
        types = op_of(self._text).part_types  # each library spells them in its own way, but with these names
        return sum(
            math.prod(part.shape) * next(dtype.size for dtype in types[name] if dtype.name in str(part.dtype))
            for name, part in self._parts.items()
        )

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        op = op_of(self._text)
        block = " x ".join("all" if size is None else str(size) for size in op.block)
        shape = f" of shape {self.shape}" if hasattr(self._parts["codes"], "shape") else ""  # a tree can hold anything
        return f"<Quantized {op.original} array{shape}, as {op.format} in blocks of {block}>"

    # ---- Views

    @property
    def mT(self) -> Quantized:
        return Quantized(self._text, self._parts, not self._is_transposed)

    @property
    def T(self) -> Quantized:
        if self.ndim > 2:
            raise ShapeError(f".T would reverse all {self.ndim} axes of a quantised array. Write .mT for the last two.")
        return self.mT

    def __getitem__(self, key: Any) -> Quantized:
        """Some of its matrices, or a slice of its rows."""
        entries = _one_for_each_axis(key if isinstance(key, tuple) else (key,), self.ndim)
        rows, columns = reversed(entries[-2:]) if self._is_transposed else entries[-2:]
        keys = None
        if isinstance(rows, slice) and isinstance(columns, slice) and columns == slice(None):
            keys = op_of(self._text).part_keys(entries[:-2], rows, self._parts["codes"].shape[-2])
        if keys is None:
            raise ShapeError(
                f"The subscript {key!r} would cut through the blocks of {self!r}. Take whole matrices, or a slice of "
                "rows that starts with a block. Anything else works inside a fused function, and on .dequantize()."
            )
        return self._with_parts(part[keys[name]] for name, part in self._parts.items())  # type: ignore[no-any-return]

    def to(self, device: Any) -> Quantized:
        """For torch tensors: the same on another device."""
        torch = sys.modules.get("torch")
        if not (torch and isinstance(self._parts["codes"], torch.Tensor)) or isinstance(device, torch.dtype):
            raise DTypeError(".to takes a device, and is for torch. For another type, convert .dequantize().")
        return self._with_parts(part.to(device=device) for part in self._parts.values())  # type: ignore[no-any-return]

    # ---- Outside a fused function

    def __matmul__(self, other: Any) -> Any:
        return matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return matmul(other, self)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ not in _TORCH_PRODUCTS:
            raise DTypeError(
                f"torch's {function.__name__} cannot take a quantised array. Call it inside a fused function, "
                "or on .dequantize()."
            )
        return _TORCH_PRODUCTS[function.__name__](*args, **(kwargs or {}))

    # ---- In pickles, and in the libraries' own nests

    def __reduce__(self) -> tuple[Any, ...]:
        return Quantized.from_checkpoint, self.to_checkpoint()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self._with_parts(copy.deepcopy(list(self._parts.values()), memo))

    def __tf_flatten__(self) -> tuple[Any, tuple[Any, ...]]:
        parts, metadata = trees.flattened(self)
        return metadata, parts

    @classmethod
    def __tf_unflatten__(cls, metadata: Any, components: Any) -> Quantized:
        return trees.unflattened(metadata, components)  # type: ignore[no-any-return]


Packed.users_class = Quantized
Quantized.__module__ = "tilemm"  # where pickle finds it


def placed(weight: checkpoints.Weight, beside: Any) -> Quantized:
    """In that array's library, and on its device."""
    parts = {name: libraries.copy_beside(weight.parts[name], beside) for name in weight.op.part_types}
    return Quantized(text_of(weight.op), parts, weight.is_transposed)


def _one_for_each_axis(key: tuple[Any, ...], ndim: int) -> tuple[Any, ...]:
    at = next((position for position, entry in enumerate(key) if entry is ...), len(key))
    missing = ndim - sum(entry is not None and entry is not ... for entry in key)
    if missing < 0:
        raise ShapeError(f"There are too many subscripts for a quantised array with {ndim} axes.")
    return (*key[:at], *[slice(None)] * missing, *key[at + 1 :])


# ---- The functions


@built_in(lambda weight: weight.dequantize())
def _dequantize(weight: Quantized, *, out: Any = None, **options: Any) -> Any:
    return call_built_in("_dequantize", (weight,), out, options)


def _linear(x: Any, weight: Any, bias: Any) -> Any:
    product = x @ weight.T
    return product if bias is None else product + bias


@built_in(_linear)
def linear(input: Any, weight: Any, bias: Any = None, **options: Any) -> Any:
    return call_built_in("linear", (input, weight, bias), None, options)


def _addmm(input: Any, mat1: Any, mat2: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    return gemm(mat1, mat2, input, alpha=alpha, beta=beta)


_TORCH_PRODUCTS: dict[str, Callable[..., Any]] = {"linear": linear, "addmm": _addmm}
_TORCH_PRODUCTS |= dict.fromkeys(("matmul", "mm", "bmm"), matmul)


def _quantize(weight: Any, format: str, block: str, zero_point: bool) -> Any:
    return quantizing.quantize(weight, format, block_of(block), zero_point)


@built_in(_quantize)
def quantize(
    weight: Any,
    format: str,
    *,
    group: int | str | None = None,
    block: tuple[int, int] | None = None,
    zero_point: bool = False,
    **options: Any,
) -> Quantized:
    """An array of shape (..., N, K) as "int8", "int4", "nf4", "mxfp4", "nvfp4" or "float8", rounded to nearest.

    `group` is how many elements along K share a scale, or "row" or "tensor". `block` is the rows and columns that do.
    """
    chosen = chosen_block(format, group, block, zero_point)
    if options.get("out_dtype") is not None or "out" in options:
        raise OptionError("tm.quantize gives a quantised array, whose types are its format's. Omit out and out_dtype.")
    arguments = weight, format, block_text(chosen), zero_point
    return call_built_in("quantize", arguments, None, options)  # type: ignore[no-any-return]
