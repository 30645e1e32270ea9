"""A classifier that was trained elsewhere, evaluated as it is."""

import logging
from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment

from dfc.datamodules.own import image_data
from dfc.errors import DfcError
from dfc.models.base import ClassifierModule, Task
from dfc.networks.finished import published_classes, read_head
from dfc.networks.weights_file import WeightsFile

log = logging.getLogger(__name__)

_IMAGES_A_CLASS = 50  # for checking the order of the classes


class ExternalModule(ClassifierModule):
    """A finished classifier with its own linear head. It is not trained: `fit` for no epochs evaluates it.

    Args:
        classes: The class of each of the head's outputs. By default those in the model's config.json, or else the
            known classes in sorted order, as torchvision's ImageFolder numbers them.
        mean: The mean that it subtracts from RGB values in [0, 1]. By default its model's published one.
        std: What it then divides them by.
        **kwargs: `backbone` and `weights`, as in `ClassifierModule`.

    Raises:
        DfcError: When the network is built, if the weights hold no linear head, or its classes are not the known ones.

    Example:
        module = ExternalModule(backbone="resnet18", weights="theirs.pth", classes=["healthy", "rust"])
    """

    _assumed_order: list[str] | None = None

    def __init__(
        self,
        classes: list[str] | None = None,
        mean: list[float] | None = None,
        std: list[float] | None = None,
        **kwargs: Any,
    ) -> None:
        if any(values is not None and len(values) not in (1, 3) for values in (mean, std)) or min(std or [1]) <= 0:
            raise DfcError("--model.mean and --model.std need one value or three, and std must be positive.")
        super().__init__(**kwargs)

    def build_for(self, task: Task) -> None:
        """Build the network, and give it the head of its weights file, with the outputs in the task's order."""
        is_new = not hasattr(self, "network")
        super().build_for(task)
        if not is_new:
            return
        name, path = self.find_start()
        if path is None:
            raise DfcError("With --model.pretrained false there is no classifier to evaluate.")
        file, backbone, head = WeightsFile.read(path), self.network.backbone, self.network.linear_head()
        if file.blueprint is not None:
            raise DfcError(f"dfc has trained {path}, so evaluate it with `lightning test --ckpt_path`.")
        weight, bias = read_head(backbone, file)
        named = self.hparams["classes"] or published_classes(name, file)
        order = named or sorted(task.classes)
        _check_classes(order, len(weight), task.classes)
        self._assumed_order = None if named else order
        rows = [order.index(known) for known in task.classes]
        assert head is not None
        head.load_state_dict({"weight": weight[rows], "bias": bias[rows]})
        for statistic in ("mean", "std"):
            if self.hparams[statistic] is not None:
                getattr(backbone, statistic).copy_(torch.tensor(self.hparams[statistic]).view(1, -1, 1, 1))

    def on_fit_start(self) -> None:
        """Show what was inferred, and check it."""
        if self.trainer.max_epochs != 0:
            raise DfcError("An external classifier is not trained, so the Trainer's max_epochs must be 0.")
        data, backbone = image_data(self.trainer.datamodule), self.network.backbone  # type: ignore[attr-defined]
        view = data.preprocessing
        framing = "whole images" if view.fit == "squash" else f"the central {view.crop_fraction:.0%} of each side"
        mean, std = (
            [round(value, 3) for value in values.flatten().tolist()] for values in (backbone.mean, backbone.std)
        )
        log.info(
            f"The classifier gets {framing} at {view.size} px ({view.interpolation}), with mean {mean} and std {std}. "
            "If it was trained otherwise, see --data.image_size, fit, crop_fraction, and --model.mean and std."
        )
        if data.fixed_splits is None:
            log.warning(
                "These images come with no test split, so one is drawn by the seed. If the classifier was trained on "
                "any of them, its figures are too good. Give images that it has never seen, or its own splits."
            )
        if self._assumed_order is not None:
            self._check_order(self._assumed_order)

    def _check_order(self, order: list[str]) -> None:
        train = self.training_features(_IMAGES_A_CLASS)
        assert train.labels is not None
        confusion = np.zeros((len(order), len(order)))
        np.add.at(confusion, (train.labels.numpy(), train.space("logits").argmax(dim=1).numpy()), 1)
        confusion /= confusion.sum(axis=1, keepdims=True).clip(min=1)
        outputs = linear_sum_assignment(confusion, maximize=True)[1]
        moved = np.flatnonzero(outputs != np.arange(len(order)))
        if len(moved) and confusion[moved, outputs[moved]].mean() > 0.5:
            meant = {self.classes[output]: self.classes[label] for label, output in enumerate(outputs)}
            raise DfcError(
                f"The head's outputs seem to stand for {[meant[name] for name in order]}, and not for the classes in "
                "sorted order. Give their order with --model.classes."
            )
        log.info(f"The head's outputs are taken for the classes in sorted order: {', '.join(order)}.")


def _check_classes(order: list[str], outputs: int, known: list[str]) -> None:
    if len(order) != outputs or sorted(order) != sorted(known):
        named = "" if sorted(order) == sorted(known) else f", named {order[:10]}"
        raise DfcError(
            f"The classifier's head has {outputs} outputs{named}, but the {len(known)} known classes are {known[:10]}. "
            "Name the outputs with --model.classes, and hold out just the classes that it never learnt, with "
            "--data.held_out_classes."
        )
