"""Running a module without leaving a trace on it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eval mode, and afterwards each layer's own mode again, since `train()` would thaw frozen layers."""
    modes = {layer: layer.training for layer in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for layer, mode in modes.items():
            layer.training = mode


@contextmanager
def trying_out(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Eval mode without gradients or autocast; afterwards the buffers and the random numbers are as they were."""
    buffers = [
        (layer, name, own, own.clone())
        for layer in module.modules()
        for name, own in layer.named_buffers(recurse=False)
    ]
    random_numbers = torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])
    with random_numbers, evaluating(module), torch.no_grad(), torch.autocast(device.type, enabled=False):
        try:
            yield
        finally:
            for layer, name, own, earlier in buffers:
                if not torch.equal(own, earlier):
                    own.copy_(earlier)
                if getattr(layer, name) is not own:
                    setattr(layer, name, own)
