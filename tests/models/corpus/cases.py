"""A case is a function and, for each argument, a spec that makes it or a plain Python number."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Normal:
    def __init__(self, *shape: int, scale: float = 1.0, mean: float = 0.0, gradient: bool = True):
        self.shape, self.scale, self.mean, self.gradient = shape, scale, mean, gradient

    def make(self, rng: np.random.Generator) -> np.ndarray:
        return np.asarray(rng.normal(self.mean, self.scale, self.shape))


class Weight(Normal):
    """Scaled so that a product over the last axis keeps values near 1."""

    def __init__(self, *shape: int, gradient: bool = True):
        super().__init__(*shape, scale=shape[-1] ** -0.5, gradient=gradient)


class Uniform:
    def __init__(self, *shape: int, low: float = -1.0, high: float = 1.0, gradient: bool = True):
        self.shape, self.low, self.high, self.gradient = shape, low, high, gradient

    def make(self, rng: np.random.Generator) -> np.ndarray:
        return np.asarray(rng.uniform(self.low, self.high, self.shape))


class Positive(Uniform):
    def __init__(self, *shape: int, low: float = 0.5, high: float = 1.5, gradient: bool = True):
        super().__init__(*shape, low=low, high=high, gradient=gradient)


class Indices:
    def __init__(self, shape: tuple[int, ...], below: int):
        self.shape, self.below = shape, below

    def make(self, rng: np.random.Generator) -> np.ndarray:
        return rng.integers(0, self.below, self.shape, dtype=np.int64)


class Labels(Indices):
    """Class indices of which a quarter are -100. The last of each row never is."""

    def make(self, rng: np.random.Generator) -> np.ndarray:
        labels = super().make(rng)
        candidates = labels[..., :-1]
        candidates.flat[rng.choice(candidates.size, labels.size // 4, replace=False)] = -100
        return labels


class Mask:
    """Booleans, about 70% true. The first of each row is true, so that no row is empty."""

    def __init__(self, *shape: int):
        self.shape = shape

    def make(self, rng: np.random.Generator) -> np.ndarray:
        mask = rng.random(self.shape) < 0.7
        mask[..., 0] = True
        return mask


Spec = Normal | Uniform | Indices | Mask | int | float


class Case(NamedTuple):
    function: Callable
    arguments: tuple[Spec, ...]


class Cases(dict[str, Case]):
    def register(self, *arguments: Spec) -> Callable[[Callable], Callable]:
        def decorate(function: Callable) -> Callable:
            self[function.__name__] = Case(function, arguments)
            return function

        return decorate
