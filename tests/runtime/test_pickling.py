"""Fused functions in pickles, and so in saved modules and in workers' arguments."""

import copy
import functools
import inspect
import pickle

import numpy as np
import pytest
from harness import ROOT, python

import tilemm as tm


def plain(a, scale=1):
    return a @ a * scale


@tm.fuse
def decorated(a):
    return a @ a


@pytest.mark.parametrize("protocol", [2, 5])
def test_every_way_of_fusing_can_be_pickled(protocol, tmp_path):
    functions = [
        decorated,
        tm.fuse(plain),
        tm.fuse(functools.partial(plain, scale=3), out_dtype=tm.float16),
        decorated.with_options(out_dtype="float32", kernel=tm.Config("auto")),
        tm.fuse(plain).with_options(out_dtype=tm.float16).with_options(batch_invariant=True),
    ]
    assert all(inspect.isfunction(function) and copy.deepcopy(function) is function for function in functions)
    (tmp_path / "functions").write_bytes(pickle.dumps(functions, protocol))
    script = "import pickle, numpy; print([f(numpy.ones((2, 2)))[0, 0] for f in pickle.load(open('functions', 'rb'))])"
    done = python("-c", script, cwd=tmp_path, PYTHONPATH=f"{ROOT / 'src'}:{ROOT / 'tests'}:{ROOT / 'tests/runtime'}")
    assert done.stdout.strip() == str([function(np.ones((2, 2)))[0, 0] for function in functions]), done.stderr


def test_a_lambda_is_refused_as_pickle_refuses_any():
    with pytest.raises((pickle.PicklingError, AttributeError)):
        pickle.dumps(tm.fuse(lambda a: a @ a))
