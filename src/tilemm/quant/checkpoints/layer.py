"""One layer's tensors with their config, and the checks that every reader makes of both."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from tilemm.errors import DTypeError, OptionError, ShapeError
from tilemm.ir.formats import FORMATS, Block
from tilemm.ir.primitives.quantized import Dequantize
from tilemm.ir.subscripts import MAX_DIMENSION
from tilemm.quant.libraries import on_host

Array = NDArray[Any]
FLOATS = ("float16", "bfloat16", "float32")
INDICES = ("int32", "int64")
E4M3_BYTES = ("float8_e4m3fn", "uint8")  # for libraries that have no 8-bit floats


class Weight(NamedTuple):
    op: Dequantize
    parts: dict[str, Array]
    is_transposed: bool = False


class Layer:
    def __init__(self, tensors: Mapping[str, Any], config: Any, name: str = "") -> None:
        """`name` is the layer's in its model, if that is known."""
        config = config.to_dict() if hasattr(config, "to_dict") else config
        if not isinstance(tensors, Mapping) or not isinstance(config, Mapping):
            raise OptionError(
                f"The tensors are a {type(tensors).__name__} and the config is a {type(config).__name__}. "
                "Pass a dict of one layer's tensors by their names, and the model's quantization_config."
            )
        self.tensors, self.config, self.name = tensors, config, name
        self._separator = "_" if config.get("quant_method") == "mxfp4" else "."  # as in gate_up_proj_blocks
        self._shapes: dict[str, tuple[int, ...]] = {}  # of those that have been read
        self.first_read: Any = None  # whose library and device the parts get

    def __str__(self) -> str:
        return f"The layer of {', '.join(self.shown(key) for key in self.tensors) or 'no tensors'}"

    def shown(self, key: str) -> str:
        return self.name + self._separator + key if self.name else key

    # ---- The config

    def setting(self, keys: str | Sequence[str], default: Any, supported: Collection[Any] | None = None) -> Any:
        """That of the first key that the config has. Text is in lower case."""
        keys = [keys] if isinstance(keys, str) else keys
        key = next((key for key in keys if self.config.get(key) is not None), keys[0])
        value = default if self.config.get(key) is None else self.config[key]
        value = value.lower() if isinstance(value, str) else value
        if supported is None:
            return value
        choices = list(supported)
        if value not in choices:
            self.refuse(key, value, " or ".join(map(repr, choices)))
        return choices[choices.index(value)]  # 4, where the config has 4.0

    def size(self, key: str, value: Any) -> int:
        if type(value) is not int or not 0 < value <= MAX_DIMENSION:
            self.refuse(key, value, "a positive int")
        return value

    def group(self, keys: Sequence[str], default: int | None) -> int | None:
        """-1 stands for a whole row."""
        value = self.setting(keys, default)
        return None if value == -1 else self.size(keys[0], value)

    def block(self, key: str, value: Any) -> Block:
        if not isinstance(value, list | tuple) or len(value) != 2:
            self.refuse(key, value, "rows and columns")
        return self.size(key, value[0]), self.size(key, value[1])

    def refuse(self, key: str, value: Any, supported: str) -> NoReturn:
        raise OptionError(
            f"{self} has {key}={value!r:.80} in its config, which is not supported. tilemm reads {supported} there. "
            "Use another checkpoint of the model, or quantise its dense weights with tm.quantize."
        )

    def narrow_config(self, config: Any) -> None:
        """Takes its settings from this part of the config from now on."""
        if not isinstance(config, Mapping):
            self.refuse("a section", config, "a dict")
        self.config = config

    # ---- The tensors

    def key_of(self, name: str) -> str | None:
        """A key may have more than the last name."""
        ends = f".{name}", self._separator + name
        found = [name] if name in self.tensors else [key for key in self.tensors if key.endswith(ends)]
        if len(found) > 1:
            raise ShapeError(f"Both {' and '.join(map(self.shown, found[:2]))} are given. Pass one layer's tensors.")
        return found[0] if found else None

    def tensor(self, name: str, types: Collection[str] | None, shape: Sequence[Any] | None = None) -> Array:
        """In `shape`, None is any size, and a leading `...` any number of axes."""
        if (key := self.key_of(name)) is None:
            raise ShapeError(
                f"{self.shown(name)} is missing. {self} needs it under this config. "
                "Check that the config is this checkpoint's, and that all its files are there."
            )
        tensor = self.tensors[key]
        array = on_host(tensor, self.shown(key))
        self.first_read = tensor if self.first_read is None else self.first_read
        if types is not None and array.dtype.name not in types:
            raise DTypeError(
                f"{self.shown(key)} is {array.dtype.name}, but under this config it must be {' or '.join(types)}. "
                "Read it from the file with no conversion, and check that the config is this checkpoint's."
            )
        if shape is not None and not _fits(array.shape, tuple(shape)):
            wanted = ", ".join("any" if size is None else "..." if size is ... else str(size) for size in shape)
            others = "".join(f", and {other} has {own}" for other, own in self._shapes.items())
            self.reject(key, f"has shape {array.shape}{others}. Under this config it must then have ({wanted})")
        self._shapes[self.shown(key)] = array.shape
        return array

    def described_by(self, name: str) -> dict[str, Any]:
        """The JSON in a tensor of bytes."""
        text = self.tensor(name, ["uint8"], (None,)).tobytes()
        try:
            return dict(json.loads(text))
        except (TypeError, ValueError, RecursionError):
            self.reject(name, "is damaged: it must hold a JSON object")

    def scalar(self, name: str, types: Collection[str] = FLOATS) -> Array:
        """Of shape (1, 1)."""
        array = self.tensor(name, types)
        if array.size != 1:
            self.reject(name, f"has shape {array.shape}, but under this config it is one number")
        return array.reshape(1, 1)

    def reject(self, name: str, fault: str) -> NoReturn:
        raise ShapeError(f"{self.shown(name)} {fault}. Check that the config and the tensors are of one checkpoint.")


def _fits(shape: tuple[int, ...], wanted: tuple[Any, ...]) -> bool:
    if wanted[:1] == (...,):
        shape, wanted = shape[1 - len(wanted) :], wanted[1:]
    return len(shape) == len(wanted) and all(one in (None, size) for size, one in zip(shape, wanted, strict=True))


def block_count(length: int, size: int | None) -> int:
    """How many blocks of this size cover an axis. None is the whole axis."""
    return 1 if size is None else -(-length // size)


def weight_of(format: str, block: Block, parts: dict[str, Array], is_odd: bool = False) -> Weight:
    """Its type is its scales' if those are plain floats."""
    original = "bfloat16" if FORMATS[format].scale_code else parts["scales"].dtype.name
    return Weight(Dequantize(format, block, original, is_odd, "zeros" in parts, "places" in parts), parts)


def packed_weight(format: str, block: Block, parts: dict[str, Array]) -> Weight:
    """The same, from codes that have a byte each."""
    code, codes = FORMATS[format].code, parts["codes"]
    if is_odd := bool(codes.shape[-1] % code.per_byte):
        codes = np.pad(codes, [(0, 0), (0, 1)])
    return weight_of(format, block, parts | {"codes": code.packed(codes)}, is_odd)


def with_original(weight: Weight, dtype_name: str) -> Weight:
    return weight._replace(op=replace(weight.op, original=dtype_name))
