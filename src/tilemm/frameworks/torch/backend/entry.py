"""What torch.compile calls. Inductor is slow to import, so that waits until there is something to compile."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilemm.errors import OptionError
from tilemm.options import Options


@dataclass(unsafe_hash=True)
class Backend:
    """Equal ones share what torch has compiled."""

    options: Options
    __name__ = "tilemm"

    def __post_init__(self) -> None:
        if self.options.out_dtype is not None:
            raise OptionError("The backend takes no out_dtype: a model's tensors keep their types. Omit it.")

    def __call__(
        self, module: Any, examples: Sequence[Any], mode: str | None = None, options: dict[str, Any] | None = None
    ) -> Any:
        from tilemm.frameworks.torch.backend import passes

        return passes.compile_graph(module, examples, self.options, mode, options or {})

    def reset(self) -> None:
        """torch.compiler.reset() calls this."""
        from tilemm.frameworks.torch.backend import torch_compiler

        torch_compiler.reset_cuda_graphs()


DEFAULT = Backend(Options())
