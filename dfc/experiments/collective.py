"""A trial of a process group. Each of its processes imports this file, so it needs torch alone."""

import tempfile
import time
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed

from dfc.errors import DfcError
from dfc.features import ranks

_GROUP_SECONDS = 120  # starting Python from a cluster's file system can take a minute


def sum_over_processes(backend: str, processes: int) -> None:
    """Start a process group on this machine, and raise unless its collectives end with the right answers."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = (backend, processes, Path(folder, "group").as_uri())
        group = torch.multiprocessing.spawn(_take_part, arguments, processes, join=False)
        deadline = time.monotonic() + _GROUP_SECONDS
        try:
            while not group.join(timeout=1):
                if time.monotonic() > deadline:
                    raise DfcError(f"{backend} hung for {_GROUP_SECONDS} s. NCCL_DEBUG=INFO shows what NCCL tries.")
        except torch.multiprocessing.ProcessRaisedException as error:
            raise DfcError(f"{backend} failed: {_last_error(str(error))}") from error
        finally:
            for process in group.processes:
                process.kill()
                process.join()


def _take_part(rank: int, backend: str, processes: int, meeting_place: str) -> None:
    device = torch.device("cuda", rank) if backend == "nccl" else torch.device("cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    distributed.init_process_group(backend, meeting_place, timedelta(seconds=_GROUP_SECONDS), processes, rank)
    values = torch.full((1 << 20,), rank + 1.0, device=device)
    distributed.all_reduce(values)
    if ranks.gather(rank) != list(range(processes)) or (values != processes * (processes + 1) / 2).any():
        raise DfcError("the ranks have exchanged wrong values.")
    distributed.destroy_process_group()


def _last_error(trace: str) -> str:
    """What follows a traceback's last frame, as one line."""
    lines = trace.strip().splitlines()
    last_frame = max((number for number, line in enumerate(lines) if line.startswith("  ")), default=-1)
    return " ".join(lines[last_frame + 1 :])[:500]
