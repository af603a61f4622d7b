"""Each example checks itself against its usual implementation, and fails if they differ."""

import importlib.util
import runpy
import socket

import pytest
from harness import ROOT, python

from tilemm.backends.cuda import driver

NEEDS = {"llama_mlp": "transformers", "token_loss": "torch", "kmeans_digits": "sklearn", "rbf_kernel": "sklearn"}
NEEDS["muon"] = "numpy"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", NEEDS)
def test_example(name, device, capsys):
    pytest.importorskip(NEEDS[name])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"](device)
    assert "matches" in capsys.readouterr().out


@pytest.mark.parametrize("name", [path.stem for path in sorted(ROOT.glob("examples/classic_*.py"))])
@pytest.mark.parametrize("device", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_classic(name, device, capsys, monkeypatch):
    if device == "emulator" and driver.device_count():
        pytest.skip("it takes the GPU where there is one")
    pytest.importorskip("tensorflow" if "tensorflow" in name else "torch")
    monkeypatch.syspath_prepend(ROOT / "examples")
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert "matches" in capsys.readouterr().out
    assert f"examples/{name}.py" in (ROOT / "README.md").read_text()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tensor_parallel_mlp(device):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    ranks = f"--nproc-per-node={2 if device == 'cpu' else 1}"
    done = python(*launch, ranks, ROOT / "examples/tensor_parallel_mlp.py", GLOO_SOCKET_IFNAME="lo", **hidden)
    assert done.returncode == 0, done.stderr
    assert "matches" in done.stdout


@pytest.mark.parametrize("name", ["gpt2_mlp", "gpt2_compiled"])
def test_gpt2_with_its_published_weights(name):
    if not importlib.util.find_spec("transformers"):
        pytest.skip("needs transformers")
    done = python(ROOT / "examples" / f"{name}.py")
    if "OSError" in done.stderr and "huggingface.co" in done.stderr:
        pytest.skip("the weights cannot be downloaded")
    assert done.returncode == 0, done.stderr
    assert "It matches transformers." in done.stdout
