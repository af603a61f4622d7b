"""What only real hardware can show: sizes, streams, graphs, threads, races and memory."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import assert_exact, integers, wide

import tilemm as tm
from tilemm.backends import cache
from tilemm.backends.cuda import driver, launcher
from tilemm.backends.cuda.memory import DeviceBuffer

pytestmark = pytest.mark.gpu
torch = pytest.importorskip("torch")


def whole(*shape, dtype=torch.float16, bound=4, seed=0):
    generator = torch.Generator("cuda").manual_seed(seed + sum(shape))
    return torch.randint(-bound, bound + 1, shape, device="cuda", generator=generator, dtype=torch.int8).to(dtype)


def exact(a, b):
    return a.double() @ b.double()


def keep_busy():
    torch.cuda._sleep(100_000_000)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "shape",
    [*((2**p,) * 3 for p in range(7, 14)), (1000, 3000, 520), (4095, 4097, 4093), (7, 5000, 3000), (200, 200, 30000)],
    ids=str,
)
def test_integers_are_exact_and_rounded_once(shape, dtype):
    m, n, k = shape
    a, b = whole(m, k, dtype=dtype), whole(n, k, dtype=dtype, seed=1)
    out = torch.full((m, n), torch.nan, dtype=dtype, device="cuda")
    assert torch.equal(tm.matmul(a, b.T, out=out), exact(a, b.T).to(dtype))


@pytest.mark.parametrize("kernel", ["shared", "register", "mma", "auto"])
def test_offsets_past_2_to_the_31(kernel):
    a = torch.zeros(65600, 32768, dtype=torch.float16, device="cuda")
    a[-1] = 1
    got = tm.matmul(a, a.new_ones(32768, 8), kernel=kernel)
    assert (got[-1] == 32768).all()
    assert not got[:-1].any()
    out = a.view(-1)[: 512 * 2048 * 2048 + 2048 * 1024].view(-1, 2048, 1024)
    tm.matmul(a.new_ones(len(out), 2048, 16), a.new_ones(len(out), 16, 1024), out=out, kernel=kernel)
    assert out.min() == out.max() == 16


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_large_integer_products_equal_cupys(dtype):
    cupy = pytest.importorskip("cupy")
    limits = np.iinfo(dtype)
    a, b = cupy.asarray(np.random.default_rng(0).integers(limits.min, limits.max, (2, 4096, 4096), dtype))
    assert cupy.array_equal(tm.matmul(a, b), a @ b)


@pytest.mark.parametrize("data", ["normal", "uniform", "log-normal"])
@pytest.mark.parametrize("depth", [4096, 32768])
def test_split_is_no_worse_than_sgemm(data, depth):
    torch.manual_seed(0)
    values = (torch.rand if data == "uniform" else torch.randn)(2, 2048, depth, device="cuda")
    a, b = values.exp() if data == "log-normal" else values
    ours, sgemm = ((got - exact(a, b.T)).norm() for got in (tm.matmul(a, b.T, precision="split"), a @ b.T))
    assert ours <= sgemm


def test_the_next_call_works_after_the_device_runs_out_of_memory():
    a, host = whole(64, 64), integers(64, 64)
    tall = torch.ones(1, 8, dtype=torch.float16, device="cuda").expand(1 << 20, 8)
    with pytest.raises(torch.OutOfMemoryError):
        tm.matmul(tall, tall.T)
    assert torch.equal(tm.matmul(a, a), exact(a, a).half())
    tall = np.ones((1 << 20, 8), np.float16)
    with pytest.raises(tm.DeviceError, match="ran out of memory"):
        tm.fuse(lambda x: ((x @ x.T) @ (x @ x.T)) @ x, device="cuda")(tall)  # a square of 2 TB stays whole
    assert_exact(tm.matmul(host, host, device="cuda"), wide(host) @ wide(host))


def test_a_call_allocates_only_its_result():
    function = tm.fuse(lambda x, w, bias, r: tm.gelu(x @ w.T + bias) + r)
    args = whole(2048, 768), whole(3072, 768), whole(3072), whole(2048, 3072)
    function(*args)
    for out in (None, args[3]):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        function(*args, out=out)
        assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before == (args[3].nbytes if out is None else 0)


def test_beyond_the_budget_a_loss_never_holds_its_logits(monkeypatch):
    monkeypatch.setenv("TILEMM_SAVE_MIB", "512")
    function = tm.fuse(lambda x, w: tm.logsumexp(x @ w.T, -1).mean())
    x, w = (torch.randn(rows, 256, device="cuda").div(4).bfloat16().requires_grad_() for rows in (16384, 32000))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function(x, w).backward()
    assert torch.cuda.max_memory_allocated() - before < 0.2 * 16384 * 32000 * 2
    expected = (x[-99:].double() @ w.double().T).softmax(-1) @ w.double() / len(x)
    torch.testing.assert_close(x.grad[-99:].double(), expected, rtol=0.01, atol=0.02 * expected.std().item())


def test_tuning_a_chain():
    x, w = whole(256, 64, bound=1), whole(128, 64, bound=1)
    hidden, largest = tm.fuse(lambda x, w: (h := tm.relu(x @ w.T), (h @ w).max(axis=1)), tune=True)(x, w)
    assert torch.equal(hidden.double(), exact(x, w.T).relu())
    assert torch.equal(largest.double(), exact(hidden, w).amax(1))


def test_warm_calls_follow_their_tensors_numbers_and_streams():
    """Large enough for clusters. Autograd's thread launches the backward pass, and a graph the last call."""
    function, kept = tm.fuse(lambda x, w, alpha: x @ w.T * alpha), []
    for seed, alpha in enumerate((1.0, 2.0, 0.5)):
        with torch.cuda.stream(torch.cuda.Stream()):
            x, w = whole(4096, 4096, bound=1, seed=seed), whole(4096, 4096, bound=1, seed=seed + 9)
            kept += [x, w]
            expected = exact(x, w.T)
            assert torch.equal(tm.matmul(x, w.T), expected.half())
            assert torch.equal(function(x, w, alpha), (expected * alpha).half())
            (gradient,) = torch.autograd.grad(function(x, trained := w.clone().requires_grad_(), alpha), trained, x)
            assert torch.equal(gradient, (exact(x.T, x) * alpha).half())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = function(x, w, 4.0)
    x.neg_()
    graph.replay()
    assert torch.equal(result, (expected * -4).half())


