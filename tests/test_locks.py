"""On a file system without flock, as some clusters have."""

import errno
import fcntl
import os
import subprocess
import sys
from pathlib import Path

import pytest

from dfc.common import locks
from dfc.errors import DfcError
from dfc.runs.folder import RunFolder

LEASE_SECONDS = 3
HOLDER = f"""
import fcntl, pathlib, socket, sys
def flock(*_): raise OSError({errno.ENOSYS}, "no flock")
fcntl.flock, socket.gethostname = flock, lambda: "another-host"
from dfc.common import locks
locks.LEASE_SECONDS = {LEASE_SECONDS}
with locks.locked(pathlib.Path(sys.argv[1])):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.mark.slow
@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_a_run_is_held_while_its_process_on_another_host_lives_and_no_longer(monkeypatch, tmp_path, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locks, "LEASE_SECONDS", LEASE_SECONDS)
    run, command = RunFolder(tmp_path), [sys.executable, "-c", HOLDER, tmp_path / ".lock"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=Path(__file__).parents[1]
    ) as holder:
        holder.stdout.readline()
        with pytest.raises(DfcError, match="still running"), run.locked():
            pass
        holder.kill()
    assert "another-host" in (tmp_path / ".lock.lease").read_text()
    with run.locked():
        assert "another-host" not in (tmp_path / ".lock.lease").read_text()
