"""INSURE, a method for domain generalization."""

import logging
import math
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from dfc.common.devices import sent_to
from dfc.data.batch import Batch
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
    """INSURE (Yu et al., arXiv 2309.04063), re-implemented from the paper's description.

    A learnt mask splits the features z into z*, which predicts the class, and z′, which predicts the domain. A weight
    of 0 drops its term from the loss.

    Args:
        domain_weight: The weight of the domain head's cross-entropy on z′.
        bottleneck_weight: The weight of the information bottleneck (the paper's ε).
        class_sufficiency_weight: The weight of the term that makes z* predict the class as z does (α).
        domain_sufficiency_weight: The weight of the term that makes z′ predict the domain as z does (α).
        purification_weight: The weight of the term that makes the class head ignore another image's z′ (β).
        sparsity_weight: The weight of the term that turns the mask off (γ).
        sparsity_reduction: The paper's `sum` empties the mask unless γ is divided by the feature width.
        purification_head: `domain` is the paper's ablation, which removes domain-specific class information.
        purification_space: Whether the purification term compares probabilities or logits.
        detach_targets: Stop the gradient through z's prediction in the sufficiency losses. Training may then diverge,
            because z and its part share one head, so every update moves the target too.
        training_mask: `hard` is binary, with a straight-through gradient. `soft` is a sigmoid.
        inference_mask: The mask that validation, testing and the guard use. `test` may change it.
        initial_mask_logit: The starting logit of every coordinate of the mask. A positive one starts it on.
        mask_lr: The mask's learning rate. By default it is 3.5e-4 × 5,000 / the run's steps, so that the mask can
            change as much in a run of any length.
        ramp_fraction: The share of the run over which α and β rise.
        optimizer: sgd, adam or adamw.
        lr: The learning rate of everything but the mask.
        weight_decay: Applied to every parameter but the mask.
        schedule: cosine lowers the learning rate at every step, and constant keeps it.
        freeze_batch_norm: Keep BatchNorm's pretrained statistics. Its scale and shift still train.
        average_from_step: Validate and save the simple moving average of the weights from this step on.
        average_mask: Average the mask's logits with the weights. The tested mask then lags behind the learnt one.
        **kwargs: The other arguments of `ClassifierModule`.

    Raises:
        DfcError: When the network is built, if `purification_head` is `domain` and there is only one source domain.

    Example:
        module = InsureModule(backbone="resnet18.a1_in1k", purification_weight=0)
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
        """Add the bottleneck, the mask and the two heads to the backbone."""
        settings, domains = self.hparams, len(task.source_domains)
        if settings["purification_head"] == "domain" and domains < 2:
            raise DfcError("Purification through the domain head needs at least two source domains.")
        return InsureNetwork(
            backbone, len(task.classes), domains, settings["initial_mask_logit"], settings["inference_mask"]
        )

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Give the mask its own learning rate, and no weight decay."""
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
        """Leave the mask out of weight averaging, unless `average_mask` is set."""
        return [] if self.hparams["average_mask"] else [self.network.mask.logits]

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the weighted loss, each of its terms, and the share of the mask that is on."""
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
        """Log the share of the mask that is on."""
        self.log("val/mask_on", self.network.mask.share_on(), sync_dist=True)

    def on_train_end(self) -> None:
        """Warn if the mask has emptied."""
        if self.network.mask.share_on() == 0 and self.trainer.is_global_zero:
            log.warning("INSURE's mask ended with every unit off. Train for longer, or lower --model.sparsity_weight.")
