from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants

from dfc.cli.main import main
from dfc.data.sources.ood_sets import OOD_SETS
from dfc.experiments import checkup, trials
from dfc.training import wandb_session
from tests.support import write_classes, write_noise


@pytest.fixture
def check(capsys):
    """Runs the command, and returns each check's line as (verdict, detail)."""

    def run(*names):
        status = main(["check", *names])
        *lines, _ = (line.split(maxsplit=2) for line in capsys.readouterr().out.splitlines())
        assert [name for _, name, _ in lines] == list(names)
        assert status == any(verdict == "FAILED" for verdict, _, _ in lines)
        return [(verdict, detail) for verdict, _, detail in lines]

    return run


def test_the_data_root_says_what_it_lacks(check):
    write_classes("data/eurosat", classes=1, each=1)
    for name in OOD_SETS.keys() - {"svhn"}:
        write_noise(Path("data/ood", name), 1)
    [(verdict, detail)] = check("data")
    assert verdict == "warning" and "holds eurosat, and lacks the out-of-domain sets svhn." in detail
    write_noise(Path("data/ood/svhn"), 1)
    assert check("data")[0][0] == "ok"


def test_a_failure_names_its_remedy_and_spares_the_other_checks(check, monkeypatch):
    Path("cache").touch()
    Path("data").touch()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", "empty")
    verdicts, details = zip(*check("cache", "data", "weights", "wandb"), strict=True)
    assert verdicts == ("FAILED", "FAILED", "FAILED", "warning")
    remedies = ("DFC_CACHE", "DFC_DATA", "--ood.filter_weights", "wandb login")
    assert all(remedy in detail for remedy, detail in zip(remedies, details, strict=True))


def test_a_driver_without_a_usable_gpu_fails(check, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for driver, verdict in ((None, "warning"), ("nvidia-smi", "FAILED")):
        monkeypatch.setattr(checkup.shutil, "which", lambda _, driver=driver: driver)
        assert [found for found, _ in check("devices", "scores")] == [verdict, "skipped"]


@pytest.mark.parametrize(("gpus", "cuda", "is_advised"), [(0, "13.0", True), (1, "13.0", True), (1, "12.6", False)])
def test_an_old_gpu_or_driver_is_told_of_the_cuda_12_build(check, monkeypatch, gpus, cuda, is_advised):
    def without_kernels(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nMore lines")

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(checkup.shutil, "which", lambda _: "nvidia-smi")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch, "ones", without_kernels)
    [(verdict, detail)] = check("devices")
    assert verdict == "FAILED" and ("whl/cu126" in detail) == is_advised


@pytest.mark.parametrize(("free", "verdict"), [(64 << 20, "warning"), (64 << 30, "ok")])
def test_a_containers_small_shared_memory_is_noticed(check, monkeypatch, free, verdict):
    monkeypatch.setattr(checkup, "SHARED_MEMORY", Path())
    monkeypatch.setattr(checkup.shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    [(found, detail)] = check("shm")
    assert found == verdict and ("--shm-size" in detail) == (verdict == "warning")


def test_a_mistyped_check_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["check", "device"])
    assert "Did you mean devices?" in capsys.readouterr().err


@pytest.mark.slow
def test_processes_that_cannot_meet_fail(check, monkeypatch):
    assert check("collective")[0][0] == "ok"
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "=absent")
    [(verdict, detail)] = check("collective")
    assert verdict == "FAILED" and ("absent" in detail or "NCCL" in detail)


@pytest.mark.slow
@pytest.mark.parametrize(("status", "verdict"), [(200, "ok"), (401, "warning"), (503, "warning")])
def test_wandb_is_asked_and_gets_no_run(check, wandb_server, monkeypatch, status, verdict):
    monkeypatch.setattr(wandb_session, "_CONNECT_SECONDS", 2 if status == 503 else 20)
    wandb_server.status = status
    assert check("wandb")[0][0] == verdict and not wandb_server.runs


@pytest.mark.gpu
def test_a_gpu_passes_unless_it_rounds_to_tf32(check, monkeypatch):
    monkeypatch.setattr(trials, "TRAINING_SIDE", 16)
    monkeypatch.setattr(trials, "_TIMED_SECONDS", 0.1)
    verdicts, details = zip(*check("devices", "scores", "throughput"), strict=True)
    assert verdicts[:2] == ("ok", "ok") and "images/s on cuda:0" in details[2]
    if torch.cuda.get_device_capability() >= (8, 0):
        monkeypatch.setattr(trials, "full_precision", lambda _: torch.no_grad())
        assert check("scores")[0][0] == "FAILED"
