"""Building a timm model without its head, and checking the weights that timm loads into it."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import lru_cache, partial
from typing import Any

import timm
import torch
from timm.models import PretrainedCfg
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from dfc.errors import DfcError
from dfc.networks import dinov2
from dfc.networks.inputs import Inputs
from dfc.networks.matching import check_match
from dfc.networks.names import timm_config, timm_name
from dfc.networks.weights_file import WeightsFile

_STRUCTURE = ("input_size", "fixed_input_size", "first_conv", "classifier")
_EVALUATION = ("mean", "std", "crop_pct", "interpolation")
# A description gives a shape. It must not make timm read other files.
_NOT_SHAPE = ("pretrained", "checkpoint_path", "cache_dir", "num_classes", "features_only")


def describe(config: dict[str, Any]) -> dict[str, Any]:
    """The architecture in a config.json that timm wrote."""
    published = config.get("pretrained_cfg", config)  # early repositories do not nest it
    evaluation = PretrainedCfg(**{key: published[key] for key in _EVALUATION if published.get(key) is not None})
    return {
        "library": "timm",
        "model": config["architecture"],
        "arguments": config.get("model_args") or {},
        "config": {key: published[key] for key in _STRUCTURE if key in published},
        "inputs": asdict(_inputs_in(evaluation)),
    }


def inputs_of(name: str) -> Inputs:
    """For a built-in name."""
    return _inputs_in(timm_config(name), dinov2.CROP_FRACTION if name == dinov2.NAME else None)


def _inputs_in(config: PretrainedCfg, crop_fraction: float | None = None) -> Inputs:
    fraction = crop_fraction or min(1.0, config.crop_pct)
    return Inputs(list(config.mean), list(config.std), "crop", fraction, config.interpolation)


def build(name: str, image_size: int, file: WeightsFile | None, architecture: dict[str, Any] | None) -> nn.Module:
    """A module from normalised images to pooled features."""
    create = _creator(name, image_size, architecture)
    if file is None:
        return create()
    kind, expected = _outline(name, image_size, json.dumps(architecture))
    try:
        state = file.tensors_for({*expected, dinov2.PUBLISHER_KEY})
        if dinov2.is_publisher_layout(state):
            state = dinov2.to_timm_layout(state, image_size)
        # timm would resample these to fit, and so pass a ViT-B/16 off as a ViT-B/32.
        patches = [key for key in expected if key.endswith("patch_embed.proj.weight") and key in state]
        check_match(file.path, name, {}, misshapen=[key for key in patches if state[key].shape != expected[key]])
        with _before_loading(kind, partial(_check, file, name)):
            return create(pretrained=True, pretrained_cfg_overlay={"state_dict": state, "custom_load": False})
    except (RuntimeError, LookupError, ValueError, AssertionError) as error:  # from a renaming of foreign keys
        raise DfcError(f"The weights in {file.path} do not fit {name}: {str(error)[:300]}") from error


def _creator(name: str, image_size: int, architecture: dict[str, Any] | None) -> Callable[..., nn.Module]:
    options: dict[str, Any] = {}
    if architecture is None:
        model, config = timm_name(name), timm_config(name)
    else:
        model = architecture["model"]
        if not timm.is_model(model):
            raise DfcError(f"{name} is a {model!r}, which timm {timm.__version__} does not know. Upgrade timm.")
        options = {key: value for key, value in architecture["arguments"].items() if not key.startswith(_NOT_SHAPE)}
        options["pretrained_cfg"] = {key: value for key, value in architecture["config"].items() if key in _STRUCTURE}
        config = PretrainedCfg(**options["pretrained_cfg"])
    if "patch14" in model and image_size % dinov2.PATCH:
        raise DfcError(f"{name} needs an image size that is a multiple of {dinov2.PATCH}, not {image_size}.")
    if config.fixed_input_size:
        options["img_size"] = image_size
    return partial(timm.create_model, model, num_classes=0, **options)


@lru_cache(maxsize=8)
def _outline(name: str, image_size: int, architecture: str) -> tuple[type[nn.Module], dict[str, torch.Size]]:
    """The model's class, and the shape of each of its tensors. `architecture` is JSON, so that it can be a key."""
    create = _creator(name, image_size, json.loads(architecture))
    with torch.random.fork_rng(devices=[]):  # a seeded run draws the numbers of one model, not of two
        try:
            with torch.device("meta"):
                model = create()
        except RuntimeError:  # some models read a tensor's values while they are built
            model = create()
    return type(model), {key: tensor.shape for key, tensor in model.state_dict().items()}


@contextmanager
def _before_loading(kind: type[nn.Module], check: Callable[[nn.Module, dict[str, Tensor]], None]) -> Iterator[None]:
    """Show `check` what is about to be loaded into a model of that `kind` that this thread builds meanwhile.

    timm builds a model, renames and resamples the tensors for it and loads them leniently, all in one call.
    """
    thread, watched = threading.get_ident(), set()

    def on_load(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
        if not prefix:
            check(module, state)

    def on_new_layer(parent: nn.Module, *_: object) -> None:
        if threading.get_ident() == thread and type(parent) is kind and parent not in watched:
            watched.add(parent)
            hooks.enter_context(parent.register_load_state_dict_pre_hook(on_load))

    with ExitStack() as hooks:
        hooks.enter_context(register_module_module_registration_hook(on_new_layer))
        yield


def _check(file: WeightsFile, name: str, model: nn.Module, state: dict[str, Tensor]) -> None:
    expected = model.state_dict()
    unexpected = state.keys() - expected.keys()
    for key in unexpected:  # timm is strict with models that were published without a head
        del state[key]
    misshapen = [key for key, tensor in state.items() if not _can_fill(expected[key], tensor)]
    missing = expected.keys() - state.keys()
    check_match(file.path, name, state, missing=missing, unexpected=unexpected, misshapen=misshapen)


def _can_fill(place: Tensor, tensor: Tensor) -> bool:
    is_quantised = place.is_floating_point() and not tensor.is_floating_point()
    return place.shape == tensor.shape and not is_quantised
