"""What the cost model takes on an H100, and that the kernels compiled ahead are those that the calls need."""

from functools import partial

import pytest
import torch
from harness import ROOT
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F

import tilemm.torch
from tilemm.backends.cpu import backend as cpu
from tilemm.backends.cuda import nvrtc
from tilemm.bench.results import Results
from tilemm.frameworks.torch.backend import compiling_ahead, passes
from tilemm.frameworks.torch.backend.policy import Policy
from tilemm.options import Options
from tilemm.plan.planner import plan
from tilemm.plan.target import typical_target

H100 = typical_target("sm_90a")


def explained(function, *shapes, dtype=torch.bfloat16, trains=False):
    """On tensors with no memory, so that sizes can be real ones."""
    with FakeTensorMode():
        return tilemm.torch.explain(function, *(torch.empty(s, dtype=dtype, requires_grad=trains) for s in shapes))


def test_a_bare_product_is_taken_only_where_it_was_measured_to_gain():
    rows = [row for row in Results.read(ROOT / "docs/results/plain.json").rows if " of " not in row.shape]
    taken = set()
    for row in (row for row in rows if row.layout == "NT"):
        m, n, k = map(int, row.shape.split("x"))
        if " x taken" in explained(F.linear, (m, k), (n, k), dtype=getattr(torch, row.dtype)):
            taken.add(row.shape)
            assert row.microseconds < 0.99 * row.peer_microseconds["eager torch"], row.shape
    assert "1x4096x4096" in taken
    assert "nothing after it gains from fusing" in explained(F.linear, (8192, 8192), (8192, 8192))


def block(x, w, gain, up):
    h = x + x @ w
    return h, F.silu(F.linear(F.rms_norm(h, gain.shape, gain, 1e-6), up))


@pytest.mark.parametrize(("tokens", "folds"), [(8192, True), (1, False)])
def test_a_norm_is_folded_where_its_pass_costs_more_than_merging_its_sums(tokens, folds):
    report = explained(block, (tokens, 2048), (2048, 2048), (2048,), (4096, 2048))
    assert ("rsqrt" in report) is folds
    assert " x left" not in report


def test_a_head_is_not_charged_for_the_casts_that_autocast_needs_anyway():
    def loss(x, w):
        labels = torch.zeros(len(x), dtype=torch.int64)
        return F.cross_entropy(logits := F.linear(x, w), labels), logits

    with torch.autocast("cpu", torch.bfloat16):
        assert "with its loss" in explained(loss, (8192, 2048), (128256, 2048), dtype=torch.float32, trains=True)


def test_the_kernels_of_both_passes_are_compiled_ahead(monkeypatch):
    def function(x, w, bias, labels):
        return F.cross_entropy(F.gelu(F.linear(x, w, bias)) @ w.T, labels)

    ahead, needed, prepare, replace_all = set(), set(), cpu.CpuBackend.prepare, passes._replace_all
    policy = Policy(Options(), H100)

    def replace_and_compile(graph, found):
        replace_all(graph, found)
        for started in compiling_ahead.compile_ahead(graph, policy):
            started.result()

    def plan_for_the_card_too(self, chain, layouts, options):
        needed.update(launch.kernel.source() for launch in plan(chain, layouts, H100, options).launches)
        return prepare(self, chain, layouts, options)

    monkeypatch.setattr(nvrtc, "cached_cubin", lambda source, arch: ahead.add(source))
    monkeypatch.setattr(passes, "_replace_all", replace_and_compile)
    monkeypatch.setattr(cpu.CpuBackend, "prepare", plan_for_the_card_too)
    torch.compiler.reset()
    floats = (torch.ones(shape, dtype=torch.bfloat16, requires_grad=True) for shape in ((4096, 64), (64, 64), (64,)))
    compiled = torch.compile(function, backend=partial(passes.rehearse, policy=policy, show=lambda *_: None))
    compiled(*floats, torch.zeros(4096, dtype=torch.int64)).backward()
    assert len(needed) > 3
    assert ahead == needed
