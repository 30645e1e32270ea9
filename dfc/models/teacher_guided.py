"""Teacher-guided training, which keeps a frozen network's view of the domain in a classifier's features."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dfc.data.batch import Batch
from dfc.datamodules.base import ImageDataModule
from dfc.datamodules.own import OwnData, image_data
from dfc.errors import DfcError
from dfc.evaluation.sets import dataset_parts
from dfc.features.encoder import DomainEncoder
from dfc.features.indexed import encode
from dfc.models.base import ClassifierModule, Task
from dfc.networks import dinov2
from dfc.networks.backbone import Backbone
from dfc.networks.student import StudentNetwork
from dfc.networks.weights import find_weights
from dfc.ood.class_residual import ClassResidual
from dfc.runs.weights import resolve_network


class TeacherGuidedModule(ClassifierModule):
    """Teacher-guided training (Yang et al., arXiv 2603.11269): cross-entropy + λ (1 − cos(h(z), target)).

    z is the classifier's features, and h a second head. The target is a frozen teacher's features of the image,
    without the directions in which its class means differ. The teacher sees each training image once, unaugmented,
    through the domain filter's cache.

    Args:
        teacher_weight: λ, the weight of the teacher's term in the loss.
        teacher: The frozen network: any timm or Hugging Face image model, or a finished run.
        teacher_weights: A local weights file or checkpoint for the teacher.
        teacher_image_size: The side of the teacher's input, in pixels.
        normalise_features: Scale the student's and the teacher's features to unit length, and give h a LayerNorm.
        **kwargs: The arguments of `ClassifierModule`.

    Raises:
        DfcError: If `teacher_weight` is negative. When the network is built, if the teacher's weights are missing or
            the DataModule is not one of dfc's.

    Example:
        module = TeacherGuidedModule(backbone="resnet18.a1_in1k", teacher_image_size=112)
    """

    network: StudentNetwork
    # Not buffers, so that checkpoints, weight averaging and DDP's broadcasts leave them out.
    _targets: Tensor  # [training images, the teacher's width]
    _target_rows: Tensor  # [the dataset's images] each training image's row there
    _stored_teacher_width: int | None = None  # so that a checkpoint loads without its teacher

    def __init__(
        self,
        teacher_weight: float = 1.0,
        teacher: str = dinov2.NAME,
        teacher_weights: str | None = None,
        teacher_image_size: int = 224,
        normalise_features: bool = True,
        **kwargs: Any,
    ) -> None:
        if not 0 <= teacher_weight < math.inf:
            raise DfcError(f"--model.teacher_weight must be 0 or more, not {teacher_weight}.")
        super().__init__(**kwargs)

    def find_start(self) -> tuple[str, Path | None]:
        """Find the teacher's weights as well as the backbone's."""
        self._find_teacher()  # so that its absence, too, stops the run before any download of data
        return super().find_start()

    def build_network(self, backbone: Backbone, task: Task) -> StudentNetwork:
        """Add a class head, and a head that predicts the teacher's features."""
        if isinstance(task, OwnData):
            raise DfcError(
                "Teacher-guided training looks up each image's target, and your DataModule's batches do not say which "
                "images they hold. Give the images as a folder or a CSV file, with configs/folder.yaml."
            )
        teacher_width = self._stored_teacher_width or self._load_teacher(whole=False).network.width
        return StudentNetwork(backbone, len(task.classes), teacher_width, self.hparams["normalise_features"])

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Build the checkpoint's network without loading the teacher."""
        self._stored_teacher_width = (checkpoint["network"] or {}).get("options", {}).get("teacher_width")
        if "hyper_parameters" in checkpoint:  # those of older checkpoints lack it
            self.hparams["normalise_features"] = checkpoint["hyper_parameters"].get("normalise_features", False)
        super().on_load_checkpoint(checkpoint)

    def on_fit_start(self) -> None:
        """Compute the targets, sharing the work among the ranks. A resumed run reads the same ones from the cache."""
        data: ImageDataModule = image_data(self.trainer.datamodule)  # type: ignore[attr-defined]
        train = dataset_parts(data.splits, data.domains)["train"]
        features = encode(self._load_teacher(whole=data.shows_whole), train, self.device)["domain"]
        if self.hparams["normalise_features"]:
            features = functional.normalize(features)
        residual = ClassResidual()
        residual.fit(features, torch.as_tensor(train.labels))
        rows = torch.zeros(len(data.splits.parts), dtype=torch.long)
        rows[train.indices] = torch.arange(len(train))
        self._targets, self._target_rows = residual(features).to(self.device), rows.to(self.device)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the loss and its two terms."""
        encoding = self.network(batch.images)
        targets = self._targets[self._target_rows[batch.indices]]
        class_loss = functional.cross_entropy(encoding.logits, batch.labels)
        teacher_loss = 1 - functional.cosine_similarity(encoding.variants["student"].float(), targets).mean()
        loss = class_loss + self.hparams["teacher_weight"] * teacher_loss
        return {"loss": loss, "loss_class": class_loss, "loss_teacher": teacher_loss}

    def _find_teacher(self) -> tuple[str, str]:
        name = self.hparams["teacher"]
        name, weights = resolve_network(name, self.hparams["teacher_weights"], named=name != dinov2.NAME)
        try:
            return name, str(find_weights(name, weights))
        except DfcError as error:
            raise DfcError(f"{error} These are the teacher's weights, which --model.teacher_weights names.") from error

    def _load_teacher(self, *, whole: bool) -> DomainEncoder:
        name, weights = self._find_teacher()
        return DomainEncoder.pretrained(name, self.hparams["teacher_image_size"], weights, whole=whole)
