"""What the training methods share: the backbone, the optimiser, exact validation and the checkpoint's form."""

import io
import math
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple, Protocol, Self

import numpy as np
import torch
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Callback, LightningModule
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.data import DistributedSampler
from torchmetrics.functional.classification import multiclass_stat_scores

from dfc.data.batch import Batch
from dfc.data.collection import fixed_sample
from dfc.datamodules.own import image_data
from dfc.errors import DfcError
from dfc.features import ranks
from dfc.features.encoder import ClassifierEncoder, Encoders
from dfc.features.indexed import read_features
from dfc.features.sets import ImageSet
from dfc.models.averaging import moving_average
from dfc.models.schedule import ScheduleName, rate_factor
from dfc.networks.backbone import Backbone
from dfc.networks.blueprint import backbone_from, blueprint_of, describe_backbone
from dfc.networks.classifier import BackboneClassifier, Encoding, LinearClassifier
from dfc.networks.weights import find_weights
from dfc.ood.features import Features
from dfc.runs.imports import refuse_foreign_imports
from dfc.runs.weights import resolve_network

OptimizerName = Literal["sgd", "adam", "adamw"]

_DEFAULT_BACKBONE = "resnet50.a1_in1k"


class _Validated(NamedTuple):
    indices: Tensor
    outputs: Tensor
    labels: Tensor
    domains: Tensor


class Task(Protocol):
    """What `build_network` is told of the data, by the DataModule or by a checkpoint."""

    @property
    def image_size(self) -> int:
        """The side of the network's input, in pixels."""

    @property
    def classes(self) -> list[str]:
        """The known classes, by label."""

    @property
    def source_domains(self) -> list[str]:
        """The domains that train, in the order of `Batch.domains`."""


class _StoredTask(NamedTuple):
    image_size: int
    classes: list[str]
    source_domains: list[str]


