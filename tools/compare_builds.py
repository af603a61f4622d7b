"""Shows whether a change alters any plan, or any kernel's machine code. It needs NVRTC and torch, but no GPU.

    python tools/compare_builds.py REVISION

It plans every function of the benchmark suites for an H100 and an A100, in the working tree and at that git revision,
and lists the launches that differ. Each tree describes itself, with its own copy of this file.
"""

from __future__ import annotations

import argparse
import hashlib
import io
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple
from functools import partial
from pathlib import Path

import torch
from elftools.elf.elffile import ELFFile

from tilemm.autodiff.passes import Gradient
from tilemm.backends.cuda import nvrtc
from tilemm.bench.programs import LAYERS
from tilemm.bench.suites import SUITES
from tilemm.kernels.kernel import Kernel
from tilemm.options import Options
from tilemm.plan.launch import Launch, Plan
from tilemm.plan.planner import plan
from tilemm.plan.target import Target, typical_target
from tilemm.runtime.binding import Binder
from tilemm.runtime.lowered import Lowered

ROOT = Path(__file__).parents[1]
ARCHES = "sm_90a", "sm_80"


def plans(target: Target) -> Iterator[tuple[str, Plan]]:
    for suite, cases in SUITES.items():
        for case in cases:
            bound = case.binding()
            for kernel in filter(None, case.kernels):
                if kernel.kernel != "wgmma" or target.generation == 90:
                    name = f"{case.function.name}, {case.shape} {case.dtype} {case.precision} {case.layout}"
                    options = Options(kernel=kernel, precision=case.precision)
                    yield f"{suite}: {name}, {kernel.kernel}", plan(bound.chain, bound.layouts, target, options)
    for layer in LAYERS:
        sizes = dict(zip("mnk", layer.sizes, strict=True))
        shapes = [tuple(sizes[axis] for axis in axes) for axes in layer.shapes[: -1 if layer.trains else None]]
        arrays = tuple(torch.empty(shape, dtype=torch.bfloat16) for shape in shapes)
        bound = Binder(partial(layer.function, torch.nn.functional)).bind(arrays, {}, None, None)
        yield f"programs: {layer.name}", plan(bound.chain, bound.layouts, target, Options())

        gradient = Gradient(bound.trace.program, shapes, (), range(len(shapes)))
        if any(gradient.differentiable):
            forward = Lowered.of(gradient.forward, bound.lowered.arrays)
            program = gradient.backward(gradient.differentiable).program
            backward = Lowered.of(program, gradient.backward_inputs(forward.layouts))
            for name, one in {"forward": forward, "backward": backward}.items():
                yield f"programs: {layer.name}, {name} pass", plan(one.chain, one.layouts, target, Options())


def machine_code(kernel: Kernel, arch: str) -> str:
    """A hash of the instructions and their constants. Bank 4 only lists the addresses of names, used or not."""
    sections = ELFFile(io.BytesIO(nvrtc.cached_cubin(kernel.source(), arch))).iter_sections()
    code = b"".join(section.data() for section in sections if re.match(r"\.text|\.nv\.constant[0-3]", section.name))
    assert code
    return hashlib.sha256(code).hexdigest()


def described(launch: Launch, code: str) -> dict[str, object]:
    parameters = launch.parameters
    return {
        "kernel": launch.kernel.name,
        "grid": [launch.blocks, launch.kernel.config.threads, launch.cluster, launch.shared_bytes],
        "parameters": parameters.data.hex(),
        "pointers": parameters.pointers,
        "tensor maps": [(place, astuple(tensor_map)) for place, tensor_map in parameters.maps],
        "scalars": [(place, number, dtype.name) for place, number, dtype in parameters.scalars],
        "machine code": code,
    }


def description() -> dict[str, object]:
    found: dict[str, object] = {}
    for arch in ARCHES:
        planned = dict(plans(typical_target(arch)))
        kernels = list({launch.kernel for one in planned.values() for launch in one.launches})
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            code = dict(zip(kernels, pool.map(partial(machine_code, arch=arch), kernels), strict=True))
        for name, one in planned.items():
            found[f"{arch} {name}"] = {"workspace": one.workspace_bytes, "launches": len(one.launches)}
            for number, launch in enumerate(one.launches, start=1):
                found[f"{arch} {name}, launch {number}"] = described(launch, code[launch.kernel])
    return found


def description_of(tree: Path) -> dict[str, dict[str, object]]:
    command = [sys.executable, tree / "tools" / Path(__file__).name]
    return json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(tree / "src")}))


def compare(revision: str) -> int:
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", revision, "src", "tools"], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
        before, after = description_of(Path(folder)), description_of(ROOT)
    differences = 0
    for name in before | after:
        old, new = before.get(name, {}), after.get(name, {})
        if changed := [aspect for aspect in old | new if old.get(aspect) != new.get(aspect)]:
            differences += 1
            print(f"{name}: {', '.join(changed) if old and new else 'added' if new else 'removed'}")
    print(f"{differences} of {len(before | after)} plans and launches differ.")
    return differences


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("revision", nargs="?", help="without one, it prints this tree's description as JSON")
    if revision := parser.parse_args().revision:
        sys.exit(compare(revision) > 0)
    json.dump(description(), sys.stdout)
