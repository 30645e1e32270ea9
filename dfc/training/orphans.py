"""Ranks that Lightning launched must not outlive the process that launched them, however it ends."""

import os
import threading
import time

_LAUNCHER = "DFC_LAUNCHER_PID"


def end_with_launcher() -> None:
    """Call it first in every process."""
    if "LOCAL_RANK" not in os.environ:  # the first process, whose environment its ranks inherit
        os.environ[_LAUNCHER] = str(os.getpid())
    elif os.environ.get(_LAUNCHER, str(os.getpid())) != str(os.getpid()) and "TORCHELASTIC_RUN_ID" not in os.environ:
        threading.Thread(target=_watch, args=[int(os.environ[_LAUNCHER])], daemon=True).start()


def _watch(launcher: int) -> None:
    while os.getppid() == launcher:
        time.sleep(0.5)
    os._exit(1)
