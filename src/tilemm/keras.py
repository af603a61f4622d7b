"""A Keras layer whose product, bias and epilogue are one fused function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras

import tilemm
from tilemm.api import fuse
from tilemm.errors import ShapeError

__all__ = ["Dense"]


def _compiles_with_xla() -> bool:
    if keras.backend.backend() != "tensorflow":
        return True
    from tilemm.frameworks.tensorflow.internals import internals

    return internals() is not None  # without them a call is a py_function


@keras.saving.register_keras_serializable(package="tilemm")
class Dense(keras.layers.Layer):  # type: ignore[misc]
    """`epilogue(inputs @ kernel + bias)`. The epilogue is written with `tm.*`, and keeps its argument's shape.

    The weights are those of `keras.layers.Dense`. `options` are those of `tm.fuse`.
    """

    def __init__(
        self,
        units: int,
        epilogue: Callable[[Any], Any] | None = None,
        *,
        use_bias: bool = True,
        options: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not isinstance(units, int) or units < 1:
            raise ShapeError(f"units is {units!r}. Give a positive int.")
        self.units, self.epilogue, self.use_bias, self.options = units, epilogue, use_bias, dict(options or {})
        self.supports_jit = _compiles_with_xla()

        def dense(inputs: Any, kernel: Any, bias: Any) -> Any:
            product = inputs @ kernel if bias is None else inputs @ kernel + bias
            return product if epilogue is None else epilogue(product)

        self._fused = fuse(dense, **self.options)

    def build(self, input_shape: tuple[Any, ...]) -> None:
        self.kernel = self.add_weight(name="kernel", shape=(input_shape[-1], self.units), initializer="glorot_uniform")
        self.bias = self.add_weight(name="bias", shape=(self.units,), initializer="zeros") if self.use_bias else None

    def call(self, inputs: Any) -> Any:
        weights = (None if w is None else keras.ops.cast(w, inputs.dtype) for w in (self.kernel, self.bias))
        return self._fused(inputs, *weights)

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return *input_shape[:-1], self.units

    def get_config(self) -> dict[str, Any]:
        """An epilogue of ours is stored by name. Any other must be known to Keras, as an activation must."""
        name = getattr(self.epilogue, "__name__", "")
        epilogue = name if self.epilogue and getattr(tilemm, name, None) is self.epilogue else self.epilogue
        stored = {"units": self.units, "epilogue": epilogue, "use_bias": self.use_bias, "options": dict(self.options)}
        return {**super().get_config(), **keras.saving.serialize_keras_object(stored)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Dense:
        epilogue = config["epilogue"]
        named = isinstance(epilogue, str) and epilogue in tilemm.__all__
        epilogue = getattr(tilemm, epilogue) if named else keras.saving.deserialize_keras_object(epilogue)
        return cls(**config | {"epilogue": epilogue})
