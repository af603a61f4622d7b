"""Runs torch's own OpInfo samples for its product functions through `tm.fuse`, and compares values and gradients.

The samples come from the installed torch, which needs `expecttest` to import them.
"""

from __future__ import annotations

import argparse
import random
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import tilemm as tm

FUNCTIONS = (
    *("matmul", "mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addbmm", "addmv", "einsum", "tensordot", "cdist"),
    *("outer", "inner", "nn.functional.linear", "nn.functional.bilinear", "linalg.multi_dot"),
)
WIDER = {torch.int8: torch.int32, torch.uint8: torch.int32}  # a product of bytes is int32 here, and wraps in torch
# Of the largest element, against torch in double precision. Distances by a product cancel, in torch too.
_ULPS, _ULPS_OF_DISTANCES = 16, 512


def samples(names: list[str], device: str) -> Iterator[tuple[Any, Any, Any]]:
    for op in (op for op in op_db if op.name in names):
        for dtype in sorted(op.supported_dtypes("cpu"), key=str):
            if dtype.itemsize == 1 and dtype.is_floating_point:
                continue
            torch.manual_seed(0)
            wants_gradients = dtype in op.supported_backward_dtypes("cpu")
            for sample in op.sample_inputs(device, dtype, requires_grad=wants_gradients):
                yield op, dtype, sample


def outcome(function: Callable[..., Any], arguments: Any) -> list[Any]:
    """The result, and then the gradients."""
    result, wanted = function(*arguments), [x for x in tree_leaves(arguments) if getattr(x, "requires_grad", False)]
    if not result.requires_grad:
        return [result]
    weights = torch.arange(result.numel(), device=result.device).reshape(result.shape) % 5 - 2
    upstream = (weights * (1 + 2j if result.is_complex() else 1)).to(result.dtype)
    return [result, *torch.autograd.grad(result, wanted, upstream, materialize_grads=True)]


def widened(x: Any) -> Any:
    if not (x.is_floating_point() or x.is_complex()):
        return x.cpu()
    return x.detach().to("cpu", torch.promote_types(x.dtype, torch.float64)).requires_grad_(x.requires_grad)


def check(op: Any, dtype: Any, sample: Any, options: dict[str, Any]) -> None:
    def function(first: Any, args: Any, kwargs: Any) -> Any:
        return op.op(first, *args, **kwargs)

    ulps = _ULPS_OF_DISTANCES if op.name == "cdist" else _ULPS
    arguments = sample.input, sample.args, sample.kwargs
    got = outcome(tm.fuse(function, **options), arguments)
    assert all(found.dtype in (dtype, WIDER.get(dtype)) for found in got), f"the result is {got[0].dtype}"
    for found, exact in zip(got, outcome(function, tree_map_only(torch.Tensor, widened, arguments)), strict=True):
        is_exact = not (dtype.is_floating_point or dtype.is_complex) or not exact.numel()
        allowance = (
            0 if is_exact else ulps * torch.finfo(dtype).eps * max(1, exact.detach().abs().nan_to_num().max().item())
        )
        torch.testing.assert_close(found.to("cpu", exact.dtype), exact, rtol=0, atol=allowance, equal_nan=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("functions", nargs="*", default=FUNCTIONS)
    parser.add_argument("--device", default="cpu", choices=("cpu", "emulator", "cuda"))
    parser.add_argument("--most", type=int, help="samples of each function, drawn by the seed. By default, all.")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    passed, failed = Counter[str](), Counter[str]()
    for name in given.functions:
        found = list(samples([name], "cuda" if given.device == "cuda" else "cpu"))
        for op, dtype, sample in random.Random(given.seed).sample(found, min(len(found), given.most or len(found))):
            try:
                check(op, dtype, sample, {"device": given.device})
                passed[name] += 1
            except Exception as error:
                failed[name] += 1
                print(f"{name} {sample.summary()}: {type(error).__name__}: {' '.join(str(error).split())}")
    print(f"{passed.total()} samples of {len(passed)} functions passed, and {failed.total()} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
