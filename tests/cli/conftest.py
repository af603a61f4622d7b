import shlex
import sys
from typing import NamedTuple

import pytest

from tilemm.backends.cuda import driver
from tilemm.cli.main import main


class Done(NamedTuple):
    code: object
    out: str
    err: str


@pytest.fixture
def tilemm(monkeypatch, capsys, tmp_path):
    """Runs a command line in an empty folder, as if there were no GPU."""
    monkeypatch.setattr(driver, "device_count", lambda: 0)
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["tilemm", *shlex.split(line)])
        with pytest.raises(SystemExit) as stop:
            main()
        return Done(stop.value.code, *capsys.readouterr())

    return run
