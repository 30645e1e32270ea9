"""A guard around a user's own classifier: its input, and which class each of its outputs stands for."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment
from torch import nn

from dfc.data.pixels.preprocessing import Preprocessing
from dfc.errors import DfcError
from dfc.features.encoder import ClassifierEncoder
from dfc.guard.inputs import Encoded
from dfc.guard.state import NO_CLASS
from dfc.networks.classifier import ForeignClassifier, as_classifier

log = logging.getLogger(__name__)


def encoder_around(
    module: nn.Module, size: int, crop_fraction: float | None, mean: Sequence[float], std: Sequence[float], whole: bool
) -> ClassifierEncoder:
    """`module` maps normalised images to logits, unless it is one of dfc's own."""
    if size < 1 or not 0 < (1 if crop_fraction is None else crop_fraction) <= 1:
        raise DfcError("`image_size` must be at least 1, and `crop_fraction` above 0 and at most 1.")
    network = as_classifier(module)
    if isinstance(network, ForeignClassifier):
        network = ForeignClassifier(module, mean, std)
    fit = "squash" if whole and crop_fraction is None else "crop"
    return ClassifierEncoder(network, Preprocessing(size, fit, crop_fraction or 1.0))  # type: ignore[arg-type]


def classes_by_output(parts: Mapping[str, Encoded], named: Sequence[str] | None) -> list[str]:
    """The guard's classes: as `named`, or as a classifier's outputs clearly are, or else in alphabetical order."""
    train = parts["train"]
    classes = [str(name) for name in named] if named is not None and len(named) else train.found.classes
    logits = train.features.logits
    held_back = {name for part in parts.values() if part is not train for name in part.found.classes}
    _check_classes(classes, set(train.found.classes), held_back, None if logits is None else logits.shape[1])
    if logits is None:
        return [] if classes == [NO_CLASS] else classes

    labels, predicted = train.numbered(classes), logits.argmax(dim=1).numpy()
    confusion = np.zeros((len(classes), len(classes)))
    np.add.at(confusion, (labels, predicted), 1)  # type: ignore[arg-type]
    confusion /= confusion.sum(axis=1, keepdims=True)
    outputs = linear_sum_assignment(confusion, maximize=True)[1]
    moved = np.flatnonzero(outputs != np.arange(len(classes)))
    if len(moved) and (confusion[moved, outputs[moved]] > 0.5).all():
        fitting = [classes[position] for position in np.argsort(outputs)]
        choice = "The first is used; give `classes` to choose." if named is None else "The order that you gave is used."
        log.warning(f"On these images, the classifier's outputs fit the class order {fitting}, not {classes}. {choice}")
        return fitting if named is None else classes
    if (accuracy := np.mean(labels == predicted)) < 0.5:
        log.warning(
            f"The classifier gets only {accuracy:.0%} of these images right, with the class order {classes}. "
            "Check `classes`, `image_size`, `mean` and `std`."
        )
    return classes


def _check_classes(classes: list[str], trained: set[str], held_back: set[str], outputs: int | None) -> None:
    if trained == {NO_CLASS} and (outputs is not None or held_back | {*classes} != trained):
        raise DfcError("The training images have no labels. Put them in a folder for each class.")
    if outputs is not None:  # labels only weigh the votes, and a classifier's logits stand as they are
        held_back = held_back - {NO_CLASS}
    if NO_CLASS in held_back - trained:
        raise DfcError("Without a classifier, the unseen images need labels. Put them in a folder for each class.")
    if strange := sorted(held_back - trained):
        raise DfcError(f"The unseen images have the classes {strange}, which no training image has.")
    if strange := sorted(trained ^ {*classes}):
        raise DfcError(f"The classes {strange} are not both among the class names and among the training images.")
    if len(classes) != len(trained):
        raise DfcError(f"The class names {classes} hold one twice.")
    if outputs not in (None, len(classes)):
        raise DfcError(f"The classifier has {outputs} outputs, but the images have the classes {classes}.")
