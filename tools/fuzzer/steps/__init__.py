"""The lines of a random function. A new feature of tilemm gets a step here."""

from fuzzer.steps import arranging, basics, complexes, experts, gathering, named, products, quantized, streams, training
from fuzzer.steps.table import ENDINGS, STEPS

NAMES = tuple(dict.fromkeys(one.__name__ for one in (*STEPS, *ENDINGS)))

__all__ = [
    "ENDINGS",
    "NAMES",
    "STEPS",
    "arranging",
    "basics",
    "complexes",
    "experts",
    "gathering",
    "named",
    "products",
    "quantized",
    "streams",
    "training",
]
