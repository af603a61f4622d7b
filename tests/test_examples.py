"""Each example checks itself against its usual implementation, and fails if they differ."""

import importlib.util
import runpy

import pytest
from harness import ROOT, python

NEEDS = {"llama_mlp": "transformers", "token_loss": "torch", "kmeans_digits": "sklearn", "rbf_kernel": "sklearn"}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", NEEDS)
def test_example(name, device, capsys):
    pytest.importorskip(NEEDS[name])
    runpy.run_path(ROOT / "examples" / f"{name}.py")["main"](device)
    assert "matches" in capsys.readouterr().out


def test_gpt2s_first_layer():
    if not importlib.util.find_spec("transformers"):
        pytest.skip("needs transformers")
    done = python(ROOT / "examples" / "gpt2_mlp.py")
    if "OSError" in done.stderr and "huggingface.co" in done.stderr:
        pytest.skip("the weights cannot be downloaded")
    assert done.returncode == 0, done.stderr
    assert "It matches transformers." in done.stdout
