"""Any timm model as a feature extractor, with the normalisation that its weights expect."""

from collections.abc import Callable
from pathlib import Path
from typing import cast

import timm
import torch
from torch import Tensor, nn

from dfc.errors import DfcError
from dfc.networks import dinov2
from dfc.networks.weights import read_weights, timm_config, timm_name


class Backbone(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, name: str, image_size: int, weights: Path | None = None) -> None:
        """Without `weights` the parameters are random, to be trained from scratch or overwritten."""
        super().__init__()
        self.name, self.image_size = name, image_size
        config = timm_config(name)
        if "patch14" in timm_name(name) and image_size % dinov2.PATCH:
            raise DfcError(f"{name} needs an image size that is a multiple of {dinov2.PATCH}, not {image_size}.")
        options: dict = {"img_size": image_size} if config.fixed_input_size else {}
        if weights is not None:
            state = read_weights(weights)
            if dinov2.is_publisher_layout(state):
                state = dinov2.to_timm_layout(state, image_size)
            options |= {"pretrained": True, "pretrained_cfg_overlay": {"state_dict": state, "custom_load": False}}
        try:
            self.model = timm.create_model(timm_name(name), num_classes=0, **options)
        except (RuntimeError, KeyError) as error:
            if weights is None:
                raise
            raise DfcError(f"The weights in {weights} do not fit {name}: {str(error)[:300]}") from error
        self.width = cast(int, getattr(self.model, "head_hidden_size", None) or self.model.num_features)
        self.register_buffer("mean", torch.tensor(config.mean).view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(config.std).view(1, -1, 1, 1))
        self.memory_format = torch.contiguous_format
        self._compiled: Callable[[Tensor], Tensor] | None = None

    def use_channels_last(self) -> None:
        self.memory_format = torch.channels_last
        self.model.to(memory_format=self.memory_format)

    def compile_for_training(self) -> None:
        """Evaluation stays eager: its many batch sizes would each be compiled again."""
        self._compiled = torch.compile(self.model.forward)

    def forward(self, images: Tensor) -> Tensor:
        model = self._compiled if self.training and self._compiled else self.model
        return model(((images - self.mean) / self.std).contiguous(memory_format=self.memory_format))
