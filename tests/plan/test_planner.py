"""What the planner makes of a call on an H100. Nothing is compiled."""

import numpy as np
import pytest
from harness import blank, families, plan_of

import tilemm as tm
from tilemm.bench.suites import SUITES
from tilemm.plan.target import TYPICAL

X, W, V = blank(4096, 1024), blank(4096, 1024), blank(4096)


def halves(h):
    return tm.silu(h[..., :2048]) * h[..., 2048:]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, v: tm.gelu(2 * x @ w.T + v) * v[:, None],
        lambda x, w, v: tm.silu(x @ w.T) * (x @ w[:, ::1].T + 1),
        lambda x, w, v: tm.silu(x @ w.T) * (x @ x.T),
        lambda x, w, v: halves(x @ w.T + v),
        lambda x, w, v: (h := x @ w.T)[:, ::2] * h[:, 1::2],
        lambda x, w, v: (h := x @ w[:1024])[:, ::2] * h[:, 1::2],
        lambda x, w, v: (z := x @ w.T, tm.relu(z).astype(tm.float32)),
    ],
    ids=[
        "epilogue",
        "the same product twice",
        "gated",
        "halves",
        "interleaved rows",
        "interleaved columns",
        "two results",
    ],
)
def test_one_kernel_and_no_memory(function):
    plan = plan_of(function, (X, W, V))
    assert (len(plan.launches), plan.workspace_bytes) == (1, 0)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, w, v: tm.gelu(x @ w.T + v) @ w + x, ["wgmma", "wgmma"]),
        (lambda x, w, v: tm.softmax(x @ w.T), ["wgmma", "finish", "pointwise"]),
        (lambda x, w, v: sum(x[:, i : i + 128] @ w[:, i : i + 128].T for i in range(0, 768, 128)), ["wgmma"] * 3),
        (lambda x, w, v: (x * v[:, None]) @ w.T, ["pointwise", "wgmma"]),
        (lambda x, w, v: (z := x @ w.T).logsumexp(-1) - z.mean(-1) * v, ["wgmma", "finish"]),
        (lambda x, w, v: ((z := x @ w.T), z.max(axis=0), z.sum(1)), ["wgmma", "finish", "finish"]),
    ],
    ids=["mlp", "softmax", "six products", "scaled operand", "maths after reductions", "rows and columns"],
)
def test_as_few_stages_as_can_be(function, expected):
    assert families(function, X, W, V) == expected


@pytest.mark.parametrize(
    "function",
    [tm.argmin, tm.logsumexp, lambda z, axis: tm.square(z - z.mean(axis, True)).sum(axis)],
    ids=["argmin", "logsumexp", "variance"],
)
@pytest.mark.parametrize("axis", [0, 1])
def test_a_product_that_is_only_reduced_is_never_stored(function, axis):
    a, b = blank(16384, 256), blank(8192, 256)
    assert plan_of(lambda a, b: function(a @ b.T, axis), (a, b)).workspace_bytes < 0.05 * 16384 * 8192 * 2


def test_leading_dimensions_fold_into_m():
    assert "64x4096x1024" in str(plan_of(lambda x, w: x @ w.T, (blank(64, 1, 1024), W)))


@pytest.mark.parametrize("case", [*SUITES["plain"], *SUITES["unaligned"]], ids=lambda case: case.shape)
def test_workspace_is_bounded_and_odd_pitches_stay_on_the_tensor_cores(case):
    a, b = blank(case.batch, case.m, case.k), blank(case.n, case.k)
    plan = plan_of(lambda a, b: a @ b.T, (a, b))
    assert "wgmma" in families(lambda a, b: a @ b.T, a, b)
    assert plan.workspace_bytes <= (64 << 20) + (1.02 * (a.nbytes + b.nbytes) if case.k % 8 else 0)


@pytest.mark.parametrize(("n", "k", "step"), [(4096, 4096, 7), (768, 3072, 29), (14336, 4096, 29), (512, 16384, 29)])
def test_m_from_1_to_4096_compiles_at_most_16_kernels(n, k, step):
    x, w, bias = blank(4096, k), blank(n, k), blank(n)
    sizes = [*range(1, 40), *range(40, 4096, step), 4096]
    plans = (plan_of(lambda x, w, bias: tm.silu(x @ w.T + bias), (x[:m], w, bias)) for m in sizes)
    assert len({launch.kernel for plan in plans for launch in plan.launches}) <= 16


def test_stages_that_fit_only_a_small_tile():
    kernel = tm.Config("wgmma", stages=20)
    assert "20 stages" in str(plan_of(lambda x, w: x @ w.T, (X[:2], W), kernel=kernel))


def test_batch_invariance_never_splits_k():
    args = blank(16, 65536), blank(256, 65536)
    assert "split-K" in str(plan_of(lambda a, b: a @ b.T, args))
    assert "split-K" not in str(plan_of(lambda a, b: a @ b.T, args, batch_invariant=True))


def test_a_product_that_is_compared_with_its_own_maximum_is_summed_alike_both_times():
    args = blank(16, 65536), blank(256, 65536)
    assert "split-K" not in str(plan_of(lambda a, b: ((z := a @ b.T) == z.max(axis=1, keepdims=True)).sum(1), args))


def test_explain_names_each_launch_and_why():
    odd = np.ones((64, 67), np.float16)
    text = tm.fuse(lambda a: (a @ a.T).sum(0), device="emulator").explain(odd)
    assert all(
        part in text
        for part in ("1. realign", "2. wgmma: 64x64x67 in float16, tile", "stages", "why:", "3. finish", "workspace")
    )


def test_explain_plans_for_a_typical_card_unless_the_function_takes_arch():
    a, product = np.ones((512, 512), np.float16), tm.fuse(lambda a, b: a @ b)
    assert "on H100" in product.explain(a, a, arch="sm_90a")
    assert "on A100" in product.explain(a, a, arch="sm_80")
    with pytest.raises(tm.OptionError, match="Use one of"):
        product.explain(a, a, arch="sm_1")
    own = tm.fuse(lambda a, arch: a @ a if arch == "sm_80" else a + a, device="emulator")
    assert "wgmma" in own.explain(a, arch="sm_80")


def splits_through_the_workspace(m, n, k, tile):
    rankings = []
    args = blank(m, k), blank(n, k)
    plan_of(lambda a, b: a @ b.T, args, choose=lambda _, ranked: rankings.append(ranked) or (ranked[0], ""))
    own = [one for one in rankings[0] if one.tiling[:2] == tile and one.split_k.through_workspace]
    return {(one.multicast.value, one.split_k.splits) for one in own}


def test_clusters_get_the_splits_that_fill_one_wave_and_those_that_a_stored_choice_can_name():
    found = splits_through_the_workspace(384, 512, 65536, (128, 128))  # 3 x 4 tiles
    assert {((1, 1), 11), ((1, 2), 8), ((1, 2), 11), ((4, 1), 10), ((2, 4), 7)} <= found


def test_no_sm_has_room_for_more_than_its_share_of_a_float32_split():
    target = TYPICAL[90]
    for size in (256, 512, 1024):
        x = blank(size, size, dtype=tm.float32)
        main, _ = plan_of(lambda a, b: a @ b.T, (x, x.copy())).launches
        assert (target.shared_bytes + 1024) // (main.shared_bytes + 1024) == -(-main.blocks // target.sms)
