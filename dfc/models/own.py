"""Any LightningModule, dfc's or a user's own, as evaluation and guards see it."""

import json
from typing import Any

from lightning.pytorch import LightningModule

from dfc.datamodules.base import ImageDataModule
from dfc.features.encoder import ClassifierEncoder
from dfc.models.base import ClassifierModule
from dfc.networks.blueprint import blueprint_of
from dfc.networks.classifier import ForeignClassifier, as_classifier


def encoder_of(module: LightningModule, data: ImageDataModule) -> ClassifierEncoder:
    """A user's own module gets its images as the data's loaders give them."""
    network = as_classifier(module)
    if isinstance(network, ForeignClassifier) and data.normalisation is not None:
        network = ForeignClassifier(module, data.normalisation.mean, data.normalisation.std)
    return ClassifierEncoder(network, data.preprocessing)


def model_config_of(module: LightningModule, config: dict[str, Any] | None) -> dict[str, Any] | None:
    """What builds a user's own module again: its `model` config, or else its class and saved hyperparameters."""
    kind = type(module)
    if blueprint_of(as_classifier(module)) or kind.__module__ == "__main__":
        return None
    model_config = config or {"class_path": f"{kind.__module__}.{kind.__qualname__}", "init_args": dict(module.hparams)}
    if isinstance(module, ClassifierModule):  # it has no network until its `on_load_checkpoint` is given this
        model_config = model_config | {"checkpoint": module.describe_network()}
    try:
        return json.loads(json.dumps(model_config))
    except TypeError:  # a hyperparameter that is an object
        return None