def test_the_callers_stream_orders_the_call():
    a, b = torch.zeros(512, 512, dtype=torch.float16, device="cuda"), whole(512, 512)
    tm.matmul(a, b)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_busy()
        a.fill_(1)
        assert torch.equal(tm.matmul(a, b), exact(a, b).half())


@pytest.mark.parametrize("shape", [(512, 512, 512), (129, 257, 131), (128, 128, 32768)], ids=str)
@pytest.mark.parametrize("tune", [False, True])
def test_graph_capture_from_the_first_call(shape, tune):
    m, n, k = shape
    a, b = whole(m, k), whole(k, n, seed=1)
    function = tm.fuse(lambda a, b: tm.relu(a @ b) - 3, tune=tune)
    graph = torch.cuda.CUDAGraph()
    garbage = DeviceBuffer(driver.device(0), 1 << 22)
    with torch.cuda.graph(graph):
        del garbage
        result = function(a, b)
    a.copy_(whole(m, k, seed=2))
    graph.replay()
    assert torch.equal(result, (exact(a, b).relu() - 3).half())


@pytest.mark.parametrize("size", [128, 1024])
def test_each_kernel_waits_for_the_one_before(size):
    """Kernels start before their predecessor ends, and here each reads what the last wrote over its input."""
    step = tm.fuse(lambda x, shift: x @ shift + 1)
    start, shift = whole(size, size), torch.eye(size, dtype=torch.float16, device="cuda").roll(1, 1)
    x, y = start.clone(), step(start, shift)
    keep_busy()
    for _ in range(100):
        step(step(x, shift, out=y), shift, out=x)
    assert torch.equal(x, start.roll(200, 1) + 200)


def test_no_race_in_the_load_pipeline():
    a, b = whole(4096, 4096, bound=1), whole(4096, 4096, bound=1, seed=1)
    expected, noise, other = exact(a, b).half(), torch.zeros(1 << 26, device="cuda"), torch.cuda.Stream()
    wrong = torch.zeros((), dtype=torch.int64, device="cuda")
    for _ in range(200):
        with torch.cuda.stream(other):
            noise.add_(1)
        wrong += (tm.matmul(a, b) != expected).sum()
    assert wrong == 0


def test_threads_with_their_own_streams():
    b = whole(256, 256)

    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream()):
            a = whole(256, 256, seed=seed)
            return all(torch.equal(tm.gemm(a, b, alpha=scale), (exact(a, b) * scale).half()) for scale in range(1, 40))

    torch.cuda.synchronize()
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


def test_a_thread_with_no_context():
    a = integers(64, 64)
    with ThreadPoolExecutor(1) as pool:
        assert_exact(pool.submit(tm.matmul, a, a, device="cuda").result(), wide(a) @ wide(a))


