import contextlib
import importlib
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import WeightAveraging

from dfc import Guard
from dfc.data.pixels.augmentation import AUGMENTATIONS
from dfc.models import LoraModule
from dfc.ood import neighbours
from dfc.training import tuning
from tests.support import COMMAND, dfc, record, table, write_classes

pytestmark = pytest.mark.gpu
ON_GPU = ["--trainer.accelerator=gpu", "--trainer.devices=1"]


class CheckPlacement(Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        assert batch.images.is_cuda and trainer.train_dataloader.pin_memory
        averages = [c._average_model for c in trainer.callbacks if isinstance(c, WeightAveraging)]
        assert all(next(average.parameters()).is_cuda for average in averages)
        kernel = module.network.backbone.model.conv1[0].weight
        assert kernel.is_contiguous(memory_format=torch.channels_last) and not kernel.is_contiguous()


@pytest.mark.parametrize("precision", ["32", "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("method", ["ce_resnet", "supcon", "insure", "tgt"])
def test_each_method_learns_and_scores_as_on_the_cpu(program, monkeypatch, method, precision):
    flags = [f"--trainer.precision={precision}", "--trainer.callbacks+=tests.training.test_gpu.CheckPlacement"]
    flags += ["--trainer.max_epochs=5", "--ood.every_n_epochs=2", "--model.freeze_batch_norm=false"]
    run = program.fit(*ON_GPU, *flags, "--data.augmentation=flip_crop", method=method)
    assert record(run)["accelerator"] == "cuda" and table(run, "accuracy")["accuracy"].min() > 70
    monkeypatch.setenv("DFC_CACHE", "cold")
    on_cpu = program.test(run, "--trainer.accelerator=cpu", "--trainer.precision=32", "--allow=tests.training.test_gpu")
    # Plain Mahalanobis inverts a nearly singular covariance here, which magnifies rounding.
    ours, theirs = (
        table(r, "scores").filter(regex="^(pt_knn|knn|energy|mahalanobis_pp|fused|layered)$") for r in (run, on_cpu)
    )
    pd.testing.assert_frame_equal(ours, theirs, rtol=5e-3, atol=2e-3)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_lora_learns_in_mixed_precision(program, precision):
    flags = [f"--trainer.precision={precision}", "--model.backbone=test_vit", "--ood.detectors=[layered@tuned, react]"]
    run = program.fit(*ON_GPU, *flags, "--model.lr=0.001", "--ood.save_guard=false", method="lora")
    assert record(run)["accelerator"] == "cuda" and table(run, "accuracy")["accuracy"].min() > 70


@pytest.mark.hardware
def test_compiled_training_saves_a_plain_checkpoint(program):
    run = program.fit(*ON_GPU, "--model.compile=true", "--trainer.precision=bf16-mixed", "--trainer.max_epochs=4")
    assert table(program.test(run, "--trainer.accelerator=cpu"), "accuracy")["accuracy"].min() > 70


def test_a_run_resumes(program, refused, monkeypatch):
    monkeypatch.setenv("BREAK_AT", "epoch 1")
    flags = [*ON_GPU, "--trainer.callbacks+=tests.runs.plugins.Break", "--trainer.max_epochs=3", "--run_name=r"]
    refused("fit", *program.flags(*flags, method="insure"))
    monkeypatch.delenv("BREAK_AT")
    dfc("fit", "--resume=runs/r")
    assert list(table(Path("runs/r"), "metrics")["epoch"].unique()) == [0, 1, 2]


@pytest.mark.hardware
@pytest.mark.parametrize("method", ["supcon", "insure"])
def test_nccl_on_every_gpu(program, method):
    flags = program.flags("--config=configs/ddp.yaml", "--trainer.accelerator=gpu", "--run_name=r", method=method)
    subprocess.run([*COMMAND, "fit", *flags], check=True, timeout=300)
    assert record(Path("runs/r"))["processes"] == torch.cuda.device_count()


@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_augmentation_equals_the_cpus(name):
    images, results = torch.randint(256, (40, 3, 32, 32), dtype=torch.uint8), []
    for device in ("cpu", "cuda"):
        torch.manual_seed(0)
        results.append(AUGMENTATIONS[name](images.to(device), torch.ones(40), 32).cpu())
    torch.testing.assert_close(*results, atol=1e-3, rtol=0)


@pytest.mark.parametrize("search", ["search_with_torch", "search_with_faiss"])
def test_the_gpu_finds_the_cpus_neighbours(search):
    if search == "search_with_faiss" and not pytest.importorskip("faiss").get_num_gpus():
        pytest.skip("this faiss has no GPU support")
    torch.manual_seed(0)
    bank, queries = neighbours.unit(torch.randn(3000, 64)), neighbours.unit(torch.randn(200, 64))
    cosines, _ = getattr(neighbours, search)(bank.cuda(), queries.cuda(), 50)
    torch.testing.assert_close(cosines.cpu(), (queries @ bank.T).sort(descending=True).values[:, :50])


def test_faiss_searches_with_the_banks_device_current(monkeypatch):
    """Only then is it given torch's stream."""
    faiss, current = pytest.importorskip("faiss"), []

    @contextlib.contextmanager
    def device(chosen):
        current.append(chosen)
        yield
        current.pop()

    importlib.import_module("faiss.contrib.torch_utils")
    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(neighbours, "_gpu_resources", lambda: None)
    monkeypatch.setattr(faiss, "knn_gpu", lambda *_, device, **__: (device, list(current)), raising=False)
    bank = torch.eye(3).cuda()
    assert neighbours.search_with_faiss(bank, bank, 1) == (bank.device.index, [bank.device])


@pytest.mark.parametrize(
    ("capability", "has_kernels"), [((6, 0), False), ((7, 0), True), ((9, 0), True), ((12, 0), False)]
)
def test_faiss_searches_only_where_its_wheel_has_kernels(monkeypatch, capability, has_kernels):
    monkeypatch.setattr(pytest.importorskip("faiss"), "get_num_gpus", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert neighbours._faiss_can_search(torch.device("cuda", 0), 50) == has_kernels


def test_a_guard_is_tuned_on_the_gpu_and_scores_on_the_cpu(program, shared, monkeypatch):
    steps, losses = [], LoraModule.losses
    monkeypatch.setattr(tuning, "STEPS", 12)
    monkeypatch.setattr(LoraModule, "losses", lambda m, batch: steps.append(batch.images.is_cuda) or losses(m, batch))
    options = [f"--{name.replace('_', '-')}={value}" for name, value in program.filter.items()]
    dfc("guard", "fit", shared / "shapes", "--out=guard", "--tune", "--device=cuda", *options)
    on_gpu, on_cpu = (Guard.load("guard", device=device) for device in ("cuda", "cpu"))
    assert steps == [True] * 12 and on_cpu.state.is_tuned
    later = write_classes("later", classes=5, each=20, seed=1)
    assert np.mean([verdict.label == Path(verdict.path).parent.name for verdict in on_cpu(later)]) > 0.9
    np.testing.assert_allclose(*([v.score for v in guard(later)] for guard in (on_gpu, on_cpu)), rtol=1e-2, atol=1e-2)


def test_a_guard_moves_between_devices(program, shared):
    Guard.fit(shared / "shapes", device="cuda", **program.filter).save("guard")
    on_gpu, on_cpu = ([v.score for v in Guard.load("guard", device=d)(shared / "noise")] for d in ("cuda", "cpu"))
    np.testing.assert_allclose(on_gpu, on_cpu, rtol=1e-3)


@pytest.mark.parametrize(("accelerator", "wanted"), [("cpu", "cpu"), ("auto", "cuda")])
def test_predict_scores_on_the_trainers_device(finished_run, monkeypatch, accelerator, wanted):
    devices, load = [], Guard.load
    monkeypatch.setattr(Guard, "load", lambda *given, **named: devices.append(named["device"]) or load(*given, **named))
    dfc("predict", "--ckpt_path", finished_run / "checkpoints/best.ckpt", "--trainer.accelerator", accelerator)
    assert [device.type for device in devices] == [wanted]
