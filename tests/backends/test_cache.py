"""The disk cache, under races and damage. The emulator's binaries stand in for cubins: they share it."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from harness import python

import tilemm as tm
from tilemm.backends import cache

SCRIPT = """
import sys, numpy as np, tilemm as tm
s = float(sys.argv[1])
print(tm.fuse(lambda x: x @ x.T * s, device="emulator", kernel="naive")(np.ones((4, 8), np.float32))[0, 0])
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEMM_CACHE_DIR", str(tmp_path))
    return tmp_path


def call(scale):
    done = python("-c", SCRIPT, scale)
    assert done.returncode == 0, done.stderr
    return float(done.stdout)


def test_processes_race_and_entries_are_damaged(folder):
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(call, range(3))) == [8 * scale for scale in range(3)]
    entries = list((folder / "kernels").iterdir())
    assert len(entries) == 2  # the machine, and one kernel for every scale
    for entry, share in zip(entries, (0.5, 0), strict=True):
        entry.write_bytes(entry.read_bytes()[: int(entry.stat().st_size * share)])
    assert call(5) == 40


def test_a_folder_that_cannot_be_made(folder, monkeypatch):
    (folder / "file").touch()
    monkeypatch.setenv("TILEMM_CACHE_DIR", str(folder / "file" / "cache"))
    assert cache.built("key", lambda: b"built") == b"built"


def test_a_call_works_where_the_cache_takes_no_more_files(folder, monkeypatch):
    def refuse(**_):
        raise PermissionError  # a folder's mode would not stop root

    monkeypatch.setattr(cache, "tempfile", SimpleNamespace(mkstemp=refuse))
    function = tm.fuse(lambda x: x @ x.T * 7 - 3, device="emulator", kernel="naive")
    assert (function(np.ones((4, 8), np.float32)) == 53).all()
    assert cache.usage() == (0, 0)


def test_an_entry_is_built_once(folder):
    assert [cache.built(key, lambda i=i: bytes([i])) for i, key in enumerate("aab")] == [b"\0", b"\0", b"\2"]


def test_a_folder_that_others_can_write_is_not_trusted(folder):
    cache.write("kernels", "key", b"code")
    (folder / "kernels").chmod(0o777)
    assert cache.read("kernels", "key") is None


def test_it_is_bounded_and_clearing_spares_other_files(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 1000)
    for number in range(10):
        cache.write("kernels", str(number), bytes(300))
    assert cache.usage()[0] == 3
    (folder / "kernels" / "notes.txt").touch()
    cache.clear()
    assert [path.name for path in (folder / "kernels").iterdir()] == ["notes.txt"]


def test_entries_are_their_users_alone(folder):
    cache.write("kernels", "key", b"code")
    assert not any(path.stat().st_mode & 0o077 for path in folder.rglob("*"))


def test_a_changed_bit_or_an_entry_under_another_name_is_a_miss(folder):
    cache.write("kernels", "first", b"one")
    (first,) = (folder / "kernels").iterdir()
    cache.write("kernels", "second", b"two")
    (second,) = set((folder / "kernels").iterdir()) - {first}
    second.write_bytes(first.read_bytes())
    first.write_bytes(first.read_bytes()[:-1] + b"d")
    assert cache.read("kernels", "first") is cache.read("kernels", "second") is None


@pytest.mark.parametrize("fate", ["SIG_DFL", "SIG_IGN"], ids=["killed", "disk full"])
def test_a_write_that_stops_halfway(folder, monkeypatch, fate):
    """At the limit of a file's size, the system kills the process, or fails the write if that is ignored."""
    cache.write("kernels", "key", b"old")
    script = f"""if True:
        import resource, signal
        from tilemm.backends import cache
        signal.signal(signal.SIGXFSZ, signal.{fate})
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        cache.write("kernels", "key", bytes(9999))
        print(len(cache.built("other", lambda: bytes(9999))))
    """
    done = python("-c", script)
    assert (done.stdout, cache.usage()[0]) == (("9999\n", 1) if fate == "SIG_IGN" else ("", 2))
    assert (cache.read("kernels", "key"), cache.read("kernels", "other")) == (b"old", None)
    monkeypatch.setattr(cache, "_ABANDONED_SECONDS", -1)
    cache.write("kernels", "key", b"new")
    assert (cache.read("kernels", "key"), cache.usage()[0]) == (b"new", 1)
