"""INSURE on vectors whose class, domain and noise coordinates are known."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import Trainer
from sklearn.linear_model import LogisticRegression
from torch import nn

from dfc.data.batch import Batch
from dfc.models import InsureModule
from dfc.runs.configs import read_yaml

CLASSES, DOMAINS, NOISE = 4, 3, 25


class Coordinates(nn.Identity):
    width = CLASSES + DOMAINS + NOISE

    def use_channels_last(self):
        pass


class OnVectors(InsureModule):
    def configure_model(self):
        self._build(Coordinates(), SimpleNamespace(classes=range(CLASSES), source_domains=range(DOMAINS)))
        self.network.to_mean.requires_grad_(False)  # so that z keeps the known coordinates


def draw(count):
    labels, domains = torch.randint(CLASSES, (count,)), torch.randint(DOMAINS, (count,))
    signal = torch.cat([torch.eye(CLASSES)[labels], torch.eye(DOMAINS)[domains], torch.zeros(count, NOISE)], dim=1)
    return Batch(4 * signal + torch.randn_like(signal), labels, domains, torch.arange(count), torch.ones(count))


def train(module, steps):
    """The module ends with the averaged weights, as a checkpoint holds them."""
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    Trainer(max_epochs=1, accelerator="cpu", **quiet).fit(
        module, torch.utils.data.DataLoader([draw(96) for _ in range(steps)], batch_size=None)
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_shipped_recipe_tests_a_mask_that_discards_units():
    """Averaged over these 5,000 steps, no logit could fall below 0.1."""
    recipe = read_yaml(Path(__file__).parents[2] / "configs/method/insure.yaml")["recipe"]
    torch.manual_seed(0)
    module = OnVectors(**recipe["model"])
    train(module, steps=recipe["trainer"]["max_steps"])
    kept = module.network.mask("hard").bool()
    assert kept[:CLASSES].all() and kept.float().mean() < 0.8


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.slow
def test_the_mask_keeps_the_class_and_drops_the_rest(seed):
    torch.manual_seed(seed)
    module = OnVectors(lr=0.01)
    train(module, steps=500)
    kept = module.network.mask("hard").bool()
    assert kept[:CLASSES].all() and kept[CLASSES:].float().mean() < 0.25

    fresh = draw(2000)
    with torch.no_grad():
        encoding = module(fresh.images)

    def probe(features, targets):
        return LogisticRegression().fit(features[:1000], targets[:1000]).score(features[1000:], targets[1000:])

    assert probe(encoding.features, fresh.labels) > 0.95
    assert probe(encoding.variants["z_prime"], fresh.labels) < 0.35
    assert probe(encoding.variants["z_prime"], fresh.domains) > 0.95


def test_the_default_gradient_is_the_slope_of_the_loss():
    """With detached targets it is not, and training on real images diverges once the mask starts to cut."""
    torch.manual_seed(0)
    module, batch = OnVectors(training_mask="soft"), draw(12)
    module.configure_model()
    module._steps = 0  # past the ramp
    weight = module.network.domain_head.weight

    def loss():
        torch.manual_seed(1)
        return module.losses(batch)["loss"]

    (gradient,) = torch.autograd.grad(loss(), weight)
    step = 1e-3 * gradient / gradient.norm()
    with torch.no_grad():
        weight += step
        above = loss()
        weight -= 2 * step
        slope = (above - loss()) / 2e-3
    assert slope.item() == pytest.approx(gradient.norm().item(), rel=0.01)
