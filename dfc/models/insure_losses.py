"""INSURE's loss terms, reconstructed from the paper's prose. Each is a mean over the batch."""

import math
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

PurificationSpace = Literal["probabilities", "logits"]


def bottleneck(mean: Tensor, deviation: Tensor) -> Tensor:
    """KL(N(mean, deviation²) ‖ N(0, I)), summed over coordinates."""
    log_deviation = deviation.clamp(min=1e-12).log()
    return (0.5 * (mean.square() + deviation.square() - 1) - log_deviation).sum(dim=1).mean()


def sufficiency(whole_logits: Tensor, part_logits: Tensor, *, detach_whole: bool) -> Tensor:
    """KL(P(whole) ‖ P(part)): what the part fails to keep of the whole's prediction."""
    whole = (whole_logits.detach() if detach_whole else whole_logits).float().log_softmax(dim=1)
    return functional.kl_div(part_logits.float().log_softmax(dim=1), whole, reduction="batchmean", log_target=True)


def purification(head: Callable[[Tensor], Tensor], own: Tensor, foreign: Tensor, space: PurificationSpace) -> Tensor:
    """MSE(head(own), head(own + foreign)): another image's other part must not move the prediction."""
    alone, mixed = head(own).float(), head(own + foreign).float()
    if space == "probabilities":
        alone, mixed = alone.softmax(dim=1), mixed.softmax(dim=1)
    return functional.mse_loss(mixed, alone)


def sparsity(mask_logits: Tensor, reduction: Literal["mean", "sum"]) -> Tensor:
    """How much of the mask is on, by its sigmoids."""
    return mask_logits.sigmoid().mean() if reduction == "mean" else mask_logits.sigmoid().sum()


def partners(count: int) -> Tensor:
    """A random permutation that pairs no image with itself."""
    cycle = torch.randperm(count)
    return cycle.roll(1)[cycle.argsort()]


def ramp(step: int, ramp_steps: float) -> float:
    """A weight that rises from near 0 to 1 over `ramp_steps`."""
    return math.exp(-5 * (1 - step / ramp_steps) ** 2) if step < ramp_steps else 1.0
