"""What the planner remembers from other shapes never changes a plan."""

import itertools
import random
import sys

import pytest
from harness import blank, plan_of

import tilemm as tm
from tilemm.plan.sm90 import cost

FUNCTIONS = {
    "bias": lambda x, w, y: tm.relu(x @ w.T + w[:, 0]),
    "residual": lambda x, w, y: tm.gelu(x @ w.T) + y,
    "gated": lambda x, w, y: tm.silu(x @ w.T) * (x @ (w + 1).T),
    "sum of products": lambda x, w, y: x @ w.T + x[..., :32] @ w[:, :32].T,
    "reduction": lambda x, w, y: (x @ w.T).logsumexp(-1),
    "changing K": lambda x, w, y: y.mT @ x,
}


def calls(seed, count):
    """A few layers, each at several M."""
    rng = random.Random(seed)
    while True:
        n, k = rng.choice([40, 130, 768, 4096, 50257]), rng.choice([64, 200, 1027, 4096, 65536])
        dtype, batch = rng.choice(["bfloat16", "float16", "float32"]), rng.choice([(), (), (3,)])
        options = {"precision": "tf32", "batch_invariant": rng.random() < 0.2}
        for _ in range(count):
            m = int(2 ** rng.uniform(0, 14))
            x, y = (blank(*batch, m + 1, size, dtype=dtype)[..., 1:, :] for size in (k, n))
            if rng.random() < 0.25:
                x = blank(*batch, k, m, dtype=dtype).swapaxes(-1, -2)
            yield (x, blank(n, k, dtype=dtype), y), options


def forget():
    for module in [module for name, module in sys.modules.items() if name.startswith("tilemm.plan.")]:
        for value in vars(module).values():
            if hasattr(value, "cache_clear"):
                value.cache_clear()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_plan_is_the_one_that_a_new_process_would_make(name):
    chosen = list(itertools.islice(calls(name, 4), 16))
    plans = [plan_of(FUNCTIONS[name], args, **options) for args, options in chosen]
    for (args, options), plan in zip(chosen, plans, strict=True):
        forget()
        assert plan_of(FUNCTIONS[name], args, **options) == plan


def test_a_new_m_costs_only_the_schedules_on_the_menu(monkeypatch):
    x, w, counts, count_work = blank(4096, 4096), blank(4096, 4096), [], cost.count_work
    plan_of(lambda x, w: x @ w.T, (x, w))
    monkeypatch.setattr(
        cost, "count_work", lambda found, target: counts.append(len(found)) or count_work(found, target)
    )
    rankings = []
    plan_of(lambda x, w: x @ w.T, (x[:1237], w), choose=lambda _, ranked: rankings.append(ranked) or (ranked[0], ""))
    assert len(counts) == 1 and counts[0] < 0.6 * len(rankings[0])
