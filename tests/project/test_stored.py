"""Tuned choices and benchmark results. Each released format has a sample in `stored`, which must never change."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
from harness import ROOT, blank, plan_of

import tilemm as tm
from tilemm.backends import cache
from tilemm.backends.cuda import tuning
from tilemm.bench.results import Results
from tilemm.options import Options
from tilemm.plan.target import TYPICAL

STORED = ROOT / "tests/stored"


@pytest.fixture
def recall(tmp_path, monkeypatch):
    """Plans a layer for an H100 from the tuned choices, and tells what it would have to tune."""
    monkeypatch.setenv("TILEMM_CACHE_DIR", str(tmp_path))

    def plan():
        chooser = tuning._Recall(SimpleNamespace(target=TYPICAL[90]), Options())
        args = blank(4096, 1024), blank(4096, 1024), blank(4096)
        return str(plan_of(lambda x, w, v: tm.gelu(x @ w.T + v), args, choose=chooser)), chooser.untuned

    return plan


def test_a_tuned_choice_of_version_1_is_used(recall):
    sample = json.loads((STORED / "tuned_v1.json").read_text())
    cache.write("tuned", sample["key"], json.dumps(sample["record"]).encode())
    text, untuned = recall()
    assert ("tile 128x128" in text, "when it was tuned" in text, untuned) == (True, True, {})


def test_a_size_that_its_buckets_choice_cannot_run_is_tuned_again(recall):
    ((key, choices),) = recall()[1].items()
    tuning._remember(key, replace(choices[0], swap=True))
    assert recall()[1] == {key: choices}
    tuning._remember(key, choices[-1])
    assert (recall()[1], len(tuning._winners(key))) == ({}, 2)


def test_results_of_version_1_open_whole():
    path = STORED / "results_v1.json"
    assert json.loads(Results.read(path).to_json()) == json.loads(path.read_text())


def test_results_of_a_later_version_are_refused(tmp_path):
    (tmp_path / "later.json").write_text('{"version": 99}')
    with pytest.raises(tm.OptionError, match="Upgrade"):
        Results.read(tmp_path / "later.json")
