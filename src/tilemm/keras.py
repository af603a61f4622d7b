"""A Keras layer whose product, bias and epilogue are one fused function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras

import tilemm
from tilemm.api import fuse
from tilemm.errors import OptionError, ShapeError

__all__ = ["Dense"]

_CONFIG_VERSION = 2  # a config of version 1 names none

# Keras's activations, with our names for them. Its losses look for the logits on the results of its own sigmoid and
# softmax, so those are left to it.
_FUSED_ACTIVATIONS = {
    **{getattr(keras.activations, name): name for name in ("relu", "gelu", "silu", "tanh", "softplus")},
    keras.activations.exponential: "exp",
}
_NOT_QUANTISED = "tilemm.keras.Dense cannot be quantised by Keras. Use keras.layers.Dense for that layer."


def _compiles_with_xla() -> bool:
    if keras.backend.backend() != "tensorflow":
        return True
    from tilemm.frameworks.tensorflow.internals import internals

    return internals() is not None  # without them a call is a py_function


@keras.saving.register_keras_serializable(package="tilemm")
class Dense(keras.layers.Dense):  # type: ignore[misc]
    """`epilogue(inputs @ kernel + bias)`. The epilogue is written with `tm.*`, and keeps its argument's shape.

    `options` are those of `tm.fuse`. The other keywords are those of `keras.layers.Dense`, whose `activation` comes
    after the epilogue.
    """

    def __init__(
        self,
        units: int,
        epilogue: Callable[[Any], Any] | None = None,
        *,
        options: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(units, int) or units < 1:
            raise ShapeError(f"units is {units!r}. Give a positive int.")
        if epilogue is not None and not callable(epilogue):
            raise OptionError(f"epilogue is {epilogue!r}. Give a function such as tm.relu, or use activation=.")
        super().__init__(units, **kwargs)
        if self.quantization_mode or kwargs.get("quantization_config") is not None:
            raise OptionError(_NOT_QUANTISED)
        self.epilogue, self.options = epilogue, dict(options or {})
        self.input_spec = None  # a single vector is an input too
        self.supports_jit = _compiles_with_xla()

        def dense(inputs: Any, kernel: Any, bias: Any, activation: str | None) -> Any:
            product = inputs @ kernel if bias is None else inputs @ kernel + bias
            result = product if epilogue is None else epilogue(product)
            return result if activation is None else getattr(tilemm, activation)(result)

        self._fused = fuse(dense, **self.options)

    def build(self, input_shape: tuple[Any, ...]) -> None:
        super().build(input_shape)
        self.input_spec = None

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        weights = (None if w is None else keras.ops.cast(w, inputs.dtype) for w in (self.kernel, self.bias))
        fused = next((name for known, name in _FUSED_ACTIVATIONS.items() if known is self.activation), None)
        result = self._fused(inputs, *weights, fused)
        return result if fused or self.activation is None else self.activation(result)

    def quantize(self, *args: Any, **kwargs: Any) -> None:
        """Keras's quantised call would leave out the epilogue. `Model.quantize` skips a layer that raises this."""
        raise NotImplementedError(_NOT_QUANTISED)

    def get_config(self) -> dict[str, Any]:
        """An epilogue of ours is stored by name. Any other must be known to Keras, as an activation must."""
        name = getattr(self.epilogue, "__name__", "")
        epilogue = name if self.epilogue and getattr(tilemm, name, None) is self.epilogue else self.epilogue
        stored = {"version": _CONFIG_VERSION, "epilogue": epilogue, "options": dict(self.options)}
        return {**super().get_config(), **keras.saving.serialize_keras_object(stored)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Dense:
        config = dict(config)
        if (version := config.pop("version", 1)) not in range(1, _CONFIG_VERSION + 1):
            raise OptionError(f"This layer has format version {version!r:.20}. Upgrade tilemm.")
        epilogue = config["epilogue"]
        named = isinstance(epilogue, str) and epilogue in tilemm.__all__
        epilogue = getattr(tilemm, epilogue) if named else keras.saving.deserialize_keras_object(epilogue)
        return cls(**config | {"epilogue": epilogue})
