"""What every DataModule yields."""

from typing import NamedTuple

from torch import Tensor


class Batch(NamedTuple):
    # uint8 [B, 3, S, S] from the loader; floats in [0, 1] after the transfer to the device.
    # With two views, the second B images repeat the first, and so do the fields below.
    images: Tensor
    labels: Tensor  # [B]
    domains: Tensor  # [B] position among the source domains
    indices: Tensor  # [B] position in the dataset
    aspects: Tensor  # [B] the original's width over its height, which random crops need
