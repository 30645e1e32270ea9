"""Tuning a vision transformer with low-rank adapters."""

import math
from typing import Any

from dfc.errors import DfcError
from dfc.models.base import ClassifierModule, OptimizerName, Task
from dfc.networks import dinov2
from dfc.networks.backbone import Backbone
from dfc.networks.lora import LoraNetwork

_IMAGES_A_CLASS = 200  # for the head's start


class LoraModule(ClassifierModule):
    """Cross-entropy on a cosine head, with low-rank adapters on every block of a frozen vision transformer.

    The network learns the classes and keeps most of what it knew of other images.

    Args:
        rank: The rank of each adapter.
        patch_dropout: The share of each training image's patches that is left out, which makes a step that much
            cheaper (Liu et al. 2023). EVA and BEiT always get every patch.
        head_scale: Multiplies the cosines.
        head_lr: The head's learning rate; `lr` is the adapters'.
        warmup_steps: A linear rise before the schedule, added to any `warmup_epochs`.
        backbone: Any timm vision transformer.
        optimizer: `sgd`, `adam` or `adamw`.
        lr: The adapters' learning rate for the global batch.
        weight_decay: Applied to the adapters and the head.
        final_lr: The learning rate at the end of the cosine schedule.
        **kwargs: The other arguments of `ClassifierModule`.

    Raises:
        DfcError: If a setting is out of range.

    Example:
        Trainer(max_steps=120).fit(LoraModule(rank=8), datamodule=FolderDataModule("my_images", image_size=112))
    """

    network: LoraNetwork

    def __init__(
        self,
        rank: int = 16,
        patch_dropout: float = 0.5,
        head_scale: float = 16.0,
        head_lr: float = 3e-3,
        warmup_steps: int = 10,
        backbone: str = dinov2.NAME,
        optimizer: OptimizerName = "adamw",
        lr: float = 1e-3,
        weight_decay: float = 0.01,
        final_lr: float = 0.0,
        **kwargs: Any,
    ) -> None:
        if not (rank > 0 and 0 < head_scale < math.inf and 0 <= head_lr < math.inf and warmup_steps >= 0):
            raise DfcError("LoRA's rank and head_scale must be above 0, and head_lr and warmup_steps not negative.")
        if not 0 <= patch_dropout < 1:
            raise DfcError(f"LoRA's patch_dropout must be at least 0 and below 1, not {patch_dropout}.")
        super().__init__(
            backbone=backbone, optimizer=optimizer, lr=lr, weight_decay=weight_decay, final_lr=final_lr, **kwargs
        )

    def build_network(self, backbone: Backbone, task: Task) -> LoraNetwork:
        """Add the adapters and the cosine head."""
        rank, scale, patch_dropout = (self.hparams[name] for name in ("rank", "head_scale", "patch_dropout"))
        return LoraNetwork(backbone, len(task.classes), rank, scale, patch_dropout)

    def parameter_groups(self) -> list[dict[str, Any]]:
        """The adapters, and the head with its own learning rate."""
        adapters = [parameter for parameter in self.network.backbone.parameters() if parameter.requires_grad]
        return [{"params": adapters}, {"params": [self.network.class_directions], "lr": self.hparams["head_lr"]}]

    def warmup_length(self, steps_per_epoch: int) -> int:
        """The warm-up in steps, whatever the length of an epoch."""
        return super().warmup_length(steps_per_epoch) + self.hparams["warmup_steps"]

    def on_fit_start(self) -> None:
        """Start the head at the frozen network's class means."""
        if not self.network.centre.any():  # a checkpoint brings its own head
            train = self.training_features(_IMAGES_A_CLASS)
            assert train.labels is not None
            self.network.start_head(train.space("tuned"), train.labels)
