"""Small pieces of a run, by the run's own code, that show whether a machine does them correctly, and how fast."""

import math
import time
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from dfc.data.pixels.augmentation import AUGMENTATIONS
from dfc.errors import DfcError
from dfc.networks.backbone import Backbone
from dfc.ood.features import Features
from dfc.ood.precision import full_precision
from dfc.ood.suite import Suite

BACKBONE, TRAINING_SIDE = "resnet18", 224
_COMPARED_SIDE = 64
_TIMED_SECONDS, _TIMED_STEPS = 3, 3
_CPU_PIXELS = 8 * 224**2  # in a timed batch; a whole one could take minutes


def differences_from_cpu(gpus: list[torch.device]) -> tuple[float, float]:
    """The largest relative error of any GPU in an untrained network's features, and in detectors' scores."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        network = Backbone(BACKBONE, _COMPARED_SIDE).eval()
        images = nn.functional.interpolate(torch.rand(384, 3, 8, 8), _COMPARED_SIDE)
    expected = _features_and_scores(network, images, torch.device("cpu"))
    errors = torch.tensor(
        [list(map(_error, _features_and_scores(network, images, gpu), expected)) for gpu in gpus]
    ).amax(dim=0)
    return errors[0].item(), errors[1].item()


def _features_and_scores(network: Backbone, images: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """[images, width] and [detectors, images]."""
    with full_precision(device):
        features = Features(network.to(device)(images.to(device)), labels=torch.arange(len(images), device=device) % 4)
        suite = Suite(["knn", "mahalanobis_pp"], offered=features.offers)
        suite.fit(features[:256], features[256:320], None)
        scores = torch.stack(list(suite.score(features[320:]).values()))
    return features.features.cpu(), scores


def _error(found: Tensor, expected: Tensor) -> float:
    """The worst row's."""
    return ((found - expected).norm(dim=1) / expected.norm(dim=1)).max().item()


def training_speed(device: torch.device) -> float:
    """Images a second, with augmentation. On a GPU it is in mixed precision, as in configs/ddp.yaml."""
    batch = 128 if device.type == "cuda" else 8
    backbone = Backbone(BACKBONE, TRAINING_SIDE)
    backbone.use_channels_last()
    network = nn.Sequential(backbone, nn.Linear(backbone.width, 10)).to(device)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.01)
    stored = torch.randint(256, (batch, 3, TRAINING_SIDE, TRAINING_SIDE), dtype=torch.uint8)
    labels = torch.arange(batch, device=device) % 10

    def step() -> None:
        images = AUGMENTATIONS["flip_crop"](stored.to(device), torch.ones(batch), TRAINING_SIDE)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = nn.functional.cross_entropy(network(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if not math.isfinite(loss.item()):  # which also waits for the device
            raise DfcError(f"training on {device} gave a loss of {loss.item()}.")

    step()  # loads the kernels
    steps, started = 0, time.monotonic()
    while (elapsed := time.monotonic() - started) < _TIMED_SECONDS:
        step()
        steps += 1
    return steps * batch / elapsed


def few_images(device: torch.device, side: int, batch: int) -> Tensor:
    """A batch of noise to time a network on."""
    count = batch if device.type == "cuda" else min(batch, _CPU_PIXELS // side**2)
    return torch.rand(max(2, count), 3, side, side, device=device)


def seconds_an_image(step: Callable[[], object], images: int) -> float:
    """From the fastest of a few steps, since the first loads the kernels. A step must wait for its device."""
    seconds = []
    for _ in range(_TIMED_STEPS):
        started = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - started)
    return min(seconds) / images


def training_seconds(network: nn.Module, images: Tensor, half: torch.dtype | None) -> float:
    """For one image, under a loss that reads all of the network's outputs. `half` is that of mixed precision."""
    optimizer = torch.optim.SGD(network.parameters(), lr=1e-6, momentum=0.9)

    def step() -> None:
        with torch.autocast(images.device.type, half, enabled=half is not None):
            loss = torch.stack([values.float().mean() for values in tensors_in(network(images))]).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()

    return seconds_an_image(step, len(images))


def tensors_in(output: object) -> list[Tensor]:
    """Those of whatever a network returns."""
    if isinstance(output, Mapping | tuple | list):
        parts = output.values() if isinstance(output, Mapping) else output
        return [tensor for part in parts for tensor in tensors_in(part)]
    return [output] if isinstance(output, Tensor) else []
