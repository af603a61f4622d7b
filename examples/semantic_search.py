"""Searches the documentation of Python's own library by meaning, with all-MiniLM-L6-v2's embeddings.

python examples/semantic_search.py [cpu|cuda]
"""

import importlib
import inspect
import sys

import numpy as np
import torch

import tilemm as tm

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MODULES = "random", "shutil", "statistics"
QUESTIONS = "delete a folder and everything in it", "put a list in a random order", "how much space is left on a drive"


@tm.fuse
def search(questions, corpus, k):
    cosines = (questions @ corpus.T) / (questions.norm(dim=-1)[:, None] * corpus.norm(dim=-1))
    return tm.topk(cosines, k)


def summaries():
    """The first line that describes each function, by the function's name."""
    members = ((f"{name}.{own}", x) for name in MODULES for own, x in vars(importlib.import_module(name)).items())
    public = ((name, inspect.getdoc(x)) for name, x in members if inspect.isroutine(x) and "._" not in name)
    return {name: text.splitlines()[0] for name, text in public if text}


@torch.no_grad()
def embedded(texts, device):
    from transformers import AutoModel, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(MODEL)(texts, padding=True, return_tensors="pt").to(device)
    states, mask = AutoModel.from_pretrained(MODEL).to(device)(**tokens)[0], tokens["attention_mask"][..., None]
    return ((states * mask).sum(1) / mask.sum(1)).half()


def main(device="cpu"):
    from sklearn.neighbors import NearestNeighbors

    names, texts = zip(*summaries().items(), strict=True)
    questions, corpus = embedded([*QUESTIONS, *texts], device).split([len(QUESTIONS), len(texts)])
    cosines, indices = search(questions, corpus, 3)
    for question, found in zip(QUESTIONS, indices.tolist(), strict=True):
        print(f"{question}: {', '.join(names[index] for index in found)}")

    theirs = NearestNeighbors(n_neighbors=3, metric="cosine").fit(corpus.cpu().double())
    np.testing.assert_allclose(cosines.cpu(), 1 - theirs.kneighbors(questions.cpu().double())[0], atol=2e-3)
    print("It matches scikit-learn's NearestNeighbors.")


if __name__ == "__main__":
    main(*sys.argv[1:])
