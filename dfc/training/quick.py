"""What `quick: true` means for each method."""

import logging
import pkgutil
from typing import Any

import torch
from jsonargparse import Namespace

from dfc.configs import plain_key
from dfc.errors import DfcError
from dfc.models import InsureModule, LoraModule, SupConModule, TeacherGuidedModule
from dfc.networks import dinov2
from dfc.networks.backbone import Backbone
from dfc.networks.weights import find_weights

log = logging.getLogger(__name__)

_SMALL_BACKBONE = "resnet18.a1_in1k"
_EVERY_METHOD = {
    "ood.filter_image_size": 112,
    "model.init_args.teacher_image_size": 112,
    "ood.sweep_k": False,
    "ood.max_images": 300,
    "ood.curve_images": 250,
    "ood.every_n_epochs": 2,
    "model.init_args.backbone": _SMALL_BACKBONE,
    "model.init_args.optimizer": "adamw",
    "model.init_args.warmup_epochs": 0,
    "data.init_args.image_size": 64,
    "data.init_args.batch_size": 64,
    "data.init_args.max_images": 4000,
    "trainer.max_epochs": 6,
    "trainer.max_steps": -1,
}
_DOMAINBED = {"model.init_args.lr": 3e-4, "model.init_args.optimizer": "adam"}
_BY_METHOD: dict[str, dict[str, Any]] = {
    "ce_resnet": {"model.init_args.lr": 1e-3},
    "ce_dinov2": {
        "model.init_args.backbone": dinov2.NAME,
        "model.init_args.lr": 2e-5,
        "data.init_args.image_size": 56,
        "data.init_args.batch_size": 32,
        "trainer.max_epochs": 2,
    },
    # A few epochs teach a random network too little.
    "supcon": {"model.init_args.lr": 1e-3, "model.init_args.warmup_epochs": 1, "model.init_args.pretrained": True},
    "tgt": {"model.init_args.lr": 1e-3},
    # The whole recipe, on smaller images. A point of the curves costs as much as fifteen of its steps.
    "lora": {
        "model.init_args.backbone": dinov2.NAME,
        "data.init_args.image_size": 112,
        "data.init_args.batch_size": 32,
        "trainer.max_epochs": -1,
        "trainer.max_steps": 120,
        "ood.every_n_epochs": 0,
    },
    "erm": _DOMAINBED,
    "erm_sma": _DOMAINBED,
    "insure": _DOMAINBED,
}
_METHOD_OF_MODULE = {SupConModule: "supcon", InsureModule: "insure", TeacherGuidedModule: "tgt", LoraModule: "lora"}
_MULTI_SOURCE = {
    "data.init_args.batch_size": 16,
    "data.init_args.max_images": 10_000,
    "data.init_args.steps_per_epoch": 50,
    "trainer.max_epochs": 8,
}


def resolve_quick(config: Namespace, explicit: set[str]) -> None:
    """Put the quick values in the place of all but the `explicit` ones, so that a saved config repeats as it is."""
    is_multi_source = "data.init_args.steps_per_epoch" in config
    module = pkgutil.resolve_name(config["model.class_path"])
    related = (method for base, method in _METHOD_OF_MODULE.items() if issubclass(module, base))
    nearest = next(related, "erm" if is_multi_source else "ce_resnet")  # for a method's own name
    values = _EVERY_METHOD | _BY_METHOD.get(config.method, _BY_METHOD[nearest])
    if nearest == "lora":  # whatever the method is called, since no other's values suit it
        values = _EVERY_METHOD | _BY_METHOD["lora"]
    elif is_multi_source:
        values |= _MULTI_SOURCE
    if nearest != "lora" and config.get("model.init_args.backbone") == dinov2.NAME:
        values |= _BY_METHOD["ce_dinov2"]
    weights = config.get("model.init_args.weights")
    if weights and "model.backbone" not in explicit and not _fits(weights, str(values["model.init_args.backbone"])):
        small, kept = values.pop("model.init_args.backbone"), config.get("model.init_args.backbone")
        log.warning(f"The weights in {weights} do not fit the quick setting's {small}, so the backbone stays {kept}.")
    if "trainer.max_steps" in explicit:
        values["trainer.max_epochs"] = -1
    if "trainer.max_epochs" in explicit:
        values["trainer.max_steps"] = -1
    for key, value in values.items():
        if key in config and plain_key(key) not in explicit:
            config[key] = value


def _fits(weights: str, backbone: str) -> bool:
    file = find_weights(backbone, weights)
    try:
        with torch.random.fork_rng(devices=[]):
            Backbone(backbone, 224, file)
    except DfcError:
        return False
    return True
