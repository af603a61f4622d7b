"""The fuzzer's torch functions, undecorated, under the compile backend's passes, against eager torch in float64."""

from __future__ import annotations

import contextlib
import random
import traceback
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch

from fuzzer.cases import Case, Verdict, run_draft
from fuzzer.drafts import Draft, Rejected
from fuzzer.libraries import Torch
from fuzzer.writing import write_function
from tilemm.frameworks.torch.backend import folding
from tilemm.frameworks.torch.backend.choosing import Left
from tilemm.frameworks.torch.backend.passes import rehearse
from tilemm.frameworks.torch.backend.policy import Policy
from tilemm.options import Options

TAKEN, FOLDED = "regions of the compile backend", "norms that it folds"
_TOLERANCE = 1e-9


def run_case(case: Case) -> Verdict:
    rng, library = random.Random(case.seed), Torch("cpu")
    while True:
        with contextlib.suppress(Rejected):
            draft = write_function(rng, library, rng.choice(case.aims), False, case.focus)
            return _attempt(draft, case.device, dynamic=rng.random() < 0.3)


def _attempt(draft: Draft, device: str, dynamic: bool) -> Verdict:
    wanted = [name for name, argument in draft.arguments.items() if argument.wants_gradient]
    used, taken = dict.fromkeys(range(len(draft.results)), 1.0), []

    def note(_: str, choices: Any) -> None:
        taken.extend(choice for choice in choices if not isinstance(choice, Left))

    def run(function: Any) -> list[np.ndarray]:
        results, arguments, gradients = run_draft(draft, function, draft.wide_type, wanted, used)
        return [*results, *arguments.values(), *gradients.values()]

    def check(device: str | None) -> None:
        torch.compiler.reset()
        backend = partial(rehearse, policy=Policy(Options(device=device)), show=note)
        for got, right in zip(run(torch.compile(plain, backend=backend, dynamic=dynamic)), exact, strict=True):
            largest = abs(right.astype(float)).max(initial=1)
            np.testing.assert_allclose(got, right, rtol=0, atol=_TOLERANCE * largest, strict=True)

    plain = draft.function(dropout=lambda x, p, key: x * (1 - p))
    try:
        exact = run(plain)
    except RuntimeError as error:  # autograd refuses many functions that write in place
        raise Rejected from error
    try:
        with mock.patch.object(folding, "move_scale", wraps=folding.move_scale) as moves:
            check(device)
    except Exception:
        finding = traceback.format_exc(-6)
        try:
            check(None)
        except Exception:  # torch.compile fails on it with no region taken too
            return Verdict(refused=True)
        arrays = [f"{name}: {a.dtype}{a.values.shape} {a[2:5]}" for name, a in draft.arguments.items()]
        return Verdict(finding="\n".join([f"dynamic={dynamic}", draft.text, *arrays, str(draft.numbers), finding]))
    return Verdict(
        paths={path for path, count in ((TAKEN, taken), (FOLDED, moves.call_count)) if count}, gradients=len(wanted)
    )
