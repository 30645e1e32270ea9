"""Training through Lightning and the input path, against a bare loop on one ready batch."""

import copy
import statistics
import time
from collections.abc import Iterator
from time import perf_counter

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from benchmarks.measure import DEVICE, Line, in_turns, seconds
from dfc.datamodules import EuroSATDataModule
from dfc.models import CrossEntropyModule, LoraModule
from dfc.networks import dinov2
from dfc.networks.backbone import Backbone
from dfc.networks.lora import LoraNetwork

_ON_GPU = DEVICE.type == "cuda"


class _TakingTurns(Callback):
    """Times each epoch, then as many bare steps."""

    def __init__(self) -> None:
        self.ours: list[float] = []
        self.bare: list[float] = []

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, CrossEntropyModule)
        self.network = copy.deepcopy(pl_module.network)
        self.optimizer = torch.optim.SGD(self.network.parameters(), 0.01, 0.9, weight_decay=5e-4, nesterov=True)
        self.images = torch.rand(256, 3, 64, 64, device=DEVICE).contiguous(memory_format=torch.channels_last)
        self.labels = torch.randint(7, (256,), device=DEVICE)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.start = perf_counter()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        seconds(lambda: None)  # waits for the device
        self.ours.append(perf_counter() - self.start)
        self.bare.append(seconds(lambda: self._steps(int(trainer.num_training_batches))))

    def _steps(self, count: int) -> None:
        for _ in range(count):
            self._step()

    def _step(self) -> None:
        self.optimizer.zero_grad()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=_ON_GPU):
            logits = self.network.get_submodule("head")(self.network.backbone.model(self.images))
            loss = torch.nn.functional.cross_entropy(logits, self.labels)
        loss.backward()
        self.optimizer.step()


def training() -> Iterator[Line]:
    steps, timer = 45 if _ON_GPU else 2, _TakingTurns()
    Trainer(
        devices=1,
        precision="bf16-mixed" if _ON_GPU else 32,
        max_epochs=12,
        limit_train_batches=steps,
        limit_val_batches=0,
        callbacks=[timer],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(CrossEntropyModule(lr=0.01), datamodule=EuroSATDataModule(max_images=None if _ON_GPU else 2000))
    ours, bare = (256 * steps / statistics.median(times[1:]) for times in (timer.ours, timer.bare))
    detail = f"ResNet-50 at 64 px: {ours:,.0f} against {bare:,.0f} images a second"
    yield Line("Training throughput, over a bare loop", ours / bare, "≥ 0.9", detail)
    yield lora_step("A LoRA step, over a forward pass", LoraModule().hparams["patch_dropout"])
    yield lora_step("The same with every patch", patch_dropout=0)


def lora_step(name: str, patch_dropout: float) -> Line:
    """In float32, against the frozen network's forward pass on the same batch."""
    frozen = Backbone(dinov2.NAME, 112).to(DEVICE).eval()
    backbone = Backbone(dinov2.NAME, 112)
    network = LoraNetwork(backbone, classes=7, rank=16, scale=16, patch_dropout=patch_dropout).to(DEVICE)
    optimizer = torch.optim.AdamW([part for part in network.parameters() if part.requires_grad], fused=True)
    images, labels = torch.rand(32, 3, 112, 112, device=DEVICE), torch.randint(7, (32,), device=DEVICE)

    def step() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(images).logits, labels).backward()
        optimizer.step()

    forward = torch.no_grad()(lambda: frozen.layers(images))
    stepping, passing = in_turns(step, forward, rounds=7, clock=perf_counter if _ON_GPU else time.process_time)
    detail = f"DINOv2 at 112 px: {stepping / 32:.1e} against {passing / 32:.1e} seconds an image"
    return Line(name, stepping / passing, "≤ 2.5", detail)
