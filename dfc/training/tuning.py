"""The method `lora`, run for a guard: on images that are split already, and with no run folder."""

import copy
import logging
import math
import warnings
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import Tensor
from tqdm import tqdm

from dfc.common.progress import progress_bar
from dfc.data.manifest import Manifest
from dfc.data.pixels.preprocessing import Preprocessing
from dfc.datamodules.base import ImageDataModule
from dfc.features.encoder import DomainEncoder
from dfc.models.base import Task
from dfc.models.lora import LoraModule
from dfc.networks.adapters import merge_adapters
from dfc.networks.backbone import Backbone
from dfc.networks.lora import LoraNetwork

STEPS, BATCH_SIZE, AUGMENTATION, PATCH_DROPOUT = 120, 32, "flip_zoom", 0.5


class _FirstBlocks(LoraModule):
    """The faster speeds drop the later blocks, so the head must read the last one that they keep."""

    depth = 1.0

    def build_network(self, backbone: Backbone, task: Task) -> LoraNetwork:
        model: Any = backbone.model
        model.blocks = model.blocks[: math.ceil(self.depth * len(model.blocks))]
        return super().build_network(backbone, task)


class _TuningData(ImageDataModule):
    name = "tuning"

    def __init__(self, view: Preprocessing, seed: int) -> None:
        super().__init__(view.size, BATCH_SIZE, AUGMENTATION, seed=seed)  # type: ignore[arg-type]
        self.whole_images = view.fit == "squash"


class _Progress(Callback):
    def __init__(self, bar: tqdm) -> None:
        self.bar = bar

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self.bar.update()


def tune_backbone(
    frozen: DomainEncoder,
    weights: str | None,
    depth: float,
    splits: Manifest,
    layers: Tensor,
    seed: int,
    device: torch.device,
) -> Backbone:
    """Train adapters on the `train` part, and merge them into a copy of the frozen network.

    Args:
        frozen: The network, with how it sees images.
        weights: The file that it was built from, unless it has the published weights.
        depth: The share of its blocks that is used, and tuned.
        splits: The images.
        layers: The frozen network's features of the `train` part, at which the head starts.
        seed: For the adapters, the batches and the augmentation.
        device: Where to train.

    Returns:
        The tuned network, on the CPU.
    """
    data = _TuningData(frozen.preprocessing, seed).serving(splits)
    lightning_log = logging.getLogger("lightning.pytorch")
    level = lightning_log.level
    with torch.random.fork_rng(), warnings.catch_warnings(), progress_bar("Tuning", STEPS, "steps") as bar:
        torch.manual_seed(seed)
        module = _FirstBlocks(backbone=frozen.network.name, weights=weights, patch_dropout=PATCH_DROPOUT)
        module.depth = depth
        module.build_for(data)
        module.network.start_head(layers, torch.from_numpy(splits.labels[splits.indices("train")]))
        # Lightning's tips and hardware notes are about a Trainer that the user never sees.
        warnings.filterwarnings("ignore", module="lightning")
        lightning_log.setLevel(logging.ERROR)
        try:
            _build_trainer(device, bar).fit(module, datamodule=data)
        finally:
            lightning_log.setLevel(level)
    tuned = copy.deepcopy(frozen.network).cpu()
    tuned.load_state_dict(tuned.state_dict() | merge_adapters(module.network.backbone.cpu().state_dict()))
    return tuned


def _build_trainer(device: torch.device, bar: tqdm) -> Trainer:
    return Trainer(
        accelerator=device.type,
        devices=1 if device.type == "cpu" else [device.index or 0],
        precision="bf16-mixed" if _has_bfloat16(device) else "32-true",
        max_steps=STEPS,
        limit_val_batches=0,
        callbacks=[_Progress(bar)],
        plugins=[LightningEnvironment()],  # one process, even inside a cluster's job
        barebones=True,
    )


def _has_bfloat16(device: torch.device) -> bool:
    """In hardware. Where it is emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
