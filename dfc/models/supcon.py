"""Supervised contrastive training."""

from typing import Any, cast

import torch
from torch import Tensor

from dfc.data.batch import Batch
from dfc.errors import DfcError
from dfc.models.base import ClassifierModule, Task
from dfc.networks.backbone import Backbone
from dfc.networks.classifier import ContrastiveEncoder
from dfc.ood.accuracy import cross_validated_accuracy


def supcon_loss(vectors: Tensor, labels: Tensor, temperature: float, base_temperature: float) -> Tensor:
    """Khosla et al. 2020, on unit vectors [N, D]. Anchors that have no positive are left out of the mean."""
    itself = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    with torch.autocast(vectors.device.type, enabled=False):
        similarity = vectors @ vectors.T / temperature
    log_probability = similarity.masked_fill(itself, torch.finfo(similarity.dtype).min).log_softmax(dim=1)
    positive = (labels[:, None] == labels) & ~itself
    counts = positive.sum(dim=1)
    per_anchor = -log_probability.where(positive, 0).sum(dim=1) / counts.clamp(min=1)
    return temperature / base_temperature * per_anchor.sum() / (counts > 0).sum().clamp(min=1)


class SupConModule(ClassifierModule):
    """Supervised contrastive training, as in SSD (Sehwag et al. 2021).

    The defaults are the recipe in appendix F.4 of Domain Feature Collapse, which also needs `pretrained=False`. The
    network has no class head, so detectors that need logits do not apply.

    Args:
        temperature: The cosine similarities are divided by it.
        base_temperature: The loss is multiplied by temperature / base_temperature. SSD's learning rate assumes this.
        projection_width: The output width of the projection head.
        lr: The learning rate for the global batch.
        nesterov: Use Nesterov momentum with sgd.
        final_lr: The learning rate at the end of the cosine schedule.
        warmup_epochs: The learning rate rises linearly for this many epochs, which count towards trainer.max_epochs.
        **kwargs: The other arguments of `ClassifierModule`.

    Raises:
        DfcError: If a temperature or the projection width is not above 0.

    Example:
        module = SupConModule(backbone="resnet50", pretrained=False)
    """

    network: ContrastiveEncoder

    def __init__(
        self,
        temperature: float = 0.5,
        base_temperature: float = 0.07,
        projection_width: int = 128,
        lr: float = 0.5,
        nesterov: bool = False,
        final_lr: float = 1e-4,
        warmup_epochs: int = 10,
        **kwargs: Any,
    ) -> None:
        if not (temperature > 0 and base_temperature > 0 and projection_width > 0):
            raise DfcError("SupCon's temperature, base_temperature and projection_width must be above 0.")
        super().__init__(lr=lr, nesterov=nesterov, final_lr=final_lr, warmup_epochs=warmup_epochs, **kwargs)

    def build_network(self, backbone: Backbone, task: Task) -> ContrastiveEncoder:
        """Add a projection head to the backbone."""
        return ContrastiveEncoder(backbone, self.hparams["projection_width"])

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Contrast the views of the global batch, across all ranks."""
        vectors, labels = self.network.project(batch.images), batch.labels
        if self.trainer.world_size > 1:
            # [ranks, 2B, ...] → [ranks · 2B, ...]. With sync_grads, DDP's mean equals one process's gradient.
            vectors = cast(Tensor, self.all_gather(vectors, sync_grads=True)).flatten(0, 1)
            labels = cast(Tensor, self.all_gather(labels)).flatten(0, 1)
        return {"loss": supcon_loss(vectors, labels, self.hparams["temperature"], self.hparams["base_temperature"])}

    def validation_output(self, images: Tensor) -> Tensor:
        """Return the unit-length projections."""
        return self.network.project(images)

    def validation_metrics(self, outputs: Tensor, labels: Tensor, domains: Tensor) -> dict[str, float]:
        """Measure the cross-validated kNN accuracy of the projections."""
        return {"accuracy": 100 * cross_validated_accuracy(outputs, labels)}
