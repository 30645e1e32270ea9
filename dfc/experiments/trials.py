"""Small pieces of a run, by the run's own code, that show whether a machine does them correctly, and how fast."""

import math
import time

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
_TIMED_SECONDS = 3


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
