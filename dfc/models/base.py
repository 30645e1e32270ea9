"""What the training methods share: the backbone, the optimiser, exact validation and the checkpoint's form."""

import math
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule
from torch import Tensor, nn
from torchmetrics.functional.classification import multiclass_stat_scores

from dfc.data.batch import Batch
from dfc.datamodules.own import image_data
from dfc.errors import DfcError
from dfc.features import ranks
from dfc.models.averaging import moving_average
from dfc.models.schedule import ScheduleName, rate_factor
from dfc.networks.backbone import Backbone
from dfc.networks.blueprint import blueprint_of, build_from
from dfc.networks.classifier import BackboneClassifier, Encoding
from dfc.networks.weights import find_weights
from dfc.runs.weights import resolve_network

OptimizerName = Literal["sgd", "adam", "adamw"]

_DEFAULT_BACKBONE = "resnet50.a1_in1k"


class _Validated(NamedTuple):
    indices: Tensor
    outputs: Tensor
    labels: Tensor
    domains: Tensor


class Task(Protocol):
    """What a module reads from its DataModule."""

    image_size: int

    @property
    def classes(self) -> list[str]: ...

    @property
    def source_domains(self) -> list[str]: ...


class ClassifierModule(LightningModule):
    """The base of the training methods. The network is built once the data has told the number of classes.

    Args:
        backbone: Any timm or Hugging Face image model.
        weights: A local weights file, a checkpoint or a finished run, in place of the published weights.
        pretrained: Set to false to train from random weights.
        optimizer: Weight decay is added to the gradient, except under adamw.
        lr: The learning rate for the global batch.
        momentum: For sgd.
        nesterov: For sgd.
        weight_decay: Applied to every parameter, biases and norms included.
        schedule: Changes the rate at every step.
        final_lr: Where the cosine ends.
        warmup_epochs: A linear rise before the schedule; counted in trainer.max_epochs.
        freeze_batch_norm: Keep the pretrained statistics; scale and shift still train.
        average_from_step: Validate and save the mean of the weights from this step on (SMA).
        channels_last: Use that memory format in training, except on Apple's GPUs.
        compile: Run the backbone through torch.compile in training.
    """

    network: BackboneClassifier
    classes: list[str]

    def __init__(
        self,
        backbone: str = _DEFAULT_BACKBONE,
        weights: str | None = None,
        pretrained: bool = True,
        optimizer: OptimizerName = "sgd",
        lr: float = 0.1,
        momentum: float = 0.9,
        nesterov: bool = True,
        weight_decay: float = 5e-4,
        schedule: ScheduleName = "cosine",
        final_lr: float = 1e-6,
        warmup_epochs: int = 0,
        freeze_batch_norm: bool = False,
        average_from_step: int | None = None,
        channels_last: bool = True,
        compile: bool = False,
    ) -> None:
        super().__init__()
        if lr <= 0 or min(momentum, weight_decay, final_lr, warmup_epochs) < 0:
            raise DfcError("The learning rate must be positive, and the optimiser's other settings not negative.")
        self.save_hyperparameters(logger=False)
        self._validated: list[_Validated] = []

    def build_network(self, backbone: Backbone, task: Task) -> BackboneClassifier:
        """The method's network around a backbone."""
        raise NotImplementedError

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Everything to log; `loss` is minimised."""
        raise NotImplementedError

    def validation_output(self, images: Tensor) -> Tensor:
        """What `validation_metrics` is given for each image."""
        return self.network(images).logits

    def validation_metrics(self, outputs: Tensor, labels: Tensor, domains: Tensor) -> dict[str, float]:
        """Accuracy is the unweighted mean over source domains: DomainBed's training-domain validation."""
        masks, classes = [domains == domain for domain in domains.unique()], outputs.shape[1]
        # From counts, in float64, so that equal accuracies tie exactly.
        counts = torch.stack([multiclass_stat_scores(outputs[own], labels[own], classes, "micro") for own in masks])
        hits, _, _, _, images = counts.double().T
        accuracy = (hits / images).mean()
        return {"accuracy": 100 * accuracy.item(), "loss": nn.functional.cross_entropy(outputs, labels).item()}

    def parameter_groups(self) -> list[dict[str, Any]]:
        """For the optimiser."""
        return [{"params": list(self.parameters())}]

    def unaveraged_parameters(self) -> list[Tensor]:
        """Those that weight averaging leaves at their latest value."""
        return []

    def find_start(self) -> tuple[str, Path | None]:
        """The backbone's name, and the weights that it starts from, which are fetched if need be."""
        name, weights = self.hparams["backbone"], self.hparams["weights"]
        if not self.hparams["pretrained"]:
            if weights is not None:
                raise DfcError(
                    f"--model.pretrained false would ignore the weights in {weights}. Leave one of them out."
                )
            return name, None
        name, weights = resolve_network(name, weights, named=name != _DEFAULT_BACKBONE)
        return name, find_weights(name, weights)

    def build_for(self, task: Task) -> None:
        """Build the network for the task's classes, or check that the one there has them."""
        if not hasattr(self, "network"):
            name, weights = self.find_start()
            self._adopt(self.build_network(Backbone(name, task.image_size, weights), task), task.classes)
        elif self.classes != task.classes:
            raise DfcError(f"The model was trained on the classes {self.classes}, but the data has {task.classes}.")

    def configure_model(self) -> None:
        try:
            trainer = self.trainer
        except RuntimeError:  # there is none under `load_from_checkpoint`, which builds from the checkpoint instead
            return
        self.build_for(image_data(trainer.datamodule))  # type: ignore[attr-defined]
        if trainer.strategy.root_device.type == "mps":  # BatchNorm's gradients have been wrong there
            self.network.backbone.use_channels_last(False)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["network"] = blueprint_of(self.network)
        checkpoint["classes"] = self.classes

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Needs neither the data nor the pretrained weights."""
        if not hasattr(self, "network") and checkpoint["network"]:
            self._adopt(build_from(checkpoint["network"]), checkpoint["classes"])

    def _adopt(self, network: BackboneClassifier, classes: list[str]) -> None:
        self.network, self.classes = network, classes
        if self.hparams["channels_last"]:
            network.backbone.use_channels_last()

    def configure_callbacks(self) -> list[Callback]:
        from_step = self.hparams["average_from_step"]
        if from_step is None or self.trainer.state.fn != "fit":
            return []
        return [moving_average(from_step, self.trainer.strategy.root_device, self.unaveraged_parameters)]

    def build_optimizer(self) -> torch.optim.Optimizer:
        """The recipe's, with no schedule."""
        settings, groups = self.hparams, self.parameter_groups()
        options = {"lr": settings["lr"], "weight_decay": settings["weight_decay"]}
        if settings["optimizer"] == "sgd":
            nesterov = settings["nesterov"] and settings["momentum"] > 0
            return torch.optim.SGD(groups, momentum=settings["momentum"], nesterov=nesterov, **options)
        # The fused kernel unscales half-precision gradients itself, which rules out clipping them.
        fused = self.device.type in ("cpu", "cuda") and self.trainer.gradient_clip_val is None
        return torch.optim.Adam(groups, decoupled_weight_decay=settings["optimizer"] == "adamw", fused=fused, **options)

    def configure_optimizers(self) -> Any:
        settings, optimizer = self.hparams, self.build_optimizer()
        total_steps = self.trainer.estimated_stepping_batches
        if settings["schedule"] == "cosine" and not 0 <= total_steps < math.inf:
            raise DfcError("A cosine schedule needs an end: set --trainer.max_epochs or --trainer.max_steps.")
        self.trainer.fit_loop.setup_data()  # a run that is bounded by steps alone has not counted its batches yet
        steps_per_epoch = math.ceil(self.trainer.num_training_batches / self.trainer.accumulate_grad_batches)
        factor = partial(
            rate_factor,
            schedule=settings["schedule"],
            total_steps=total_steps,
            warmup_steps=settings["warmup_epochs"] * steps_per_epoch,
            floor=settings["final_lr"] / settings["lr"],
        )
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def forward(self, images: Tensor) -> Encoding:
        """`images` are RGB floats in [0, 1]."""
        return self.network(images)

    def on_train_start(self) -> None:
        if self.hparams["compile"]:
            self.network.backbone.compile_for_training()
        if self.hparams["freeze_batch_norm"]:  # Lightning restores each layer's mode after validation
            for layer in self.modules():
                if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                    layer.eval()

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        # Lightning frees the old gradients only after the forward pass, which then has to find other memory.
        if batch_idx % self.trainer.accumulate_grad_batches == 0:
            self.zero_grad()

    def _as_batch(self, batch: Any) -> Batch:
        return batch if isinstance(batch, Batch) else image_data(self.trainer.datamodule).as_batch(batch)  # type: ignore[attr-defined]

    def training_step(self, batch: Batch) -> Tensor:
        batch = self._as_batch(batch)
        losses = self.losses(batch)
        rate = torch.full((), self.trainer.optimizers[0].param_groups[0]["lr"], device=self.device)
        values = {f"train/{name}": value for name, value in (losses | {"lr": rate}).items()}
        self.log_dict(values, on_step=False, on_epoch=True, sync_dist=True, batch_size=len(batch.labels))
        return losses["loss"]

    def on_train_batch_end(self, *_: Any) -> None:
        if self.global_step == self.trainer.max_steps:
            self.trainer.should_stop = True  # makes Lightning validate the last step, even in mid-epoch

    def validation_step(self, batch: Batch) -> None:
        batch = self._as_batch(batch)
        outputs = self.validation_output(batch.images).float()
        self._validated.append(_Validated(batch.indices.cpu(), outputs.cpu(), batch.labels.cpu(), batch.domains.cpu()))

    def on_validation_epoch_end(self) -> None:
        batches = [batch for share in ranks.gather(self._validated) for batch in share]
        self._validated = []
        indices, outputs, labels, domains = (torch.cat(column) for column in zip(*batches, strict=True))
        if not outputs.isfinite().all():
            raise DfcError("Training has diverged: the network's output is not finite. Lower --model.lr.")
        # Ranks get equal batches by repeating images; here each counts once. A user's own loader gives no indices.
        once = np.arange(len(indices)) if (indices < 0).any() else np.unique(indices.numpy(), return_index=True)[1]
        metrics = self.validation_metrics(outputs[once], labels[once], domains[once])
        self.log_dict({f"val/{name}": value for name, value in metrics.items()}, prog_bar=True)

    def test_step(self, batch: Batch) -> None:
        """OODEvaluation tests accuracy and detection together, so that each image passes the network once."""

    def predict_step(self, batch: Batch) -> Encoding:
        return self(self._as_batch(batch).images)
