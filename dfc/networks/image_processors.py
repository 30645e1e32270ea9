"""A Hugging Face image processor, reduced to the few values that dfc's own resizing and normalising need."""

import logging
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from PIL import Image
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from dfc.errors import DfcError
from dfc.networks import hub
from dfc.networks.inputs import Inputs

log = logging.getLogger(__name__)

_FILES = ("preprocessor_config.json", "processor_config.json")
_CENTRED_ON_GREY = ("vit", "beit", "siglip_vision_model")  # published with a mean and std of 0.5
_CONVNEXT_WARPS_FROM = 384  # its processor, which ResNets share, crops only below this size


def read_inputs(location: Path | str, model_type: str) -> Inputs:
    """The preprocessing that was saved with a model."""
    if isinstance(location, Path) and not any((location / file).is_file() for file in _FILES):
        return _assume(location, model_type)
    file = hub.fetch(location, *_FILES, advice="the model's other files, and name their folder instead")
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(file.parent, trust_remote_code=False)
        mean, std, bgr = _normalisation(processor)
        fit, crop_fraction = _framing(processor)
        interpolation = Image.Resampling(processor.resample).name.lower()
    except Exception as error:  # each processor fails in its own way
        raise DfcError(f"The preprocessing in {file} cannot be used: {str(error)[:300]}") from error
    return Inputs(mean, std, fit, crop_fraction, interpolation, bgr)


def read_size(location: Path | str) -> int | None:
    """The side of the images that a model's processor gives, if one was saved with it."""
    if isinstance(location, Path) and not any((location / file).is_file() for file in _FILES):
        return None
    file = hub.fetch(location, *_FILES, advice="the model's other files, and name their folder instead")
    processor = transformers.AutoImageProcessor.from_pretrained(file.parent, trust_remote_code=False)
    return processor(Image.new("RGB", (32, 32)), return_tensors="pt")["pixel_values"].shape[-1]


def _assume(folder: Path, model_type: str) -> Inputs:
    mean, std = ([0.5] * 3,) * 2 if model_type in _CENTRED_ON_GREY else (IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
    log.warning(
        f"{folder} has no {_FILES[0]}, so the model gets whole images with mean {mean} and std {std}. "
        "If it was trained differently, save its image processor there too."
    )
    return Inputs(list(mean), list(std), "squash", 1.0, "bilinear")


def _normalisation(processor: Any) -> tuple[list[float], list[float], bool]:
    """Measured on plain colours, since processors rescale, offset, normalise and flip under many settings."""
    colours = [Image.new("RGB", (32, 32), colour) for colour in ("black", "white", (255, 51, 0))]
    pixels = processor(colours, return_tensors="pt")["pixel_values"].double()
    black, white, orange = pixels[..., pixels.shape[-2] // 2, pixels.shape[-1] // 2]
    std = 1 / (white - black)
    mean = -black * std
    seen, given = orange * std + mean, torch.tensor([1, 0.2, 0], dtype=torch.float64)
    bgr = torch.allclose(seen, given.flip(0), atol=1e-3)
    if not bgr and not torch.allclose(seen, given, atol=1e-3):
        raise ValueError("it does more to colours than a mean and a std can express")
    return mean.round(decimals=6).tolist(), std.round(decimals=6).tolist(), bgr


def _framing(processor: Any) -> tuple[Literal["crop", "squash"], float]:
    shortest_edge = processor.size.get("shortest_edge")
    if shortest_edge and getattr(processor, "crop_pct", None):
        is_warped = shortest_edge >= _CONVNEXT_WARPS_FROM and "ConvNext" in type(processor).__name__
        return ("squash", 1.0) if is_warped else ("crop", min(1.0, processor.crop_pct))
    if getattr(processor, "do_center_crop", False):
        return "crop", min(1.0, processor.crop_size["height"] / (shortest_edge or processor.size["height"]))
    return "crop" if shortest_edge else "squash", 1.0
