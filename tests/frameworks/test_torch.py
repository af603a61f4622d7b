"""Fused functions under torch's compiler, exporter and modes."""

import cProfile
import json
import pstats
import sys
from functools import partial

import pytest
import torch
from harness import ROOT, python
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import tilemm as tm
import tilemm.torch

SCALE, MODE = 2.0, "relu"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.compiler.reset()
    torch.manual_seed(0)
    return request.param


def plain_mlp(x, w, bias, v):
    return x + F.gelu(F.linear(x, w, bias)) @ v / x.shape[-2]


mlp = tm.fuse(plain_mlp)


def arguments(device, rows=6, dtype=torch.float64):
    shapes = (2, rows, 8), (16, 8), (16,), (16, 8)
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]


def assert_same(ours, theirs, args, **tolerances):
    found, expected = ours(*args), theirs(*args)
    upstream = torch.randn_like(expected)
    gradients = (torch.autograd.grad(result, args, upstream) for result in (found, expected))
    torch.testing.assert_close(found, expected, **tolerances)
    torch.testing.assert_close(*gradients, **tolerances)


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_one_whole_graph_serves_every_size(device, compiler):
    counter = CompileCounterWithBackend(compiler)
    compiled = torch.compile(lambda *args: mlp(*args), fullgraph=True, dynamic=True, backend=counter)
    for rows in (6, 7, 33):
        assert_same(compiled, plain_mlp, arguments(device, rows))
    assert counter.frame_count == 1


def test_sizes_that_steer_the_function_or_broadcast_are_checked_again(device):
    def function(x, w, y):
        gate, up = (x @ w.T).chunk(2, dim=-1)
        return (F.silu(gate) * up)[1:] * y

    compiled = torch.compile(tm.fuse(function), fullgraph=True, dynamic=True, backend="aot_eager")
    for m, n, rows in ((5, 6, 4), (7, 6, 6), (7, 10, 6), (7, 10, 1), (2, 10, 3)):
        shapes = (m, 3), (n, 3), (rows, n // 2)
        args = [torch.randn(shape, device=device, dtype=torch.float64, requires_grad=True) for shape in shapes]
        assert_same(compiled, function, args)


def test_globals_closures_and_numbers_never_go_stale(device, monkeypatch):
    shift = 1
    inner = tm.fuse(lambda z: z * SCALE)
    function = tm.fuse(lambda x, n: (tm.relu if MODE == "relu" else tm.abs)(inner(x @ x.T) + shift + n))
    compiled, x = torch.compile(function, fullgraph=True, backend="aot_eager"), torch.ones(2, 4, device=device)
    assert [compiled(x, n)[0, 0] for n in range(12)] == [9 + n for n in range(12)]
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    assert compiled(x, 0)[0, 0] == 21
    shift = -30
    assert compiled(x, 0)[0, 0] == 0
    monkeypatch.setitem(globals(), "MODE", "abs")
    assert compiled(x, 0)[0, 0] == 10


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("trains", [False, True])
def test_a_changing_float_does_not_recompile(device, compiler, dynamic, trains, monkeypatch):
    def plain(x, w, alpha):
        return torch.tanh(x @ w.T * (alpha / 3) + SCALE)

    fused, counter = tm.fuse(plain), CompileCounterWithBackend(compiler)
    compiled = torch.compile(lambda *args: fused(*args) + 1, fullgraph=True, dynamic=dynamic, backend=counter)
    x, w = arguments(device)[:2]
    counts = []
    for alpha in (0.1, 0.2, 0.3, -1e-300, 1 / 7):
        monkeypatch.setitem(globals(), "SCALE", alpha / 2)
        with torch.set_grad_enabled(trains):
            found, expected = compiled(x, w, alpha), plain(x, w, alpha) + 1
        torch.testing.assert_close(found, expected, rtol=1e-12, atol=1e-12)
        if trains:
            torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (x, w)) for y in (found, expected)))
        counts.append(counter.frame_count)
    assert len(set(counts[0 if dynamic else 1 :])) == 1  # by default torch takes a number as fixed until it changes


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_a_changing_number_that_steers_the_function_is_checked_again(device, compiler):
    def plain(x, alpha):
        return (x @ x.mT * alpha).relu() if alpha > 0 else (x @ x.mT - alpha) ** alpha

    fused, x = tm.fuse(plain), arguments(device)[0].detach().abs().requires_grad_()
    compiled = torch.compile(lambda *args: fused(*args), fullgraph=True, backend=compiler)
    for alpha in (0.5, 1.5, -2.0, 2.5, -1.5, 0.0):
        assert_same(partial(lambda alpha, x: compiled(x, alpha), alpha), partial(plain, alpha=alpha), [x])
    by_an_int = torch.compile(lambda *args: fused(*args), fullgraph=True, backend=compiler)
    for n in (2, 3, -2, 4):
        torch.testing.assert_close(by_an_int(x, n), plain(x, n))
    gemm = torch.compile(lambda a, c, beta: tm.gemm(a, a, c, beta=beta), fullgraph=True, backend=compiler)
    a = torch.ones(2, 2, device=device)
    assert [gemm(a, a, beta)[0, 0] for beta in (0.5, 1.5, 2.5)] == [2.5, 3.5, 4.5]
    assert gemm(a, a * torch.nan, 0.0)[0, 0] == 2


