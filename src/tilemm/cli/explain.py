"""`tilemm explain`."""

from typing import Annotated

import typer

from tilemm.backends.cuda import driver
from tilemm.backends.emulator.backend import emulated_target
from tilemm.bench.cases import Case
from tilemm.cli import arguments
from tilemm.errors import OptionError
from tilemm.interop.base import HOST
from tilemm.ir.dtypes import FLOAT16
from tilemm.options import Options
from tilemm.plan.planner import plan
from tilemm.plan.target import TYPICAL, Target, typical_target
from tilemm.runtime.placement import backend_for, cuda_device, emulated_generation

_DEFAULT = Case(4096, 4096, 4096, FLOAT16)
_ARCHES = ", ".join(target.arch for target in TYPICAL.values())


def explain(
    expression: Annotated[str, typer.Argument(metavar="EXPR", help="Such as 'relu(a @ b + bias)'.")],
    shape: arguments.Shapes = None,
    dtype: arguments.DTypeName = None,
    layout: arguments.LayoutName = None,
    inputs: arguments.Inputs = None,
    kernel: arguments.KernelNames = None,
    tile: arguments.Tile = None,
    precision: arguments.Precision = None,
    device: arguments.DeviceName = None,
    arch: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"Plan for a typical card of {_ARCHES}. It needs no GPU.")
    ] = None,
    source: Annotated[bool, typer.Option("--source", help="Print the CUDA source, with the plan as comments.")] = False,
) -> None:
    """Shows each launch that an expression would make, and why. It plans for this GPU, or else an H100."""
    cases = arguments.CaseOptions(expression, shape, dtype, layout, inputs, precision).cases(_DEFAULT)
    kernels = arguments.our_kernels(arguments.kernels_of(kernel, tile))
    target = _target(arch, device)
    if source and not target:
        raise OptionError("The CPU runs no CUDA source. Leave out --source, or --device.")
    for case in cases:
        bound = case.binding()
        layouts = [*case.layouts(), *(case.result_layout(*result[:2]) for result in bound.chain.results)]
        for config in kernels:
            options = Options(kernel=config, precision=case.precision)
            planned = target and plan(bound.chain, layouts, target, options)
            launches = planned or backend_for("cpu", HOST).explain(bound.chain, layouts, options)
            text = f"{case.function.name} at {case.shape}, {case.dtype} {case.layout}\n{launches}"
            print("".join(f"// {line}\n" if source else f"{line}\n" for line in text.splitlines()))
            if source and planned:
                print(planned.source())


def _target(arch: str | None, device: str | None) -> Target | None:
    if arch is not None and device is not None:
        raise OptionError("--arch and --device both choose what to plan for. Give one of them.")
    if arch is not None or (device is None and not driver.device_count()):
        return typical_target("sm_90a" if arch is None else arch)
    kind, _, detail = arguments.device_of(device).partition(":")
    if kind == "emulator":
        return emulated_target(emulated_generation(detail))
    return cuda_device(detail).target if kind == "cuda" else None
