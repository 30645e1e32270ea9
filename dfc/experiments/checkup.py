"""Whether this machine is fit for runs: each check gives a verdict, and the facts behind it."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from dfc.common.locations import cache_folder, cache_root, data_root
from dfc.common.locks import locked
from dfc.data.pixels.ahead import SHARED_MEMORY
from dfc.data.sources.catalogue import DATASETS
from dfc.data.sources.ood_sets import OOD_SETS
from dfc.errors import DfcError
from dfc.experiments import trials
from dfc.experiments.collective import sum_over_processes
from dfc.networks import dinov2
from dfc.networks.weights import find_weights
from dfc.training.wandb_session import account

_GIB = 1 << 30
_LITTLE_ROOM = 20 * _GIB  # a decoded dataset may take 16
_FEATURE_TOLERANCE = 1e-4  # float32 stays near 1e-6, and TF32 gives 1e-3
_SCORE_TOLERANCE = 1e-2
_LAGGING = 0.7  # of the fastest GPU's speed, by which a DDP run is held back
_SHARED_MEMORY_A_GPU = 2 * _GIB  # eight loader workers with two batches each, and NCCL's buffers
_CUDA_12 = (
    "Builds for CUDA 13 need driver 580 or later, and a GPU newer than the V100. Otherwise, run "
    "`pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/cu126`."
)


class CheckResult(NamedTuple):
    """`warning` means that runs work with a limit, and `FAILED` that they would stop or be wrong."""

    verdict: Literal["ok", "warning", "FAILED", "skipped"]
    detail: str


def _gpus() -> list[torch.device]:
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


def _devices() -> CheckResult:
    if not _gpus():
        reason = "is built without CUDA" if torch.version.cuda is None else f"for CUDA {torch.version.cuda} sees no GPU"
        if shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
            found = f"NVIDIA's driver is installed, but torch {reason}. See what nvidia-smi says."
            return CheckResult("FAILED", found + _older_build_advice())
        where = "Apple's GPU, which is not checked here" if torch.backends.mps.is_available() else "the CPU"
        return CheckResult("warning", f"torch {reason}, so training uses {where}.")
    described = []
    for gpu in _gpus():
        try:
            torch.ones(1, device=gpu).add(1).cpu()
        except RuntimeError as error:  # the driver is too old, or torch has no kernels for this GPU
            return CheckResult("FAILED", f"torch cannot use {gpu}: {_first_line(error)}{_older_build_advice()}")
        free, total = torch.cuda.mem_get_info(gpu)
        described.append(f"{gpu} {torch.cuda.get_device_name(gpu)}, {free / _GIB:.0f} of {total / _GIB:.0f} GiB free")
    return CheckResult("ok", "; ".join(described))


def _older_build_advice() -> str:
    return f" {_CUDA_12}" if int((torch.version.cuda or "0").partition(".")[0]) >= 13 else ""


def _shared_memory() -> CheckResult:
    if not SHARED_MEMORY.is_dir():
        return CheckResult("skipped", f"this system has no {SHARED_MEMORY}.")
    free, wanted = shutil.disk_usage(SHARED_MEMORY).free, _SHARED_MEMORY_A_GPU * max(1, len(_gpus()))
    found = f"{SHARED_MEMORY} has {free >> 20:,} MiB free."
    if free >= wanted:
        return CheckResult("ok", found)
    effect = "dfc's loaders will pass batches more slowly, your own may hang, and NCCL may fail."
    return CheckResult("warning", f"{found} {effect} Give Docker --shm-size {wanted // _GIB}g, or --ipc host.")


def _collective() -> CheckResult:
    if not torch.distributed.is_available():
        return CheckResult("skipped", "this build of torch has no process groups.")
    backend, processes = ("nccl", len(_gpus())) if _gpus() else ("gloo", 2)
    sum_over_processes(backend, processes)
    return CheckResult("ok", f"{processes} process(es) summed and gathered over {backend}.")


def _scores() -> CheckResult:
    if not _gpus():
        return CheckResult("skipped", "there is no GPU to compare with the CPU.")
    features, scores = trials.differences_from_cpu(_gpus())
    agree = features < _FEATURE_TOLERANCE and scores < _SCORE_TOLERANCE
    found = f"features differ from the CPU's by {features:.0e} and scores by {scores:.0e}"
    limits = f"the limits are {_FEATURE_TOLERANCE:.0e} and {_SCORE_TOLERANCE:.0e}"
    return CheckResult("ok" if agree else "FAILED", f"{found}; {limits}.")


def _throughput() -> CheckResult:
    speeds = {device: trials.training_speed(device) for device in _gpus() or [torch.device("cpu")]}
    listed = ", ".join(f"{speed:,.0f} images/s on {device}" for device, speed in speeds.items())
    found = f"{trials.BACKBONE} trains at {trials.TRAINING_SIDE} px with {listed}."
    if min(speeds.values()) < _LAGGING * max(speeds.values()):
        return CheckResult("warning", f"{found} A run on all of them is limited by the slowest.")
    return CheckResult("ok", found)


def _weights() -> CheckResult:
    try:
        return CheckResult("ok", f"the domain filter's weights are in {find_weights(dinov2.NAME).parent}.")
    except DfcError as error:
        return CheckResult("FAILED", str(error))


def _wandb() -> CheckResult:
    if os.environ.get("WANDB_MODE") == "disabled":
        return CheckResult("skipped", "WANDB_MODE is disabled.")
    try:
        user = account()
    except Exception as error:  # as in a run, nothing of W&B's is fatal
        return CheckResult("warning", f"runs will log offline, since the server cannot be used: {error}")
    if user is None:
        return CheckResult("warning", "runs will log offline. For live curves, run `wandb login` and unset WANDB_MODE.")
    return CheckResult("ok", f"you are logged in as {user}.")


def _data() -> CheckResult:
    root = data_root().absolute()
    datasets = [name for name, entry in DATASETS.items() if entry.source.is_present(entry.folder)]
    lacking = [name for name, entry in OOD_SETS.items() if not entry.source.is_present(entry.folder)]
    found = f"{root} holds {', '.join(datasets) or 'no dataset'}"
    found += f", and lacks the out-of-domain sets {', '.join(lacking)}." if lacking else "."
    if datasets and not lacking:
        return CheckResult("ok", found)
    nearest = next(folder for folder in (root, *root.parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        return CheckResult("warning" if datasets else "FAILED", f"{found} That folder is not writable. Set DFC_DATA.")
    return CheckResult("warning", f"{found} If this machine has no internet, run `dfc data fetch` on one that has.")


def _cache() -> CheckResult:
    with tempfile.TemporaryDirectory(dir=cache_folder("locks")) as folder, locked(Path(folder, "trial")):
        free = shutil.disk_usage(folder).free
    found = f"{cache_root()} can be written and locked, and has {free / _GIB:,.0f} GiB free."
    return (
        CheckResult("ok", found)
        if free >= _LITTLE_ROOM
        else CheckResult("warning", f"{found} Set DFC_CACHE to a larger disk.")
    )


CHECKS: dict[str, Callable[[], CheckResult]] = {
    "devices": _devices,
    "shm": _shared_memory,
    "collective": _collective,
    "scores": _scores,
    "throughput": _throughput,
    "weights": _weights,
    "wandb": _wandb,
    "data": _data,
    "cache": _cache,
}


def run_checks(names: list[str]) -> Iterator[tuple[str, CheckResult]]:
    """Yield each result as it is ready. A check that raises has failed, and the others still run."""
    for name in names:
        try:
            yield name, CHECKS[name]()
        except Exception as error:  # drivers and NCCL have errors of many kinds
            yield name, CheckResult("FAILED", _first_line(error))


def _first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
