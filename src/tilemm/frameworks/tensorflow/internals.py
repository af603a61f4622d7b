"""All that tilemm uses of TensorFlow without a promise from it, and the registration of the handler with its XLA."""

from __future__ import annotations

import ctypes
import importlib
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf

from tilemm.errors import DeviceError
from tilemm.frameworks.xla.custom_call import PORTABLE_TARGET
from tilemm.frameworks.xla.handler import entry_points
from tilemm.native.loading import extension_for

_LIBRARY, _GET_API = "libtensorflow_cc.*", "_ZN3xla3ffi12GetXlaFfiApiEv"  # xla::ffi::GetXlaFfiApi()


class Internals(NamedTuple):
    call_module: Callable[..., Any]
    serialize: Callable[[str, str], bytes]  # a module's text, for a version of StableHLO
    is_recording: Callable[[], bool]  # whether a gradient tape is active
    is_watched: Callable[[list[Any]], bool]  # whether one watches any of these tensors
    unrecorded: Callable[[], AbstractContextManager[None]]  # hides ops from all tapes
    is_saving: Callable[[], bool]  # whether a SavedModel is being written


@cache
def internals() -> Internals | None:
    """Registers the handler. If anything is missing, it warns and gives None."""
    try:
        tapes = importlib.import_module("tensorflow.python.eager.record")
        found = Internals(
            importlib.import_module("tensorflow.compiler.tf2xla.python.xla").call_module,
            importlib.import_module("tensorflow.compiler.mlir.stablehlo.stablehlo").serialize_portable_artifact_str,
            tapes.could_possibly_record,
            tapes.should_record_backprop,
            tapes.stop_recording,
            importlib.import_module("tensorflow.python.saved_model.save_context").in_save_context,
        )
        _register()
    except (AttributeError, DeviceError, ImportError, OSError) as error:
        warnings.warn(
            f"tilemm cannot register its custom call with TensorFlow {tf.__version__} ({error}). Its calls go through "
            "Python instead: they fail under jit_compile=True and in a SavedModel, wait for the GPU, and compute the "
            "forward pass again for a gradient.",
            RuntimeWarning,
            stacklevel=2,
        )
        return None
    return found


def _register() -> None:
    addresses, extension = entry_points(), extension_for("A stored call")
    path = next(Path(tf.__file__).parent.glob(_LIBRARY), None)
    if path is None:
        raise OSError(f"it has no {_LIBRARY}")
    api = ctypes.CFUNCTYPE(ctypes.c_void_p)((_GET_API, ctypes.CDLL(str(path))))()
    for platform, on_gpu in (("Host", False), ("CUDA", True)):
        if refusal := extension.register_with_xla(api, PORTABLE_TARGET, platform, addresses[PORTABLE_TARGET, on_gpu]):
            raise DeviceError(f"its XLA refused: {refusal}")
