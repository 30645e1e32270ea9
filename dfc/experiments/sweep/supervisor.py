"""The parent of one job: `python -m dfc.experiments.sweep.supervisor LOCK COMMAND...`.

The sweep holds the other end of this process's standard input. The kernel closes that pipe however the sweep ends,
SIGKILL included, and the job then ends too, with its ranks and loader workers.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from filelock import Timeout

from dfc.common.locks import locked

BUSY = 75  # EX_TEMPFAIL, which Windows does not define
GRACE_SECONDS = 10


def supervise(lock: str, command: list[str]) -> int:
    """Run the command under the lock, and return its exit status, or BUSY."""
    try:
        with locked(Path(lock), wait=False):
            job = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
            threading.Thread(target=_end_with_sweep, args=[job.pid], daemon=True).start()
            status = job.wait()
            _signal_group(job.pid, signal.SIGKILL)  # a rank that outlives a crash would keep its GPU
            return status if status >= 0 else 128 - status
    except Timeout:
        return BUSY


def _end_with_sweep(group: int) -> None:
    os.read(sys.stdin.fileno(), 1)
    _signal_group(group, signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    _signal_group(group, signal.SIGKILL)


def _signal_group(group: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(group, number)


if __name__ == "__main__":
    sys.exit(supervise(sys.argv[1], sys.argv[2:]))
