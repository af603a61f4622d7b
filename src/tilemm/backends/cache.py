"""The disk cache of compiled kernels and tuned choices.

An entry is a file named by the hash of its key, and holds a checksum and then the data. It appears by an atomic
rename, so processes need no lock. A damaged entry is a miss, and a cache that cannot be written is skipped.
"""

from __future__ import annotations

import hashlib
import os
import stat
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

MAX_BYTES = 1 << 30
_ABANDONED_SECONDS = 3600  # a half-written file this old is from a process that was killed
_CHECKSUM_BYTES = 32
_SECTIONS = ("kernels", "tuned")


def directory() -> Path:
    if chosen := os.environ.get("TILEMM_CACHE_DIR"):
        return Path(chosen)
    base = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/.cache")
    return Path(base) / "tilemm"


def read(section: str, key: str) -> bytes | None:
    path = _path(section, key)
    with suppress(OSError):
        if _is_private(path.parent):
            stored = path.read_bytes()
            if stored[:_CHECKSUM_BYTES] == _checksum(path, stored[_CHECKSUM_BYTES:]):
                return stored[_CHECKSUM_BYTES:]
    return None


def write(section: str, key: str, data: bytes) -> None:
    path = _path(section, key)
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_private(path.parent):
            return
        handle, temporary = tempfile.mkstemp(dir=path.parent, suffix=".partial")
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(_checksum(path, data) + data)
            os.replace(temporary, path)
        finally:
            Path(temporary).unlink(missing_ok=True)
        _trim(section)


def built(key: str, build: Callable[[], bytes]) -> bytes:
    """The binary for this key, which must hold all that affects it."""
    data = read("kernels", key)
    if data is None:
        data = build()
        write("kernels", key, data)
    return data


def usage() -> tuple[int, int]:
    """The number of entries, and their bytes."""
    sizes = [size for section in _SECTIONS for _, size, _ in _entries(section)]
    return len(sizes), sum(sizes)


def clear() -> None:
    for section in _SECTIONS:
        for _, _, path in _entries(section):
            path.unlink(missing_ok=True)


def _path(section: str, key: str) -> Path:
    assert section in _SECTIONS
    return directory() / section / hashlib.sha256(key.encode()).hexdigest()


def _checksum(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()


def _is_private(folder: Path) -> bool:
    """Entries are code that we run, so nobody else may be able to put one there."""
    status = folder.stat()
    others_may_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return not hasattr(os, "getuid") or (status.st_uid == os.getuid() and not others_may_write)


def _entries(section: str) -> list[tuple[float, int, Path]]:
    found = []
    for path in (directory() / section).glob("*"):
        # The folder is the user's choice, so only files with names like ours count.
        if len(path.name) == 2 * _CHECKSUM_BYTES or path.suffix == ".partial":
            with suppress(OSError):
                status = path.stat()
                found.append((status.st_mtime, status.st_size, path))
    return found


def _trim(section: str) -> None:
    total = 0
    for written, size, path in sorted(_entries(section), reverse=True):
        total += size
        if total > MAX_BYTES or (path.suffix == ".partial" and time.time() - written > _ABANDONED_SECONDS):
            path.unlink(missing_ok=True)
