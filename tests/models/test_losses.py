import math

import pytest
import torch
from torch import nn

from dfc.models import insure_losses as insure
from dfc.models.schedule import rate_factor
from dfc.models.supcon import supcon_loss
from dfc.networks.insure import Mask


def test_supcon_against_its_definition():
    torch.manual_seed(0)
    vectors, labels = nn.functional.normalize(torch.randn(7, 5)), torch.tensor([0, 0, 0, 1, 1, 2, 3])
    per_anchor = []
    for anchor in range(5):  # the last two have no positive
        weights = {other: math.exp(vectors[anchor] @ vectors[other] / 0.5) for other in range(7) if other != anchor}
        logs = [math.log(w / sum(weights.values())) for other, w in weights.items() if labels[other] == labels[anchor]]
        per_anchor.append(-sum(logs) / len(logs))
    assert supcon_loss(vectors, labels, 0.5, 0.07).item() == pytest.approx(0.5 / 0.07 * sum(per_anchor) / 5)


def test_supcon_is_finite_with_no_positive_at_all():
    vectors = torch.eye(3, requires_grad=True)
    loss = supcon_loss(vectors, torch.arange(3), 0.1, 0.07)
    loss.backward()
    assert loss == 0 and vectors.grad.isfinite().all()


def test_bottleneck_by_hand():
    # ½(1 + 1 − 1 − 0) + ½(0 + 4 − 1 − log 4) for the first image, and 0 for the second.
    mean, deviation = torch.tensor([[1.0, 0], [0, 0]]), torch.tensor([[1.0, 2], [1, 1]])
    assert insure.bottleneck(mean, deviation).item() == pytest.approx((2 - math.log(2)) / 2)


@pytest.mark.parametrize("detached", [False, True])
def test_sufficiency_by_hand_and_which_side_learns(detached):
    whole, part = torch.tensor([[math.log(3), 0]], requires_grad=True), torch.zeros(1, 2, requires_grad=True)
    loss = insure.sufficiency(whole, part, detach_whole=detached)  # KL((¾, ¼) ‖ (½, ½))
    assert loss.item() == pytest.approx(0.75 * math.log(1.5) + 0.25 * math.log(0.5))
    loss.backward()
    assert (whole.grad is None) == detached and part.grad.tolist() == [pytest.approx([-0.25, 0.25])]


@pytest.mark.parametrize(("space", "expected"), [("probabilities", 0.25**2), ("logits", math.log(3) ** 2 / 2)])
def test_purification_by_hand(space, expected):
    own, foreign = torch.zeros(1, 2), torch.tensor([[math.log(3), 0]])  # (½, ½) becomes (¾, ¼)
    assert insure.purification(nn.Identity(), own, foreign, space).item() == pytest.approx(expected)


def test_sparsity_by_hand():
    logits = torch.tensor([0, math.log(3)])
    assert [insure.sparsity(logits, how).item() for how in ("sum", "mean")] == pytest.approx([1.25, 0.625])


def test_the_hard_mask_is_binary_with_the_soft_gradient():
    mask = Mask(2, 0)
    mask.logits.data = torch.tensor([math.log(3), -math.log(3)])
    mask("hard").sum().backward()
    assert mask("hard").tolist() == [1, 0] and mask("soft").tolist() == pytest.approx([0.75, 0.25])
    assert mask.logits.grad.tolist() == pytest.approx([3 / 16, 3 / 16])


@pytest.mark.parametrize("count", [2, 3, 50])
def test_no_image_is_its_own_partner(count):
    partners = insure.partners(count)
    assert sorted(partners.tolist()) == list(range(count)) and (partners != torch.arange(count)).all()


def test_warm_up_then_cosine():
    factors = [
        rate_factor(step, schedule="cosine", total_steps=110, warmup_steps=10, floor=0.1)
        for step in (0, 5, 10, 60, 110)
    ]
    assert factors == pytest.approx([0.02, 0.51, 1, 0.55, 0.1])
