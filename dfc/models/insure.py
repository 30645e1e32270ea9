import logging
import math
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from dfc.data.batch import Batch
from dfc.devices import sent_to
from dfc.errors import DfcError
from dfc.models import insure_losses as terms
from dfc.models.base import ClassifierModule, OptimizerName, Task
from dfc.models.schedule import ScheduleName
from dfc.networks.backbone import Backbone
from dfc.networks.insure import InsureNetwork, MaskKind

log = logging.getLogger(__name__)

_REFERENCE_MASK_LR = 3.5e-4
_REFERENCE_STEPS = 5000


class InsureModule(ClassifierModule):
    """INSURE (Yu et al., arXiv 2309.04063), re-implemented from the paper's description. A weight of 0 drops a term.

    Args:
        domain_weight: Weighs the domain head's cross-entropy on z′.
        bottleneck_weight: ε.
        class_sufficiency_weight: α, for z*.
        domain_sufficiency_weight: α, for z′.
        purification_weight: β.
        sparsity_weight: γ.
        sparsity_reduction: The paper's sum empties the mask unless γ is divided by the feature width.
        purification_head: `domain` is the paper's ablation, which expels domain-specific class information.
        purification_space: What the mean squared error compares.
        detach_targets: Stop the gradient through z's prediction in the sufficiency losses. Training may then diverge:
            z and its part share one head, so the target moves with the prediction that chases it.
        training_mask: `hard` is binary, with a straight-through gradient.
        inference_mask: The mask that validation, testing and the guard use. `test` may change it.
        initial_mask_logit: Every coordinate starts on.
        mask_lr: By default 3.5e-4 × 5,000 / the run's steps, so that the mask can travel as far in a run of any length.
        ramp_fraction: The share of the run over which α and β rise.
        average_mask: Average the mask's logits with the weights. The tested mask then lags the learnt one.
    """

    network: InsureNetwork

    def __init__(
        self,
        domain_weight: float = 1.0,
        bottleneck_weight: float = 1e-5,
        class_sufficiency_weight: float = 9.0,
        domain_sufficiency_weight: float = 9.0,
        purification_weight: float = 1.0,
        sparsity_weight: float = 1.0,
        sparsity_reduction: Literal["mean", "sum"] = "mean",
        purification_head: Literal["class", "domain"] = "class",
        purification_space: terms.PurificationSpace = "probabilities",
        detach_targets: bool = False,
        training_mask: MaskKind = "hard",
        inference_mask: MaskKind = "hard",
        initial_mask_logit: float = 1.0,
        mask_lr: float | None = None,
        ramp_fraction: float = 0.1,
        optimizer: OptimizerName = "adam",
        lr: float = 5e-5,
        weight_decay: float = 0.0,
        schedule: ScheduleName = "constant",
        freeze_batch_norm: bool = True,
        average_from_step: int | None = 100,
        average_mask: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            optimizer=optimizer,
            lr=lr,
            weight_decay=weight_decay,
            schedule=schedule,
            freeze_batch_norm=freeze_batch_norm,
            average_from_step=average_from_step,
            **kwargs,
        )

    def build_network(self, backbone: Backbone, task: Task) -> InsureNetwork:
        settings, domains = self.hparams, len(task.source_domains)
        if settings["purification_head"] == "domain" and domains < 2:
            raise DfcError("Purification through the domain head needs at least two source domains.")
        return InsureNetwork(
            backbone, len(task.classes), domains, settings["initial_mask_logit"], settings["inference_mask"]
        )

    def parameter_groups(self) -> list[dict[str, Any]]:
        steps = self.trainer.estimated_stepping_batches
        self._steps = steps if 0 < steps < math.inf else _REFERENCE_STEPS
        mask, mask_lr = self.network.mask.logits, self.hparams["mask_lr"]
        if mask_lr is None:  # under Adam a logit moves by about one learning rate a step
            mask_lr = _REFERENCE_MASK_LR * _REFERENCE_STEPS / self._steps
        return [
            {"params": [parameter for parameter in self.parameters() if parameter is not mask]},
            {"params": [mask], "lr": mask_lr, "weight_decay": 0.0},
        ]

    def unaveraged_parameters(self) -> list[Tensor]:
        return [] if self.hparams["average_mask"] else [self.network.mask.logits]

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        values = self._terms(batch)
        rising = terms.ramp(self.global_step, self.hparams["ramp_fraction"] * self._steps)
        loss = values["class"]
        for name, value in values.items():
            if name != "class":
                # A term that is off stays in the graph at weight 0, so DDP finds no unused parameter.
                scale = rising if name.endswith(("sufficiency", "purification")) else 1.0
                loss = loss + scale * self.hparams[f"{name}_weight"] * value
        logged = {f"loss_{name}": value for name, value in values.items()}
        return {"loss": loss, **logged, "mask_on": self.network.mask.share_on()}

    def _terms(self, batch: Batch) -> dict[str, Tensor]:
        network, settings = self.network, self.hparams
        mean, deviation = network.posterior(batch.images)
        z = mean + deviation * torch.randn_like(mean)
        mask = network.mask(settings["training_mask"])
        z_star, z_prime = mask * z, (1 - mask) * z
        partner = sent_to(terms.partners(len(z)), z.device)
        detach, space = settings["detach_targets"], settings["purification_space"]

        class_logits = network.class_head(z_star)
        values = {
            "class": functional.cross_entropy(class_logits, batch.labels),
            "bottleneck": terms.bottleneck(mean, deviation),
            "class_sufficiency": terms.sufficiency(network.class_head(z), class_logits, detach_whole=detach),
            "sparsity": terms.sparsity(network.mask.logits, settings["sparsity_reduction"]),
        }
        if network.domain_head is not None:
            domain_logits = network.domain_head(z_prime)
            values["domain"] = functional.cross_entropy(domain_logits, batch.domains)
            values["domain_sufficiency"] = terms.sufficiency(network.domain_head(z), domain_logits, detach_whole=detach)
        if settings["purification_head"] == "domain" and network.domain_head is not None:
            values["purification"] = terms.purification(network.domain_head, z_prime, z_star[partner], space)
        else:
            values["purification"] = terms.purification(network.class_head, z_star, z_prime[partner], space)
        return values

    def on_validation_epoch_start(self) -> None:
        self.log("val/mask_on", self.network.mask.share_on())

    def on_train_end(self) -> None:
        if self.network.mask.share_on() == 0 and self.trainer.is_global_zero:
            log.warning("INSURE's mask ended with every unit off. Train for longer, or lower --model.sparsity_weight.")
