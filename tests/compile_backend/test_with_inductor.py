"""What torch.compile's users have, through the whole of Inductor."""

import copy
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import ROOT, python
from torch import nn
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import run_and_get_code
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tilemm as tm
import tilemm.torch
from tilemm.frameworks.torch.backend.policy import Policy


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(x)))


def gradients(model, x):
    y = model(x)
    return y, *torch.autograd.grad(y, list(model.parameters()), torch.ones_like(y))


def ops_in(call):
    """The result, and how often the code that Inductor wrote calls the op."""
    result, code = run_and_get_code(call)
    return result, "".join(code).count("= torch.ops.tilemm.fused_directly(")


def test_a_module_keeps_its_parameters_its_hooks_and_its_tied_weights_as_sizes_change():
    model = nn.Sequential(Block(), Block())
    model[1].up.weight = model[0].up.weight
    model[0].up.register_forward_hook(lambda module, args, result: result * 2)
    plain, before = copy.deepcopy(model), dict(model.state_dict(keep_vars=True))
    model.compile(backend=tilemm.torch.backend(device="cpu"), dynamic=True, fullgraph=True)
    got, count = ops_in(lambda: gradients(model, torch.ones(3, 5, 16)))
    assert count == 4 + 7  # the first layer's input wants no gradient
    torch.testing.assert_close(got, gradients(plain, torch.ones(3, 5, 16)))
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(*(gradients(one, torch.ones(7, 2, 16).cumsum(1)) for one in (model, plain)))
    assert all(tensor is before[name] for name, tensor in model.state_dict(keep_vars=True).items())


def test_a_size_that_no_argument_of_the_op_has():
    def function(x, w):
        rows = x.flatten(0, 1).sort(0).values
        return (rows @ w).view(*x.shape[:2], -1).transpose(0, 1).contiguous()

    compiled = torch.compile(function, backend=tilemm.torch.backend(device="cpu"), dynamic=True)
    for shape in [(3, 5, 8), (4, 9, 8)]:
        x, w = torch.randn(shape), torch.randn(8, 6)
        torch.testing.assert_close(compiled(x, w), function(x, w))


def test_graph_breaks_and_a_checkpoint_with_dropout():
    def function(x, w):
        y = checkpoint(lambda x: F.dropout(x @ w, 0.5) @ w, x, use_reentrant=False)
        torch._dynamo.graph_break()
        return y @ w

    x = torch.ones(32, 32, requires_grad=True)
    y = torch.compile(function, backend=tilemm.torch.backend(device="cpu"))(x, torch.eye(32))
    assert set(y.unique().tolist()) == {0, 2}
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


def test_modes_options_and_the_users_own_pass():
    class Counting(CustomGraphPass):
        products = 0

        def __call__(self, graph):
            Counting.products += len(graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default))

        def uuid(self):
            return None

    a, backend = torch.randn(8, 8), tilemm.torch.backend(device="cpu")
    for settings in ({"mode": "reduce-overhead"}, {"options": {"post_grad_custom_pre_pass": Counting()}}):
        got, count = ops_in(lambda: torch.compile(lambda a: (a @ a).relu(), backend=backend, **settings)(a))  # noqa: B023
        torch.testing.assert_close((got, count), ((a @ a).relu(), 1))
    assert Counting.products == 1
    with pytest.raises(Exception, match=r"no option 'precision'.*tilemm\.torch\.backend"):
        torch.compile(lambda a: a @ a, backend="tilemm", options={"precision": "tf32"})(a)


@pytest.mark.parametrize("options", [{"out_dtype": "float16"}, {"device": "tpu"}, {"fast": True}])
def test_wrong_options_are_refused_at_once(options):
    with pytest.raises(tm.OptionError, match=next(iter(options))):
        tilemm.torch.backend(**options)


