"""Simple moving average of the weights (Arpit et al. 2022)."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor


def moving_average(from_step: int, device: torch.device, exempt: Callable[[], Sequence[Tensor]]) -> WeightAveraging:
    """Validation and checkpoints see the plain mean of the weights after updates `from_step` − 1, `from_step`, ...

    They see the latest value of the parameters that `exempt` gives.
    """
    update = partial(_update, from_step=from_step, exempt=exempt)
    # Left to itself, Lightning copies the module while it is still on the CPU, and every step would cross to there.
    return WeightAveraging(device, use_buffers=True, multi_avg_fn=update)


@torch.no_grad()
def _update(
    averages: Sequence[Tensor],
    current: Sequence[Tensor],
    earlier_updates: Tensor | int,
    from_step: int,
    exempt: Callable[[], Sequence[Tensor]],
) -> None:
    members = max(1, int(earlier_updates) + 1 - max(1, from_step - 1) + 1)
    if averages[0].is_floating_point():
        torch._foreach_lerp_(list(averages), list(current), 1 / members)
    else:  # BatchNorm's batch counters
        torch._foreach_copy_(list(averages), list(current))
    addresses = {parameter.data_ptr() for parameter in exempt()}  # `current` holds nameless views of the parameters
    for average, latest in zip(averages, current, strict=True):
        if latest.data_ptr() in addresses:
            average.copy_(latest)
