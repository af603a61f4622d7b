"""Each example checks itself against its usual implementation, and fails if they differ."""

import copy
import importlib.util
import runpy
import socket

import pytest
import torch
from harness import ROOT, python

from tilemm.backends.cuda import driver

NEEDS = {"llama_mlp": "transformers", "token_loss": "torch", "kmeans_digits": "sklearn", "rbf_kernel": "sklearn"}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", NEEDS)
def test_example(name, device, capsys):
    pytest.importorskip(NEEDS[name])
    runpy.run_path(ROOT / "examples" / f"{name}.py")["main"](device)
    assert "matches" in capsys.readouterr().out


@pytest.mark.parametrize("name", [path.stem for path in sorted(ROOT.glob("examples/classic_*.py"))])
@pytest.mark.parametrize("device", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_classic(name, device, capsys, monkeypatch):
    if device == "emulator" and driver.device_count():
        pytest.skip("it takes the GPU where there is one")
    pytest.importorskip("tensorflow" if "tensorflow" in name else "torch")
    monkeypatch.syspath_prepend(ROOT / "examples")
    runpy.run_path(ROOT / "examples" / f"{name}.py", run_name="__main__")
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


@pytest.mark.parametrize("name", ["gpt2_mlp", "gpt2_fused"])
def test_gpt2_with_its_published_weights(name):
    if not importlib.util.find_spec("transformers"):
        pytest.skip("needs transformers")
    done = python(ROOT / "examples" / f"{name}.py")
    if "OSError" in done.stderr and "huggingface.co" in done.stderr:
        pytest.skip("the weights cannot be downloaded")
    assert done.returncode == 0, done.stderr
    assert "It matches transformers." in done.stdout


def test_a_patched_model_can_be_copied_and_given_adapters(monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.syspath_prepend(ROOT / "examples")
    config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=32, bos_token_id=0, eos_token_id=0)
    plain = transformers.GPT2LMHeadModel(config).double().eval()
    importlib.import_module("gpt2_fused").fuse_model(original := copy.deepcopy(plain))
    twin, tokens = copy.deepcopy(original), torch.arange(8)[None]
    for model in (plain, twin):
        first, second = (block.mlp for block in model.transformer.h)
        first.c_fc = torch.nn.Sequential(first.c_fc, torch.nn.Tanh())
        second.c_proj.register_forward_hook(lambda layer, args, result: 3 * result)
        model(tokens).logits.square().sum().backward()
    assert all(parameter.grad is None for parameter in original.parameters())
    torch.testing.assert_close(*([parameter.grad for parameter in model.parameters()] for model in (twin, plain)))