@pytest.mark.gpu
def test_a_changing_float_under_cuda_graphs():
    torch.compiler.reset()
    compiled = torch.compile(lambda a, alpha: tm.gemm(a + 1, a, alpha=alpha) + 1, mode="reduce-overhead")
    a = torch.ones(64, 64, device="cuda")
    assert [compiled(a, n + 0.5)[0, 0].item() for n in range(6)] == [128 * n + 65 for n in range(6)]


def test_inductors_code_stays_off_the_dispatcher(device):
    compiled, args = torch.compile(lambda *args: mlp(*args), fullgraph=True), arguments(device)
    _, sources = run_and_get_code(lambda: compiled(*args).sum().backward())
    assert ["tilemm.fused_directly(" in source for source in sources] == [True, True]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(*args).sum().backward()
    names = {event.name for event in profile.events()}
    assert "aten::sum" in names
    assert "tilemm::fused" not in names


def test_flops_are_counted_as_for_torchs_own_products(device):
    counts = []
    for function in (mlp, plain_mlp):
        with FlopCounterMode(display=False) as counter:
            result = function(*arguments(device))
            forward = counter.get_total_flops()
            result.sum().backward()
        counts.append((forward, counter.get_total_flops()))
    assert counts[0] == counts[1] == (2 * 2 * 12 * 8 * 16, 6 * 2 * 12 * 8 * 16)


def test_flops_are_counted_in_the_call_that_defines_the_op():
    script = """if True:
        import torch, tilemm as tm
        from torch.utils.flop_counter import FlopCounterMode
        with FlopCounterMode(display=False) as counter:
            tm.matmul(torch.ones(2, 3), torch.ones(3, 5))
        assert counter.get_total_flops() == 60
    """
    done = python("-c", script)
    assert done.returncode == 0, done.stderr


def test_compiling_does_not_walk_every_imported_module(monkeypatch):
    def work():
        torch.compiler.reset()
        with cProfile.Profile() as profile:
            torch.compile(tm.fuse(lambda x: x @ x), fullgraph=True, backend="eager")(torch.ones(2, 2))
        return pstats.Stats(profile).total_calls

    before, added = min(work(), work()), 20_000
    for number in range(added):
        monkeypatch.setitem(sys.modules, f"module_{number}", sys)
    assert work() - before < added


def test_many_functions_do_not_share_a_recompile_limit(device):
    x = torch.ones(2, 2, device=device)
    for power in range(10):
        function = tm.fuse(eval(f"lambda x: x @ x * {power}"))
        assert torch.compile(function, fullgraph=True, backend="eager")(x)[0, 0] == 2 * power


def test_out_is_checked_under_a_mode_as_it_is_without():
    with FakeTensorMode():
        x = torch.ones(4, 4)
        with pytest.raises(tm.DTypeError, match="out is float32, but out_dtype is float16"):
            tm.matmul(x, x, out=x.clone(), out_dtype=torch.float16)
        with pytest.raises(tm.DTypeError, match="out is a float"):
            tm.matmul(x, x, out=0.0)


def test_built_ins_nests_and_out(device):
    function = tm.fuse(lambda x, layer, mode: {"z": (z := x @ layer["w"]), "best": z.max(dim=-1) if mode else z})

    def model(x, w, out):
        tm.gemm(x, w, x, alpha=2, beta=0.5, out=out)
        found = function(x, {"w": w}, mode="best")
        return tm.matmul(x, w, out_dtype=torch.float64), found["z"], found["best"].indices

    x, w, out, expected = torch.randn(4, 4, 4, device=device).unbind()
    got = torch.compile(model, fullgraph=True, backend="aot_eager")(x, w, out := out.clone())
    torch.testing.assert_close(got, model(x, w, expected))
    torch.testing.assert_close(out, expected)


