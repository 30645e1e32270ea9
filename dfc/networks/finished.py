"""A classifier that was trained elsewhere: its head, its classes' names, and how it expects images."""

import json
import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dfc.data.pixels.preprocessing import Preprocessing
from dfc.errors import DfcError
from dfc.networks import dinov2, hub, timm_models
from dfc.networks.architecture import describe
from dfc.networks.backbone import Backbone
from dfc.networks.inputs import Inputs
from dfc.networks.matching import SPARE
from dfc.networks.modes import trying_out
from dfc.networks.names import is_built_in, timm_config
from dfc.networks.weights_file import WeightsFile

_USUAL_SIZE = 224
_TRAINING_ONLY = re.compile(r"loss|criterion|AuxLogits")
_WAY_OUT = "Evaluate it in a LightningModule of your own instead (--model)."


def published_view(name: str) -> Preprocessing:
    """The size, the crop and the interpolation that a model's folder, or else its architecture's publisher, gives."""
    if (architecture := describe(name)) is None:
        return timm_models.inputs_of(name).at(_USUAL_SIZE if name == dinov2.NAME else timm_config(name).input_size[-1])
    view, config = Inputs(**architecture["inputs"]).at(_USUAL_SIZE), architecture["config"]
    if architecture["library"] == "timm":
        return replace(view, size=config.get("input_size", [_USUAL_SIZE])[-1])
    from dfc.networks.image_processors import read_size

    return replace(view, size=read_size(hub.location_of(name)) or config.get("image_size", _USUAL_SIZE))


def published_classes(name: str, file: WeightsFile) -> list[str] | None:
    """The names of the head's outputs in the model's config.json, unless they are the library's placeholders."""
    if is_built_in(name) or not (config_file := file.path.with_name("config.json")).is_file():
        return None
    config = json.loads(config_file.read_bytes())
    names = config.get("id2label") or config.get("label_names") or []
    if isinstance(names, dict):
        names = [names[number] for number in sorted(names, key=int)]
    return None if all(re.fullmatch(r"LABEL_\d+", str(name)) for name in names) else list(map(str, names))


def head_layers(backbone: Backbone, file: WeightsFile) -> list[str]:
    """The names of the layers that the file holds beside the backbone."""
    body = (backbone.model if _is_timms(backbone) else backbone.model.get_submodule("network")).state_dict()
    prefix, layers = file.prefix_of({*body, dinov2.PUBLISHER_KEY}), []
    for key in file.tensors:
        inner = key.removeprefix(prefix)
        is_beside = not key.startswith(prefix) or (SPARE.match(inner) and inner not in body)
        if is_beside and key.endswith(".weight") and not _TRAINING_ONLY.search(key):
            layers.append(key.removesuffix(".weight"))
    return layers


def read_head(backbone: Backbone, file: WeightsFile) -> tuple[Tensor, Tensor]:
    """The weight [classes, width] and the bias of the file's head, which must be one linear layer."""
    layers = head_layers(backbone, file)
    if not layers:
        raise DfcError(f"{file.path} holds no classification head. Train one, by leaving out the method `external`.")
    weight = file.tensors[f"{layers[0]}.weight"].float()
    if len(layers) > 1 or weight.ndim < 2 or weight[0].numel() != backbone.width:
        raise DfcError(
            f"The head in {file.path} ({', '.join(layers[:3])}) is not one linear layer on the {backbone.width} "
            f"features of {backbone.name}. {_WAY_OUT}"
        )
    weight, bias = weight.flatten(1), file.tensors.get(f"{layers[0]}.bias", torch.zeros(len(weight))).float()
    if not _is_timms(backbone):
        _check_pooling(backbone, file, weight, bias)
    if len(weight) == 1:  # one logit z stands for [0, z]
        return functional.pad(weight, (0, 0, 1, 0)), functional.pad(bias, (1, 0))
    return weight, bias


def _is_timms(backbone: Backbone) -> bool:
    return backbone.architecture is None or backbone.architecture["library"] == "timm"


def _check_pooling(backbone: Backbone, file: WeightsFile, weight: Tensor, bias: Tensor) -> None:
    """Some of transformers' classifiers read other tokens than the ones that their backbone pools."""
    from dfc.networks.transformers_models import own_classifier

    assert backbone.architecture is not None
    encoder: Any = backbone.model
    side = backbone.image_size
    with trying_out(backbone, torch.device("cpu")):
        whole = own_classifier(backbone.name, file, backbone.architecture, len(weight))
        images = torch.rand(2, 3, side, side, generator=torch.Generator().manual_seed(0))
        ours = functional.linear(backbone(images), weight, bias)
        theirs = None if whole is None else whole(backbone.normalise(images), **encoder.options).logits
    if theirs is None or (ours - theirs).norm() > 1e-3 * theirs.norm():
        raise DfcError(f"The head of {backbone.name} does not read the features that dfc takes from it. {_WAY_OUT}")
