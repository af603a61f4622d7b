"""Model code as it is commonly written, with no regard to what can be traced."""

from . import attention, layers, losses, optimisers, science
from .cases import Case

TORCH_CASES: dict[str, Case] = attention.CASES | layers.CASES | losses.CASES | optimisers.CASES
NUMPY_CASES: dict[str, Case] = dict(science.CASES)

__all__ = ["NUMPY_CASES", "TORCH_CASES", "Case"]
