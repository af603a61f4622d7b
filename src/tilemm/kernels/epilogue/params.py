"""Where reductions keep their partials. description.py lists the fields of the Epilogue itself, for each function."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any

from tilemm.kernels.common.params import Address, Batch, Matrix
from tilemm.kernels.structs import Field, Struct


@dataclass
class Reduction(Struct):
    partials: Annotated[Matrix, "Matrix<State>"]
    reduced: Batch  # 1 for a reduced batch axis, and 0 for another


@dataclass
class Partials(Struct):
    states: Annotated[Address, "const typename Kind::State*"]


@dataclass
class Generated(Struct):
    """A struct whose fields depend on the user's function."""

    given: list[tuple[Field, Any]]

    def members(self) -> list[tuple[Field, Any]]:
        return self.given
