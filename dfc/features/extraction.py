"""One pass of a network over images, shared among ranks."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from dfc.data.pixels.augmentation import to_float
from dfc.data.pixels.store import Pixels
from dfc.data.pixels.threads import map_in_threads
from dfc.features import ranks
from dfc.features.precision import full_precision
from dfc.networks.classifier import Classifier, Encoding, evaluating
from dfc.progress import progress_bar

Output = TypeVar("Output")


def batch_size_for(image_size: int, device: torch.device) -> int:
    """On a CPU, activations that fit the processor's cache are faster than large batches."""
    pixels = 1 << 18 if device.type == "cpu" else 1 << 23
    return min(512, max(4, pixels // image_size**2))


def forward_batches(
    network: Callable[[Tensor], Output], pixels: Pixels, indices: np.ndarray, device: torch.device, description: str
) -> Iterator[tuple[np.ndarray, Output]]:
    """This rank's batches, as positions in `indices` with the network's float32 output.

    Batches are cut before they are dealt, so an image has the same batch on any number of ranks.
    """
    assert isinstance(network, nn.Module)
    size = batch_size_for(pixels.preprocessing.size, device)
    positions = np.arange(len(indices))
    batches = ranks.own_share([positions[start : start + size] for start in range(0, len(indices), size)])
    loaded = map_in_threads(lambda batch: pixels[indices[batch]], batches, chunk=1, threads=1)
    with evaluating(network), progress_bar(description, sum(map(len, batches)), visible=ranks.rank() == 0) as bar:
        for batch, images in zip(batches, loaded, strict=True):
            with full_precision(device):
                output = network(to_float(images.to(device)))
            yield batch, output
            bar.update(len(batch))


def encode(classifier: Classifier, pixels: Pixels, indices: np.ndarray, device: torch.device, name: str) -> Encoding:
    """CPU tensors in the order of `indices`, the same on every rank. All ranks must call it."""
    own: list[tuple[np.ndarray, dict[str, Tensor]]] = []
    for positions, encoding in forward_batches(classifier, pixels, indices, device, f"Classifier on {name}"):
        outputs = {"features": encoding.features, "logits": encoding.logits, **(encoding.variants or {})}
        # Copied, since a class token is a view that would keep every patch token alive.
        own.append(
            (positions, {key: value.to("cpu", copy=True) for key, value in outputs.items() if value is not None})
        )
    joined: dict[str, Tensor] = {}
    for share in ranks.gather(own):
        for positions, part in share:
            for key, value in part.items():
                if key not in joined:
                    joined[key] = value.new_empty(len(indices), value.shape[1])
                joined[key][positions] = value
    return Encoding(joined.pop("features"), joined.pop("logits", None), joined)