@pytest.mark.gpu
def test_cuda_graphs_under_the_compiler():
    compiled = torch.compile(lambda *args: mlp(*args), fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        assert_same(compiled, plain_mlp, arguments("cuda"))


class Layer(torch.nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.weights = torch.nn.ParameterList(weights)

    def forward(self, x):
        return mlp(x, self.weights[0], self.weights[1], self.weights[2])  # torch 2.11 cannot unpack the list


def test_exported_models_run_and_train_in_a_new_process(device, tmp_path):
    x, *weights = arguments(device)
    for strict in (False, True):
        exported = torch.export.export(
            Layer(weights), (x.detach(),), dynamic_shapes=[{1: torch.export.Dim("rows", min=2)}], strict=strict
        )
        assert [str(node.target) for node in exported.graph.nodes if "tilemm" in str(node.target)] == [
            "tilemm.fused.default"
        ]
        torch.export.save(exported, tmp_path / f"{strict}.pt2")
    x = arguments(device, rows=11)[0]
    torch.save(
        (x.detach(), result := plain_mlp(x, *weights), *torch.autograd.grad(result.sum(), x)), tmp_path / "expected.pt"
    )
    script = """if True:
        import torch, tilemm.torch
        x, result, gradient = torch.load("expected.pt")
        for name in ("False.pt2", "True.pt2"):
            got = torch.export.load(name).module()(x.requires_grad_())
            torch.testing.assert_close((got, *torch.autograd.grad(got.sum(), x)), (result, gradient))
    """
    done = python("-c", script, cwd=tmp_path)
    assert done.returncode == 0, done.stderr


STORED = (ROOT / "tests/stored/op_v1.json").read_text()  # of relu(alpha * x @ w.T)[:, :n], and its sum, at n = 2


def test_a_stored_program_of_version_1_runs_and_checks_its_arguments():
    x = torch.ones(3, 4)
    values, total = torch.ops.tilemm.fused([x, x], [2], [0.5], STORED)
    assert (values.tolist(), total) == ([[2, 2]] * 3, 12)
    for call, message in [
        (([x, x], [3], [0.5], STORED), "steered"),
        (([x, x.double()], [2], [0.5], STORED), "these types"),
        (([x, x], [2], [0.5], json.dumps(json.loads(STORED) | {"version": 2})), "Upgrade"),
        (([x, x], [2], [0.5], STORED[:99]), "not a tilemm program"),
    ]:
        with pytest.raises(tm.TraceError, match=message):
            torch.ops.tilemm.fused(*call)


def test_the_op_keeps_torchs_rules(device):
    arrays = [torch.randn(3, 4, device=device, requires_grad=True) for _ in range(2)]
    torch.library.opcheck(torch.ops.tilemm.fused, (arrays, [2], [0.5], STORED))


def test_the_op_never_gives_a_silent_zero():
    x = torch.ones(3, 4)

    def op(x):
        return torch.ops.tilemm.fused([x, x], [2], [0.5], STORED)[1]

    expected = (op(x + 1) - op(x - 1)) / 2  # it is quadratic
    assert expected.any()
    torch.testing.assert_close(torch.func.jvp(op, (x,), (x,))[1], expected)
    with torch.autograd.forward_ad.dual_level():
        dual = op(torch.autograd.forward_ad.make_dual(x, x))
        torch.testing.assert_close(torch.autograd.forward_ad.unpack_dual(dual).tangent, expected)
    assert torch.autograd.grad(op(x.requires_grad_()).sum(), x, create_graph=True)[0].requires_grad


def test_fake_and_meta_tensors():
    function = tm.fuse(lambda x, w: ((z := x @ w.T), z.argmax(-1)))
    with FakeTensorMode():
        fake = torch.empty(5, 7, 8, dtype=torch.bfloat16), torch.empty(9, 8, dtype=torch.bfloat16)
        results = [function(*fake)]
    results.append(function(*(torch.empty(t.shape, dtype=t.dtype, device="meta") for t in fake)))
    for z, best in results:
        assert (z.shape, z.dtype, best.shape, best.dtype) == ((5, 7, 9), torch.bfloat16, (5, 7), torch.int64)
    assert "35x9x8" in function.explain(*fake)


@pytest.mark.filterwarnings("ignore")
def test_tracers_of_real_tensors_see_the_call_even_when_it_is_warm():
    function, x = tm.fuse(lambda x: x @ x), torch.ones(2, 2)
    function(x)
    assert make_fx(lambda x: function(x))(x)(3 * x)[0, 0] == 18
    assert torch.jit.trace(lambda x: function(x), x)(3 * x)[0, 0] == 18


def test_eager_calls_stay_off_the_dispatcher():
    args = arguments("cpu")
    with torch.profiler.profile() as profile:
        mlp(*args).sum().backward()
    names = {event.name for event in profile.events()}
    assert "aten::sum" in names
    assert "tilemm::fused" not in names


def test_a_model_that_0_1_0_exported_runs_and_trains():
    def plain(x, w, bias, v):
        gate, up = F.linear(0.5 * x, w, bias).chunk(2, dim=-1)
        z = (F.silu(gate) * up) @ v / x.shape[-2]
        return torch.softmax(torch.where(torch.arange(6) < 5, z, -1.0), -1), z.max(dim=-1).values

    model = torch.export.load(ROOT / "tests/stored/exported_v1.pt2").module()
    args = torch.randn(7, 4, requires_grad=True), model.w, model.bias, model.v
    assert_same(lambda x, *_: torch.column_stack(model(x)), lambda *args: torch.column_stack(plain(*args)), args)
