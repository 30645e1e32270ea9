"""Moving tensors to a device."""

import torch
from torch import Tensor


def sent_to(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy on `device`, for which only CUDA need not wait.

    CUDA has read or retained the source when the call returns. MPS reads it later, by when it may have been freed.
    """
    return tensor.to(device, non_blocking=device.type == "cuda")
