"""Measures a small model's perplexity in each quantised format, beside bfloat16's. Needs torch and transformers.

python tools/measure_perplexity.py docs/results/perplexity.json

The text is the start of the data model in Python's language reference, which comes with Python.
"""

from __future__ import annotations

import copy
import hashlib
import json
import math
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import tilemm as tm
import tilemm.torch
from tilemm.bench.machine import describe_machine

FORMAT_VERSION = 1
MODEL = "HuggingFaceTB/SmolLM2-135M"
TOPICS = "objects", "types"
WINDOWS, WINDOW_TOKENS = 8, 512
VARIANTS: list[tuple[str, dict[str, Any]]] = [
    ("int8", {}),
    ("float8", {}),
    ("float8", {"block": (128, 128)}),
    ("int4", {}),
    ("int4", {"zero_point": True}),
    ("int4", {"group": 32, "zero_point": True}),
    ("nf4", {}),
    ("mxfp4", {}),
    ("nvfp4", {}),
]


def perplexity(model: Any, windows: torch.Tensor) -> float:
    """Activations are float32, so only the weights differ. Most CPUs are also far slower in bfloat16."""
    model = copy.deepcopy(model).float()
    with torch.no_grad():
        losses = [float(model(tokens, labels=tokens, use_cache=False).loss) for tokens in windows.split(4)]
    return math.exp(sum(losses) / len(losses))


def bits_for_each_weight(model: Any) -> float:
    weights = [module for module in model.modules() if isinstance(module, tm.Quantized)]
    return 8 * sum(weight.nbytes for weight in weights) / sum(math.prod(weight.shape) for weight in weights)


def measure() -> dict[str, Any]:
    dense = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    text = " ".join(" ".join(topics[name] for name in TOPICS).split())
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", verbose=False).input_ids
    windows = tokens[0, : WINDOWS * WINDOW_TOKENS].reshape(WINDOWS, WINDOW_TOKENS)
    rows = [{"format": "bfloat16", "options": {}, "bits": 16, "perplexity": perplexity(dense, windows)}]
    for format, options in VARIANTS:
        model = tilemm.torch.quantize(copy.deepcopy(dense), format, **options)
        found = {"bits": bits_for_each_weight(model), "perplexity": perplexity(model, windows)}
        rows.append({"format": format, "options": options, **found})
        print(rows[-1], file=sys.stderr)
    return {
        "version": FORMAT_VERSION,
        "machine": describe_machine(None) | {"transformers": transformers.__version__},
        "model": MODEL,
        "windows": list(windows.shape),
        "tokens_sha256": hashlib.sha256(windows.numpy().tobytes()).hexdigest(),  # the text changes with Python
        "rows": rows,
    }


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(f"{json.dumps(measure(), indent=1)}\n")
