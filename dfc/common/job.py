"""The processes of one job end together: none outlives its launcher, or waits for a rank that has failed."""

import contextlib
import os
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

JOB_VARIABLE = "DFC_JOB"  # dfc sets it, to one value for the processes of a job that share a node's folders
_LAUNCHER = "DFC_LAUNCHER_PID"
_POLL_SECONDS = 0.5
_GRACE_SECONDS = 3  # for a rank that has met the same error to report it itself
_STORE_TIMEOUT = timedelta(seconds=10)


def run_as_rank(command: Callable[[], int]) -> int:
    """Run a command that may become one rank of several, and return its exit status."""
    _end_with_launcher()
    os.environ[JOB_VARIABLE] = _job_name()
    has_ended = threading.Event()
    watcher = threading.Thread(target=_watch_peers, args=[has_ended], daemon=True)
    watcher.start()
    try:
        status = command()
    except BaseException as error:
        if _group() is None:
            raise
        if not isinstance(error, SystemExit):
            traceback.print_exc()
        status = 1
    finally:
        has_ended.set()
        watcher.join()
        del os.environ[JOB_VARIABLE]
    if status and _group() is not None:
        _tell_peers()
        _leave(status)
    return status


def _job_name() -> str:
    """The same for the ranks of one node, and new whenever the job starts again."""
    variables = os.environ
    if "TORCHELASTIC_RUN_ID" in variables:
        return f"torchrun {os.getppid()} {variables['TORCHELASTIC_RUN_ID']} {_restarts()}"
    if JOB_VARIABLE in variables and "LOCAL_RANK" in variables:  # inherited from the rank that launched this one
        return variables[JOB_VARIABLE]
    if int(variables.get("SLURM_STEP_NUM_TASKS", "1")) > 1 and "SLURM_PTY_PORT" not in variables:
        step = (variables.get(f"SLURM_{name}") for name in ("JOB_ID", "RESTART_COUNT", "STEP_ID"))
        return f"srun {' '.join(map(str, step))}"
    return uuid.uuid4().hex


def _restarts() -> str:
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")


def _end_with_launcher() -> None:
    if "LOCAL_RANK" not in os.environ:  # the first process, whose environment its ranks inherit
        os.environ[_LAUNCHER] = str(os.getpid())
    elif os.environ.get(_LAUNCHER, str(os.getpid())) != str(os.getpid()) and "TORCHELASTIC_RUN_ID" not in os.environ:
        threading.Thread(target=_watch_launcher, args=[int(os.environ[_LAUNCHER])], daemon=True).start()


def _watch_launcher(launcher: int) -> None:
    while os.getppid() == launcher:
        time.sleep(_POLL_SECONDS)
    _leave(1)


def _group() -> Any:
    """`torch.distributed`, once this process has peers. It may be absent, or still being imported."""
    distributed: Any = sys.modules.get("torch.distributed")
    is_up = hasattr(distributed, "is_initialized") and distributed.is_initialized()
    return distributed if is_up and distributed.get_world_size() > 1 else None


def _meeting_place() -> tuple[Any, str]:
    """The store at which the ranks met, and the key of a failure. torchrun keeps the store through restarts."""
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    return _group().TCPStore(address, port, timeout=_STORE_TIMEOUT), f"dfc/failed/{_restarts()}"


def _watch_peers(has_ended: threading.Event) -> None:
    """NCCL does not notice that a peer has gone, and neither srun nor another node's torchrun would end this rank."""
    while _group() is None:
        if has_ended.wait(_POLL_SECONDS):
            return
    with contextlib.suppress(RuntimeError, KeyError):  # the store ends with the first rank, also when that succeeds
        store, key = _meeting_place()
        while not store.check([key]):
            if has_ended.wait(_POLL_SECONDS):
                return
        if not has_ended.wait(_GRACE_SECONDS):
            _leave(1, "Error: another rank has failed, so this one is stopping too.\n")


def _tell_peers() -> None:
    with contextlib.suppress(RuntimeError, KeyError):
        store, key = _meeting_place()
        store.set(key, "1")
        time.sleep(3 * _POLL_SECONDS)  # this process may be the one that holds the store


def _leave(status: int, message: str = "") -> NoReturn:
    """Without `atexit`, where Lightning destroys an NCCL group. That waits for the peers, who wait in a collective."""
    try:
        print(message, end="", file=sys.stderr, flush=True)
        sys.stdout.flush()
    finally:
        os._exit(status)