def test_host_arrays_are_copied_there_and_back():
    a, b, c = integers(200, 96)[::-2], integers(96, 4000)[:, :72], integers(72, 100).T
    expected = wide(a) @ wide(b) + wide(c)
    assert_exact(tm.gemm(a, b, c, device="cuda"), expected)
    assert_exact(tm.gemm(a, b, c, out=c, device="cuda:0"), expected)
    got = tm.matmul(torch.ones(8, 8), torch.ones(8, 8), device="cuda")
    assert not got.is_cuda
    assert (got == 8).all()


def test_devices_must_agree():
    a = whole(8, 8)
    with pytest.raises(tm.DeviceError, match="a is on cuda:0 and b is on the CPU"):
        tm.matmul(a, a.cpu())
    with pytest.raises(tm.DeviceError, match="only host arrays"):
        tm.matmul(a, a, device="cpu")
    with pytest.raises(tm.DeviceError, match="There is no cuda:99"):
        tm.matmul(a.cpu(), a.cpu(), device="cuda:99")


def test_operands_on_a_device_that_is_not_current():
    if driver.device_count() < 2:
        pytest.skip("needs two GPUs")
    a = whole(64, 64).to("cuda:1")
    assert torch.equal(tm.matmul(a, a), exact(a, a).half())
    assert torch.cuda.current_device() == 0
    with pytest.raises(tm.DeviceError, match="a is on cuda:1 and b is on cuda:0"):
        tm.matmul(a, a.to("cuda:0"))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int32])
def test_cupy(dtype):
    cupy = pytest.importorskip("cupy")
    a, b, bias = integers(200, 136, dtype=dtype), integers(72, 136, dtype=dtype), integers(72, dtype=dtype)
    function = tm.fuse(lambda a, b, bias: tm.relu(a @ b.T + bias))
    with cupy.cuda.Stream(non_blocking=True):
        got = function(cupy.asarray(a)[::-1], cupy.asarray(b), cupy.asarray(bias))
        assert isinstance(got, cupy.ndarray)
        assert_exact(got.get(), np.maximum(wide(a[::-1]) @ wide(b).T + bias, 0))
    with pytest.raises(tm.DTypeError, match="CuPy array and b is a torch array"):
        tm.matmul(cupy.asarray(a), torch.as_tensor(b.T, device="cuda"))


def test_new_numbers_and_sizes_compile_little():
    w = whole(512, 512)
    function = tm.fuse(lambda x, w, alpha: alpha * (x @ w) / x.shape[0])
    x, counts = whole(600, 512), [len(launcher._functions)]
    for alpha in (1.0, 2.0):
        for m in range(1, 601):
            got = function(x[:m], w, alpha * m)
            assert m % 50 or torch.allclose(got.double(), alpha * exact(x[:m], w), rtol=1e-3)
        counts.append(len(launcher._functions))
    assert counts[1] - counts[0] <= 12
    assert counts[2] == counts[1]


def test_tuning_writes_once_and_is_remembered(tmp_path, monkeypatch):
    if driver.device(0).target.generation != 90:
        pytest.skip("only Hopper has schedules to tune")
    monkeypatch.setenv("TILEMM_CACHE_DIR", str(tmp_path))
    a, b, r = (torch.ones(shape, dtype=torch.float16, device="cuda") for shape in ((256, 32), (32, 256), (256, 256)))
    function = tm.fuse(lambda a, b, r: a @ b + r, tune=True)
    assert "cost model" in function.explain(a, b, r)
    assert (function(a, b, r, out=r) == 33).all()
    assert (function(a, b, r, out=r) == 65).all()
    assert len(list((cache.directory() / "tuned").iterdir())) == 1
    assert "when it was tuned" in function.explain(a[:250], b, r[:250])
    assert "cost model" in function.with_options(tune=False).explain(a, b, r)


def test_tuning_keeps_batch_invariance():
    x, w = torch.randn(300, 4096, device="cuda").bfloat16(), torch.randn(512, 4096, device="cuda").bfloat16()
    rows = [tm.matmul(x[:m], w.T, tune=True, batch_invariant=True, out_dtype="float32")[0] for m in (1, 300)]
    assert torch.equal(*rows)


def test_fork_before_and_after_cuda_starts_with_no_framework():
    script = """
        import os, sys
        import numpy as np, tilemm as tm
        a, f = np.ones((8, 8), np.float16), tm.fuse(lambda a, b: a @ b, device="cuda")

        def in_child():
            if os.fork() == 0:
                try:
                    print(f(a, a)[0, 0], flush=True)
                except tm.DeviceError as error:
                    print(error, flush=True)
                os._exit(0)
            os.wait()

        in_child()
        f(a, a)
        in_child()
        assert not {"torch", "cupy", "jax"} & set(sys.modules)
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True, timeout=120, env=environment
    )
    assert done.returncode == 0, done.stderr
    first, second = done.stdout.splitlines()
    assert first == "8.0"
    assert "spawn" in second
