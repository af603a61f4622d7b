"""Runs the first MLP of GPT-2 as two fused calls, on a real sentence, and compares it with transformers.

python examples/gpt2_mlp.py                    # downloads openai-community/gpt2
python examples/gpt2_mlp.py --device cuda
python examples/gpt2_mlp.py --save layer.npz   # then --load layer.npz on a machine that is offline
"""

import argparse
import sys

import numpy as np

import tilemm as tm

MODEL = "openai-community/gpt2"
SENTENCE = "The lighthouse keeper counted the ships each night, and every morning the number was one too many."


@tm.fuse
def expand(x, weight, bias):
    return tm.gelu(x @ weight + bias, approximate="tanh")


@tm.fuse
def project(hidden, weight, bias):
    return hidden @ weight + bias


def record_layer():
    """The layer's published weights, what it receives for the sentence, and what transformers makes of that."""
    import torch
    from transformers import AutoModel, AutoTokenizer

    model = AutoModel.from_pretrained(MODEL, dtype=torch.float32).eval()
    mlp = model.h[0].mlp
    layer = {name: value.numpy() for name, value in mlp.state_dict().items()}
    mlp.register_forward_hook(lambda _, args, result: layer.update(x=args[0].numpy(), expected=result.numpy()))
    with torch.no_grad():
        model(**AutoTokenizer.from_pretrained(MODEL)(SENTENCE, return_tensors="pt"))
    return layer


def run_layer(layer, dtype, device):
    arrays = {name: value.astype(dtype) for name, value in layer.items()}
    hidden = expand.with_options(device=device)(arrays["x"], arrays["c_fc.weight"], arrays["c_fc.bias"])
    return project.with_options(device=device)(hidden, arrays["c_proj.weight"], arrays["c_proj.bias"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu", help="cpu, cuda or emulator")
    parser.add_argument("--save", metavar="FILE")
    parser.add_argument("--load", metavar="FILE")
    options = parser.parse_args()
    layer = dict(np.load(options.load)) if options.load else record_layer()
    if options.save:
        np.savez(options.save, **layer)

    # transformers ran in float32. The shorter types also round the weights, which costs an epsilon or two.
    for dtype, tolerance in ((tm.float32, 1e-5), (tm.float16, 2e-3), (tm.bfloat16, 1.6e-2)):
        difference = np.abs(run_layer(layer, dtype, options.device).astype(np.float32) - layer["expected"])
        error = (difference / np.abs(layer["expected"]).max(axis=-1, keepdims=True)).max()
        print(f"{dtype} on {options.device}: off by at most {error:.1e} of a token's largest value")
        if not error <= tolerance:
            sys.exit(f"That is more than {tolerance}.")
    print("It matches transformers.")


if __name__ == "__main__":
    main()
