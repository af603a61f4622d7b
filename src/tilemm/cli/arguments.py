"""The options with which the commands describe a problem, and how to run it."""

import keyword
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import typer

from tilemm.backends.cuda import driver
from tilemm.bench.cases import INPUT_AXES, VENDOR, Case, Entrant, Function
from tilemm.errors import OptionError
from tilemm.expression import Expression
from tilemm.ir.dtypes import PRODUCT_TYPES
from tilemm.ir.shapes import MAX_DIMENSION
from tilemm.options import FAMILIES, Config, Options

_TYPES = {dtype.name: dtype for dtype in PRODUCT_TYPES}
_MAX_ELEMENTS = 2**56
_KERNELS = ("vendor", *FAMILIES)  # by number
_KERNEL_LIST = ", ".join(f"{number} {name}" for number, name in enumerate(_KERNELS))

Shapes = Annotated[
    list[str] | None, typer.Option("--shape", metavar="MxNxK", help="a is MxK and b is KxN. It repeats.")
]
DTypeName = Annotated[
    str | None, typer.Option("--dtype", metavar="TYPE", help=f"Of a and b: {', '.join(_TYPES)}. By default float16.")
]
LayoutName = Annotated[
    str | None,
    typer.Option(
        "--layout", metavar="NT", help="Of a, b and perhaps the result: N is row-major, T column-major. By default NT."
    ),
]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        metavar="NAME=m|n|mn|NUMBER",
        help="Another name of the expression has a value for each row, column (the default) or element. It repeats.",
    ),
]
KernelNames = Annotated[
    list[str] | None, typer.Option("--kernel", metavar="NAME|NUMBER", help=f"auto, or {_KERNEL_LIST}. It repeats.")
]
Tile = Annotated[str | None, typer.Option("--tile", metavar="MxNxK", help="A block's tile, such as 128x128x16.")]
Precision = Annotated[
    str | None, typer.Option("--precision", metavar="NAME", help="For float32: ieee (the default), split or tf32.")
]
DeviceName = Annotated[
    str | None,
    typer.Option(
        "--device", metavar="NAME", help="cpu, cuda, cuda:1, emulator or emulator:sm_80. By default a GPU, if any."
    ),
]


def sizes_of(option: str, text: str, example: str) -> tuple[int, int, int]:
    found = re.fullmatch(r"([1-9]\d{0,9})x([1-9]\d{0,9})x([1-9]\d{0,9})", text.lower(), re.ASCII)
    if not found or max(map(int, found.groups())) > MAX_DIMENSION:
        raise OptionError(f"{option} is {text!r}. Give three positive sizes under 2^31, as in {example}.")
    m, n, k = map(int, found.groups())
    if max(m * n, m * k, k * n) >= _MAX_ELEMENTS:
        raise OptionError(f"{option} is {text!r}, and no memory holds such a matrix. Make it smaller.")
    return m, n, k


def number_of(text: str) -> float | None:
    for kind in (int, float):
        try:
            return kind(text)  # type: ignore[no-any-return]
        except ValueError:
            continue
    return None


def named_values(pairs: Sequence[str], expression: Expression, example: str) -> dict[str, str]:
    """From NAME=VALUE arguments, each of which must name something in the expression."""
    found = {}
    for pair in pairs:
        name, _, value = pair.partition("=")
        name = unicodedata.normalize("NFKC", name)  # as Python's parser does
        if not (name.isidentifier() and value) or keyword.iskeyword(name):
            raise OptionError(f"{pair!r} is not NAME=VALUE. Write it as in {example}.")
        if name in found:
            raise OptionError(f"{name} is given twice. Give each name once.")
        if name not in expression.names:
            raise OptionError(f"The expression has no variable {name}. It has {', '.join(expression.names) or 'none'}.")
        found[name] = value
    return found


def kernels_of(names: Sequence[str] | None, tile: str | None) -> tuple[Entrant, ...]:
    sizes = sizes_of("--tile", tile, "128x128x16") if tile is not None else None
    numbered = {str(number): name for number, name in enumerate(_KERNELS)}
    found: list[Entrant] = []
    for given in names or ["auto"]:
        if (name := numbered.get(given, given)) not in ("auto", *_KERNELS):
            raise OptionError(f"There is no kernel {given!r}. The kernels are auto, {_KERNEL_LIST}.")
        found.append(VENDOR if name == "vendor" else Config(name, sizes))
    return tuple(dict.fromkeys(found))


def our_kernels(kernels: Sequence[Entrant]) -> list[Config]:
    if VENDOR in kernels:
        raise OptionError("Kernel 0, the vendor's library, is only a peer in `tilemm bench`. Choose one from 1 to 5.")
    return list(filter(None, kernels))


def device_of(name: str | None) -> str:
    return Options().updated({"device": name}).device or ("cuda" if driver.device_count() else "cpu")


def check_kernels_can_run(kernels: Sequence[Entrant], device: str) -> None:
    if device == "cpu" and set(kernels) - {Config(), VENDOR}:
        raise OptionError(
            "--kernel and --tile choose among GPU kernels, and this would run on the CPU. "
            "Add --device emulator to run them there, or see `tilemm info` for why there is no GPU."
        )


@dataclass(frozen=True)
class CaseOptions:
    expression: str | None
    shapes: list[str] | None
    dtype: str | None
    layout: str | None
    inputs: list[str] | None
    precision: str | None

    def cases(self, default: Case) -> list[Case]:
        case = replace(default, function=self._function(default.function))
        if self.dtype is not None:
            if self.dtype not in _TYPES:
                raise OptionError(f"--dtype is {self.dtype!r}. Use one of {', '.join(_TYPES)}.")
            case = replace(case, dtype=_TYPES[self.dtype])
        if self.layout is not None:
            if not re.fullmatch("[NT]{2,3}", self.layout.upper()):
                raise OptionError(
                    f"--layout is {self.layout!r}. Give N or T for a, b and perhaps the result, as in NT."
                )
            case = replace(case, layout=self.layout.upper())
        if precision := Options().updated({"precision": self.precision}).precision:
            if precision != "ieee" and case.dtype.name != "float32":
                raise OptionError(
                    f"--precision {precision} is for float32, and the type is {case.dtype}. Add --dtype float32."
                )
            case = replace(case, precision=precision)
        sizes = [sizes_of("--shape", shape, "4096x1024x768") for shape in self.shapes or ()]
        return [replace(case, m=m, n=n, k=k) for m, n, k in sizes] or [case]

    def _function(self, default: Function) -> Function:
        text = default.text if self.expression is None else self.expression
        expression = Expression(text)
        if not {"a", "b"} <= set(expression.names) or not re.search("@|matmul|gemm|einsum", text):
            raise OptionError("The expression must multiply the operands a and b, as in 'relu(a @ b + bias)'.")
        given = named_values(self.inputs or (), expression, "--input bias=n")
        if given.keys() & {"a", "b"}:
            raise OptionError("--input is for the other names: a and b have their sizes from --shape.")
        inputs: list[tuple[str, str | float]] = []
        for name in (name for name in expression.names if name not in ("a", "b")):
            value = given.get(name, "n")
            if (number := number_of(value)) is None and value not in INPUT_AXES:
                raise OptionError(f"--input {name} is {value!r}. Use {', '.join(INPUT_AXES)} or a number.")
            inputs.append((name, value if number is None else number))
        return Function(text, tuple(inputs))