def test_it_follows_torchs_float32_precision():
    before, found = torch.get_float32_matmul_precision(), []
    for precision in ("highest", "high"):
        torch.set_float32_matmul_precision(precision)
        try:
            found.append(tilemm.torch.explain(lambda a: (a @ a.T).tanh(), torch.ones(4096, 64)))
            assert Policy(tilemm.torch.backend().options).allows_tf32 is (precision == "high")
        finally:
            torch.set_float32_matmul_precision(before)
    assert "left   4096x4096x64 float32: cuBLAS is faster on exact float32" in found[0]
    assert "taken  4096x4096x64 float32 with tanh" in found[1]


def test_explain_has_both_passes_and_counts_identical_layers():
    model = nn.Sequential(Block(64), Block(64)).bfloat16()
    forward, backward = tilemm.torch.explain(model, torch.ones(16384, 64, dtype=torch.bfloat16)).split("\n\n")[1:]
    assert "   2 x taken  16384x256x64 bfloat16 with gelu: " in forward
    assert "   2 x taken  16384x256x64 bfloat16 with gelu, gelu_backward, sum: " in backward
    assert "   2 x left   64x256x16384 bfloat16: nothing after it gains" in backward
    assert tilemm.torch.explain(torch.relu, torch.ones(3)) == "torch.compile found no product."


def test_ddp_and_fsdp2_on_two_gloo_ranks(tmp_path):
    def rank(number):
        worker = ROOT / "tests/compile_backend/distributed_worker.py"
        return python(worker, tmp_path / "store", number, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

    with ThreadPoolExecutor(2) as pool:
        for done in pool.map(rank, range(2)):
            assert done.returncode == 0, done.stderr


IN_A_NEW_PROCESS = """
    import sys, torch
    from torch._dynamo.utils import counters

    def function(a):
        return a @ a + 1

    a = torch.ones(4, 4)
    if sys.argv[1] == "first":
        torch.compile(lambda a: a @ a, backend="tilemm")(a)  # by the entry point
        assert torch.ops.tilemm.fused
    import tilemm.torch
    from tilemm.frameworks.torch.backend import passes

    for version in ("the same", sys.argv[1]):
        torch.compiler.reset()
        counters.clear()
        passes._version = lambda: version
        assert torch.compile(function, backend=tilemm.torch.backend(device="cpu"))(a).eq(5).all()
        print(counters["aot_autograd"]["autograd_cache_hit"], end="")
"""


def test_the_entry_point_and_caches_that_are_keyed_on_the_version(tmp_path):
    def hits(name):
        done = python("-c", textwrap.dedent(IN_A_NEW_PROCESS), name, TORCHINDUCTOR_CACHE_DIR=str(tmp_path))
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert (hits("first"), hits("second")) == ("00", "10")


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_on_the_gpu(mode):
    model, x = Block(512).cuda().bfloat16(), torch.randn(4096, 512, device="cuda").bfloat16()
    compiled, wide = torch.compile(model, backend="tilemm", mode=mode), copy.deepcopy(model).double()
    _, count = ops_in(lambda: gradients(compiled, x))
    assert count >= 2 or torch.cuda.get_device_capability() != (9, 0)
    for step in range(3):  # the last replays a CUDA graph
        torch.compiler.cudagraph_mark_step_begin()
        for got, exact in zip(gradients(compiled, x + step), gradients(wide, (x + step).double()), strict=True):
            assert (got - exact).norm() < 0.01 * exact.norm()


def test_an_input_keeps_the_layout_that_its_region_was_planned_for(monkeypatch):
    """Inductor would lay the cosines out as their transposed angles are."""

    def rotated(x, w, angles):
        return (x @ w) * angles.T.contiguous().cos()

    seen, direct = [], torch.ops.tilemm.fused_directly
    monkeypatch.setattr(torch.ops.tilemm, "fused_directly", lambda *args: seen.extend(args[0]) or direct(*args))
    args = torch.randn(3, 32, 8), torch.randn(8, 16), torch.randn(16, 32)
    torch.testing.assert_close(
        torch.compile(rotated, backend=tilemm.torch.backend(device="cpu"))(*args), rotated(*args)
    )
    assert [x.stride() for x in seen if x.shape == (32, 16)] == [(16, 1)]