class ClassifierModule(LightningModule):
    """The base of the training methods, dfc's and your own. By itself it trains a linear head with cross-entropy.

    Override `losses` for another loss, and `build_network` for another network. The arguments of a subclass become
    `--model.*` flags, and are kept in `self.hparams`.

    Args:
        backbone: Any timm or Hugging Face image model.
        weights: A local weights file, a checkpoint or a finished run, in place of the published weights.
        pretrained: Set to false to train from random weights.
        optimizer: sgd, adam or adamw. Weight decay is added to the gradient, except under adamw.
        lr: The learning rate for the global batch.
        momentum: The momentum of sgd.
        nesterov: Use Nesterov momentum with sgd.
        weight_decay: Applied to every parameter, biases and norms included.
        schedule: cosine lowers the learning rate at every step, and constant keeps it.
        final_lr: The learning rate at the end of the cosine schedule.
        warmup_epochs: The learning rate rises linearly for this many epochs, which count towards trainer.max_epochs.
        freeze_batch_norm: Keep BatchNorm's pretrained statistics. Its scale and shift still train.
        average_from_step: Validate and save the simple moving average (SMA) of the weights from this step on.
        channels_last: Train in the channels-last memory format, except on Apple's GPUs.
        compile: Run the backbone through torch.compile in training.

    Raises:
        DfcError: If a setting of the optimiser is out of range.

    Example:
        class Smoothed(ClassifierModule):
            def losses(self, batch):
                logits = self.network(batch.images).logits
                return {"loss": functional.cross_entropy(logits, batch.labels, label_smoothing=0.1)}
    """

    network: BackboneClassifier
    classes: list[str]
    _built_layers: frozenset[tuple[str, type]] = frozenset()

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
        """Build what becomes `self.network`. It is called again whenever a checkpoint is loaded, with no data at hand.

        Args:
            backbone: With the starting weights, or with random ones that a checkpoint will replace.
            task: The classes, the source domains and the image size.

        Returns:
            The network that validation, detectors and the guard read.
        """
        return LinearClassifier(backbone, len(task.classes))

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Compute a training step's loss.

        Args:
            batch: This device's share of the augmented batch.

        Returns:
            Scalars, each logged as `train/<name>`. The one called `loss` is minimised.
        """
        return {"loss": nn.functional.cross_entropy(self.network(batch.images).logits, batch.labels)}

    def validation_output(self, images: Tensor) -> Tensor:
        """Compute what `validation_metrics` is given. By default these are the logits.

        Args:
            images: A validation batch, as RGB floats in [0, 1].

        Returns:
            A row for each image.

        Raises:
            DfcError: If the network gives no logits and this method is not overridden.
        """
        if (logits := self.network(images).logits) is None:
            raise DfcError("Your network gives no logits, so override validation_output and validation_metrics.")
        return logits

    def validation_metrics(self, outputs: Tensor, labels: Tensor, domains: Tensor) -> dict[str, float]:
        """Compute what is logged as `val/<name>`, from every validation image once, whatever the number of devices.

        Args:
            outputs: The rows from `validation_output`, on the CPU.
            labels: Each image's class.
            domains: Each image's source domain.

        Returns:
            `accuracy`, in percent, chooses the best checkpoint. It is the unweighted mean over source domains, which
            is DomainBed's training-domain validation.
        """
        masks, classes = [domains == domain for domain in domains.unique()], outputs.shape[1]
        # From counts, in float64, so that equal accuracies tie exactly.
        counts = torch.stack([multiclass_stat_scores(outputs[own], labels[own], classes, "micro") for own in masks])
        hits, _, _, _, images = counts.double().T
        accuracy = (hits / images).mean()
        return {"accuracy": 100 * accuracy.item(), "loss": nn.functional.cross_entropy(outputs, labels).item()}

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Choose the parameters to train. By default they are all in one group.

        Returns:
            Parameter groups, as torch's optimisers take them. A group may have its own `lr` and `weight_decay`.
        """
        return [{"params": list(self.parameters())}]

    def warmup_length(self, steps_per_epoch: int) -> int:
        """Choose the length of the learning rate's warm-up.

        Args:
            steps_per_epoch: The number of optimiser steps in an epoch.

        Returns:
            The number of steps over which the rate rises.
        """
        return self.hparams["warmup_epochs"] * steps_per_epoch

    def training_features(self, per_class: int | None = None) -> Features:
        """Pass unaugmented training images through the network as it is now. Under DDP, every rank must call it.

        Args:
            per_class: Take a fixed sample of at most that many images from each class.

        Returns:
            Every space of the network, with the labels, on the CPU and the same on all ranks.

        Example:
            def on_fit_start(self):
                train = self.training_features(per_class=100)
                self.network.centre.copy_(train.features.mean(dim=0))
        """
        data = image_data(self.trainer.datamodule)  # type: ignore[attr-defined]
        labels, train = data.splits.labels, data.splits.indices("train")
        by_class = [train[labels[train] == label] for label in np.unique(labels[train])]
        chosen = np.concatenate([rows[fixed_sample(len(rows), per_class)] for rows in by_class])
        images = ImageSet.of("train", data.splits.collection.images, data.evaluation_pixels, labels=labels)
        encoders = Encoders(classifier=ClassifierEncoder(self.network, data.preprocessing))
        return read_features(encoders, images.take(chosen), self.device)

    def unaveraged_parameters(self) -> list[Tensor]:
        """Return the parameters that weight averaging leaves at their latest value. By default there are none."""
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
            self._build(Backbone(name, task.image_size, weights), task)
        elif self.classes != task.classes:
            raise DfcError(f"The model was trained on the classes {self.classes}, but the data has {task.classes}.")

    def configure_model(self) -> None:
        """Build the network for the trainer's data, unless a checkpoint has built it."""
        try:
            trainer = self.trainer
        except RuntimeError:  # there is none under `load_from_checkpoint`, which builds from the checkpoint instead
            return
        self.build_for(image_data(trainer.datamodule))  # type: ignore[attr-defined]
        if trainer.strategy.root_device.type == "mps":  # BatchNorm's gradients have been wrong there
            self.network.backbone.use_channels_last(False)

    def describe_network(self) -> dict[str, Any]:
        """The plain values from which `on_load_checkpoint` builds the network again."""
        custom = {"kind": "custom", "method": type(self).__name__, **describe_backbone(self.network.backbone)}
        blueprint = blueprint_of(self.network) or custom
        return {"network": blueprint, "classes": self.classes, "source_domains": self._source_domains}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Store the description of the network."""
        checkpoint.update(self.describe_network())

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Build the checkpoint's network, which needs neither the data nor the pretrained weights."""
        if not hasattr(self, "network") and (blueprint := checkpoint["network"]):
            # Older checkpoints have no names for the domains, and only INSURE's have their number.
            numbered = [str(number) for number in range(blueprint.get("options", {}).get("domains", 1))]
            task = _StoredTask(blueprint["size"], checkpoint["classes"], checkpoint.get("source_domains", numbered))
            self._build(backbone_from(blueprint), task)
            if blueprint["kind"] == "custom" and not self.network.is_custom:  # its tensors may well fit
                raise DfcError(f"This checkpoint's network is built by {blueprint['method']}. Load it with that class.")
            if (own := blueprint_of(self.network)) and own["kind"] != blueprint["kind"]:
                name = type(self).__name__
                raise DfcError(f"{name} did not train this checkpoint. Use the class in its run's config.yaml.")

    @classmethod
    def load_from_checkpoint(
        cls,
        checkpoint_path: str | Path | IO[bytes],
        map_location: Any = None,
        hparams_file: str | Path | None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        allow: Collection[str] = (),
        **kwargs: Any,
    ) -> Self:
        """Load a module as Lightning does, except that the checkpoint cannot make it import other people's code.

        Args:
            checkpoint_path: A path, a URL or an open file.
            map_location: As in `torch.load`.
            hparams_file: A YAML or CSV file that replaces the stored hyperparameters.
            strict: Whether the tensors must match the network's exactly.
            weights_only: False trusts the checkpoint completely, and unpickles whatever it holds.
            allow: Classes outside dfc, torch and Lightning that its hyperparameters may name, or their packages.
            **kwargs: Hyperparameters that replace the stored ones.

        Returns:
            The module, with the network that its class builds and the checkpoint's weights.

        Raises:
            DfcError: If the checkpoint names a class that is not allowed, or holds another method's network.

        Example:
            module = CrossEntropyModule.load_from_checkpoint("runs/first/checkpoints/best.ckpt")
        """
        if weights_only is False:
            return super().load_from_checkpoint(checkpoint_path, map_location, hparams_file, strict, False, **kwargs)
        if isinstance(checkpoint_path, str | Path):
            content = get_filesystem(checkpoint_path).cat_file(str(checkpoint_path))
        else:
            content = checkpoint_path.read()
        outline = torch.load(io.BytesIO(content), map_location="meta", weights_only=True)
        # Only a checkpoint from LightningCLI has one. Without it, hyperparameters reach the class as plain values.
        if stored := [part for part in outline.values() if isinstance(part, dict) and "_instantiator" in part]:
            stored += [outline.get(key) for key in ("hyper_parameters", "hparams", "module_arguments")]
            allowed = [f"{cls.__module__}.{cls.__qualname__}", *([allow] if isinstance(allow, str) else allow)]
            refuse_foreign_imports(stored, allowed, checkpoint_path, 'pass allow=["{}"]')
        return super().load_from_checkpoint(io.BytesIO(content), map_location, hparams_file, strict, True, **kwargs)

    def _build(self, backbone: Backbone, task: Task) -> None:
        network = self.build_network(backbone, task)
        if not isinstance(network, BackboneClassifier):
            raise DfcError(f"build_network must return a dfc.models.BackboneClassifier, not {type(network).__name__}.")
        network.is_custom = not type(self).build_network.__module__.startswith("dfc.")
        self.network, self.classes, self._source_domains = network, task.classes, task.source_domains
        self._built_layers = _layer_kinds(network)
        if self.hparams["channels_last"]:
            network.backbone.use_channels_last()

    def configure_callbacks(self) -> list[Callback]:
        """Add weight averaging, if `average_from_step` asks for it."""
        from_step = self.hparams["average_from_step"]
        if from_step is None or self.trainer.state.fn != "fit":
            return []
        return [moving_average(from_step, self.trainer.strategy.root_device, self.unaveraged_parameters)]

    def build_optimizer(self) -> torch.optim.Optimizer:
        """Build the optimiser that the hyperparameters describe, without its schedule."""
        settings, groups = self.hparams, self.parameter_groups()
        options = {"lr": settings["lr"], "weight_decay": settings["weight_decay"]}
        if settings["optimizer"] == "sgd":
            nesterov = settings["nesterov"] and settings["momentum"] > 0
            return torch.optim.SGD(groups, momentum=settings["momentum"], nesterov=nesterov, **options)
        # The fused kernel unscales half-precision gradients itself, which rules out clipping them.
        fused = self.device.type in ("cpu", "cuda") and self.trainer.gradient_clip_val is None
        return torch.optim.Adam(groups, decoupled_weight_decay=settings["optimizer"] == "adamw", fused=fused, **options)

    def configure_optimizers(self) -> Any:
        """Build the optimiser, with a schedule that changes the learning rate at every step."""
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
            warmup_steps=self.warmup_length(steps_per_epoch),
            floor=settings["final_lr"] / settings["lr"],
        )
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def forward(self, images: Tensor) -> Encoding:
        """Run the network.

        Args:
            images: [batch, 3, height, width], as RGB floats in [0, 1].

        Returns:
            The features and, if the network has a class head, the logits.
        """
        return self.network(images)

    def on_train_start(self) -> None:
        """Check that the network is still the one that was built, then compile and freeze it as asked."""
        if changed := sorted({name for name, _ in _layer_kinds(self.network) ^ self._built_layers}):
            raise DfcError(
                f"The layer {changed[0]} was changed after build_network, so a checkpoint would be loaded into a "
                "different network from the one that was trained. Make the change in build_network."
            )
        if self.hparams["compile"]:
            self.network.backbone.compile_for_training()
        if self.hparams["freeze_batch_norm"]:  # Lightning restores each layer's mode after validation
            for layer in self.modules():
                if isinstance(layer, _BatchNorm):
                    layer.eval()

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        """Free the old gradients early."""
        # Lightning frees the old gradients only after the forward pass, which then has to find other memory.
        if batch_idx % self.trainer.accumulate_grad_batches == 0:
            self.zero_grad()

    def _as_batch(self, batch: Any) -> Batch:
        return batch if isinstance(batch, Batch) else image_data(self.trainer.datamodule).as_batch(batch)  # type: ignore[attr-defined]

    def training_step(self, batch: Batch) -> Tensor:
        """Log what `losses` returns, and give Lightning the one called `loss`."""
        batch = self._as_batch(batch)
        losses = self.losses(batch)
        if not isinstance(losses, dict) or "loss" not in losses:
            raise DfcError(f'{type(self).__name__}.losses must return a dictionary such as {{"loss": loss}}.')
        rate = torch.full((), self.trainer.optimizers[0].param_groups[0]["lr"], device=self.device)
        values = {f"train/{name}": value for name, value in (losses | {"lr": rate}).items()}
        self.log_dict(values, on_step=False, on_epoch=True, sync_dist=True, batch_size=len(batch.labels))
        return losses["loss"]

    def on_train_batch_end(self, *_: Any) -> None:
        """Stop at the last step."""
        if self.global_step == self.trainer.max_steps:
            self.trainer.should_stop = True  # makes Lightning validate the last step, even in mid-epoch

    def validation_step(self, batch: Batch) -> None:
        """Keep the batch's `validation_output` until the end of the epoch."""
        batch = self._as_batch(batch)
        outputs = self.validation_output(batch.images).float()
        self._validated.append(_Validated(batch.indices.cpu(), outputs.cpu(), batch.labels.cpu(), batch.domains.cpu()))

    def on_validation_epoch_end(self) -> None:
        """Join the outputs of all ranks, and log their `validation_metrics`."""
        shares = [_joined(share) for share in ranks.gather(self._validated)]
        self._validated = []
        if (shares[0].indices < 0).any():
            shares = _numbered(shares, self.trainer.val_dataloaders)
        indices, outputs, labels, domains = _joined(shares)
        if not outputs.isfinite().all():
            raise DfcError("Training has diverged: the network's output is not finite. Lower --model.lr.")
        # Ranks get equal batches by repeating images; here each counts once.
        once = np.unique(indices.numpy(), return_index=True)[1]
        metrics = self.validation_metrics(outputs[once], labels[once], domains[once])
        self.log_dict({f"val/{name}": value for name, value in metrics.items()}, prog_bar=True, sync_dist=True)

    def test_step(self, batch: Batch) -> None:
        """OODEvaluation tests accuracy and detection together, so that each image passes the network once."""

    def predict_step(self, batch: Batch) -> Encoding:
        """Return the network's output for the batch."""
        return self(self._as_batch(batch).images)


def _joined(parts: list[_Validated]) -> _Validated:
    return _Validated(*(torch.cat(column) for column in zip(*parts, strict=True)))


def _numbered(shares: list[_Validated], loader: Any) -> list[_Validated]:
    """A user's loader gives no indices. Its sampler gives images to the ranks in turn, then repeats the first ones."""
    sampler: Any = getattr(loader, "sampler", None)
    is_padded = isinstance(sampler, DistributedSampler)
    numbered = []
    for rank, share in enumerate(shares):
        positions = torch.arange(len(share.indices)) * len(shares) + rank
        numbered.append(share._replace(indices=positions % len(sampler.dataset) if is_padded else positions))
    return numbered


def _layer_kinds(network: nn.Module) -> frozenset[tuple[str, type]]:
    """Without BatchNorm, which DDP exchanges for its synchronised form."""
    layers = network.named_modules(prefix="network")
    return frozenset((name, type(layer)) for name, layer in layers if not isinstance(layer, _BatchNorm))
