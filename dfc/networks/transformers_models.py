"""Hugging Face image models, without their heads. Importing this module imports transformers."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from dfc.errors import DfcError
from dfc.networks.image_processors import read_inputs
from dfc.networks.matching import check_match
from dfc.networks.weights_file import WeightsFile

# The head's labels, and every setting that could make transformers fetch or run code.
_NOT_SHAPE = ("_", "id2label", "label2id", "auto_map", "attn_implementation", "experts_implementation", "quantization")
_IMAGE_TOWERS = {"clip": "clip_vision_model", "siglip": "siglip_vision_model"}


class PooledEncoder(nn.Module):
    """One vector for each image: the model's own pooling, or else its class token, or else the mean of its map."""

    def __init__(self, network: Any, options: dict[str, Any]) -> None:
        super().__init__()
        self.network, self.options = network, options
        if hasattr(getattr(network, "pooler", None), "dense"):
            network.pooler = None  # classifiers bypass it, so its weights are seldom trained
        parameters = dict(network.named_parameters())
        self._has_class_token = any(key.endswith("cls_token") for key in parameters)
        for key, parameter in parameters.items():
            parameter.requires_grad_(_is_read(key))  # DDP waits for the gradient of every trainable parameter

    def forward(self, images: Tensor) -> Tensor:
        output = self.network(pixel_values=images, return_dict=True, **self.options)
        if (pooled := output.get("pooler_output")) is not None:
            return pooled.flatten(1)
        states = output.last_hidden_state
        if states.ndim == 4:
            return states.mean(dim=(2, 3))
        return states[:, 0] if self._has_class_token else states.mean(dim=1)


def describe(name: str, location: Path | str, config: dict[str, Any]) -> dict[str, Any]:
    """The architecture in a config.json that transformers wrote, and in the image processor beside it."""
    if config["model_type"] in _IMAGE_TOWERS:
        config = config.get("vision_config", {}) | {"model_type": _IMAGE_TOWERS[config["model_type"]]}
    config = _shape_alone(config)
    _resolve(name, config)
    return {"library": "transformers", "config": config, "inputs": asdict(read_inputs(location, config["model_type"]))}


def build(name: str, image_size: int, file: WeightsFile | None, architecture: dict[str, Any]) -> nn.Module:
    """A module from normalised images to pooled features."""
    model_class, config = _resolve(name, _shape_alone(architecture["config"]))
    options = {}
    if "interpolate_pos_encoding" in inspect.signature(model_class.forward).parameters:
        patch = getattr(config, "patch_size", None)
        if isinstance(patch, int) and image_size % patch:
            raise DfcError(f"{name} needs an image size that is a multiple of {patch}, not {image_size}.")
        options["interpolate_pos_encoding"] = image_size != getattr(config, "image_size", None)
    network = model_class(config) if file is None else _load(name, model_class, config, file)
    return PooledEncoder(network, options)


def own_classifier(name: str, file: WeightsFile, architecture: dict[str, Any], classes: int) -> nn.Module | None:
    """The whole model as transformers builds it, if it has a class for that."""
    config = _resolve(name, _shape_alone(architecture["config"]))[1]
    config.num_labels = classes
    model_class: Any = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING.get(type(config), None)
    model_class = model_class[0] if isinstance(model_class, tuple) else model_class
    if model_class is None:
        return None
    with torch.device("meta"):
        prefix = file.prefix_of(model_class(config).state_dict())
    state = {key.removeprefix(prefix): tensor.clone() for key, tensor in file.tensors.items()}
    with _quietly():
        return model_class.from_pretrained(None, config=config, state_dict=state, dtype=torch.float32).eval()


def _shape_alone(config: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if not key.startswith(_NOT_SHAPE)}
    return {key: _shape_alone(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _resolve(name: str, settings: dict[str, Any]) -> tuple[Any, Any]:
    """The model's class and its config, from transformers' own code alone."""
    kind = settings["model_type"]
    if kind not in transformers.CONFIG_MAPPING:
        raise DfcError(
            f"{name} is a {kind!r}, which transformers {transformers.__version__} does not know. "
            "Upgrade transformers; a model's own code is never run."
        )
    config_class = transformers.CONFIG_MAPPING[kind]
    model_class = transformers.MODEL_MAPPING.get(config_class, None)
    # Composite models, such as detectors, may download their parts while they are built.
    if getattr(model_class, "main_input_name", None) != "pixel_values" or config_class.sub_configs or "timm" in kind:
        raise DfcError(f"{name} is a {kind!r}, not a plain image encoder. Name a classifier or its backbone.")
    try:
        config = config_class.from_dict(dict(settings))
    except Exception as error:  # each config validates its fields in its own way
        raise DfcError(f"transformers refuses the config of {name}: {error}") from error
    if hasattr(config, "mask_ratio"):
        config.mask_ratio = 0.0  # a masked autoencoder hides patches at random, even in eval mode
    return model_class, config


def _load(name: str, model_class: Any, config: Any, file: WeightsFile) -> transformers.PreTrainedModel:
    with torch.device("meta"):
        expected = model_class(config).state_dict()
    state = file.tensors_for(expected)
    quantised = [key for key, tensor in state.items() if key.endswith(".weight") and not tensor.is_floating_point()]
    check_match(file.path, name, {}, misshapen=quantised)
    with _quietly():
        # transformers renames the published keys. It adopts the tensors, which must not stay mapped to the file.
        network, report = model_class.from_pretrained(
            None,
            config=config,
            state_dict={key: tensor.clone() for key, tensor in state.items()},
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    check_match(
        file.path,
        name,
        network.state_dict(),
        missing=[key for key in report["missing_keys"] if _is_read(key)],
        unexpected=[key for key in report["unexpected_keys"] if _is_read(key)],
        misshapen=[key for key, *_ in report["mismatched_keys"]],
    )
    return network


def _is_read(key: str) -> bool:
    return not key.startswith("pooler.dense.") and not key.endswith("mask_token")


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers' own report would warn of the pooler, and advise training what `check_match` refuses."""
    logging = transformers.logging
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()
