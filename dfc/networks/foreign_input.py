"""Calling a user's own module: the channels and the precision that it takes, and the logits in what it returns."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dfc.errors import DfcError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Feed:
    """The form of a module's input."""

    grey: bool
    dtype: torch.dtype

    def prepare(self, images: Tensor, mean: Tensor, std: Tensor) -> Tensor:
        """From RGB floats in [0, 1]."""
        mean, std = mean.to(images.device), std.to(images.device)
        if self.grey:
            red, green, blue = images.split(1, dim=1)
            images = 0.299 * red + 0.587 * green + 0.114 * blue  # Pillow's weights
            mean, std = mean.mean(), std.mean()
        return ((images - mean) / std).to(self.dtype)


def find_feed(module: nn.Module, images: Tensor, mean: Tensor, std: Tensor) -> Feed:
    """The first form that the module accepts. RGB in float32 leads, since a module may convert that itself."""
    dtype = next((weight.dtype for weight in module.parameters() if weight.is_floating_point()), torch.float32)
    first_convolution = next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
    likely = Feed(first_convolution is not None and first_convolution.in_channels == 1, dtype)
    failures = {}
    for feed in dict.fromkeys([Feed(False, torch.float32), likely, Feed(not likely.grey, dtype)]):
        try:
            call(module, feed.prepare(images, mean, std))
        except DfcError as failure:
            failures[feed] = failure
            continue
        if feed.grey:
            # Three different values were meant for colour, and are probably a default that the user overlooked.
            level = logging.WARNING if len(mean.unique()) > 1 or len(std.unique()) > 1 else logging.INFO
            values = f"mean {mean.mean():.3g} and std {std.mean():.3g}"
            log.log(level, f"{type(module).__name__} takes one channel, so it gets grey images with {values}.")
        return feed
    raise failures[likely]


def call(module: nn.Module, inputs: Tensor) -> Tensor:
    """The module's output as [B, C]."""
    name = type(module).__name__
    try:
        output = module(inputs)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the user's own code
        raise DfcError(
            f"{name} failed on {_describe(inputs)}: {type(error).__name__}: {str(error)[:300]}\n"
            "Check that the image size is the one it was trained on, and that it takes a batch of images alone."
        ) from error
    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    if not isinstance(logits, Tensor) or not logits.is_floating_point():
        kind = logits.dtype if isinstance(logits, Tensor) else type(output).__name__
        raise DfcError(f"{name} must return logits, or an object with `.logits`, but it returns {kind}.")
    rows = inputs.shape[0]
    if logits.ndim < 2 and rows == 1:  # `squeeze()` drops a batch of one too
        return logits.reshape(1, -1)
    if logits.shape[:1] != (rows,) or logits.shape[2:].numel() != 1:
        raise DfcError(
            f"{name} must return one row of logits an image, but gives {list(logits.shape)} for {_describe(inputs)}."
        )
    return logits.reshape(rows, -1)


def _describe(inputs: Tensor) -> str:
    return f"an input of shape {list(inputs.shape)} ({inputs.dtype}, on {inputs.device})"
