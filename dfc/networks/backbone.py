"""Any timm or Hugging Face image model as a feature extractor, with the preprocessing that its weights expect."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from dfc.common.extras import require
from dfc.errors import DfcError
from dfc.networks import timm_models
from dfc.networks.architecture import describe
from dfc.networks.inputs import Inputs
from dfc.networks.layers import is_transformer, read_depths, vectors_a_depth
from dfc.networks.modes import trying_out
from dfc.networks.weights_file import WeightsFile


class Backbone(nn.Module):
    """A timm or Hugging Face image model without its head. It maps RGB floats in [0, 1] to features.

    Args:
        name: A timm name, a repository on the Hugging Face hub, or a folder that either library wrote.
        image_size: The side of the images that it will get.
        weights: A weights file. Without one the parameters are random, to be trained or overwritten.
        architecture: An earlier backbone's `architecture`, so that neither the hub nor the folder is needed.

    Attributes:
        width: The number of features for each image.
        model: The library's own module, which takes normalised images.
        preprocessing: The resizing and cropping that the weights were published with.

    Raises:
        DfcError: If the name is unknown, the weights do not fit, or the model does not run at this image size.

    Example:
        backbone = Backbone("resnet18", image_size=64)
        features = backbone(torch.rand(8, 3, 64, 64))  # [8, backbone.width]
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, name: str, image_size: int, weights: Path | None = None, architecture: dict[str, Any] | None = None
    ) -> None:
        super().__init__()
        if image_size < 1:
            raise DfcError(f"The image size for {name} must be positive, not {image_size}.")
        file = None if weights is None else WeightsFile.read(Path(weights))
        self.name, self.image_size = name, image_size
        self.architecture = architecture or _architecture_in(file, name) or describe(name)
        inputs = timm_models.inputs_of(name) if self.architecture is None else Inputs(**self.architecture["inputs"])
        self.preprocessing, self._bgr = inputs.at(image_size), inputs.bgr
        try:
            self.model = self._build(file)
            self.width = self._measure_width()
        except (RuntimeError, ValueError, AssertionError, ArithmeticError) as error:
            raise DfcError(
                f"{name} does not run on RGB images of {image_size} × {image_size} pixels ({str(error)[:300]}). "
                "Try the size that it was published for."
            ) from error
        self.register_buffer("mean", torch.tensor(inputs.mean).view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(inputs.std).view(1, -1, 1, 1))
        self.memory_format = torch.contiguous_format
        self._compiled: dict[str, Callable[..., Any]] = {}

    def use_channels_last(self, wanted: bool = True) -> None:
        """Switch the weights and the images to the channels-last memory format, or back if not `wanted`."""
        self.memory_format = torch.channels_last if wanted else torch.contiguous_format
        self.model.to(memory_format=self.memory_format)

    def compile_for_training(self) -> None:
        """Compile the model for training only. Evaluation's many batch sizes would each be compiled again."""
        self._compiled = {"forward": torch.compile(self.model.forward), "layers": torch.compile(read_depths)}

    def forward(self, images: Tensor) -> Tensor:
        """Map [N, 3, height, width] RGB floats in [0, 1] to [N, `width`] features."""
        model = self._compiled["forward"] if self.training and self._compiled else self.model
        return model(self.normalise(images))

    def layers(self, images: Tensor) -> Tensor:
        """Read a timm vision transformer after each quarter of its blocks, in one pass.

        Args:
            images: [N, 3, height, width], as RGB floats in [0, 1].

        Returns:
            [N, depths, `layer_width()`]: the class token, if there is one, and the patches' mean.
        """
        read = self._compiled["layers"] if self.training and self._compiled else read_depths
        return read(self.model, self.normalise(images))[1]

    def layer_width(self) -> int:
        """The last dimension of `layers`.

        Raises:
            DfcError: If this is not one of timm's vision transformers.
        """
        if not is_transformer(self.model):
            raise DfcError(
                f"This method needs a timm ViT, or a similar model (DeiT, EVA, BEiT), which {self.name} is not."
            )
        return vectors_a_depth(self.model) * cast(int, self.model.embed_dim)

    def normalise(self, images: Tensor) -> Tensor:
        """Convert RGB floats in [0, 1] to the input that `model` takes."""
        if self._bgr:
            images = images.flip(1)
        return ((images - self.mean) / self.std).contiguous(memory_format=self.memory_format)

    def _build(self, file: WeightsFile | None) -> nn.Module:
        if self.architecture is None or self.architecture["library"] == "timm":
            return timm_models.build(self.name, self.image_size, file, self.architecture)
        require(self.name, "transformers")
        from dfc.networks import transformers_models

        return transformers_models.build(self.name, self.image_size, file, self.architecture)

    def _measure_width(self) -> int:
        """The pass also shows now, rather than in mid-run, whether the model takes this size."""
        image = torch.zeros(1, 3, self.image_size, self.image_size)
        with trying_out(self.model, image.device):
            width = self.model(image).shape[1]
        # transformers hands models over in eval mode, and LeViT keeps a cache from the pass until this call.
        self.model.train()
        return width


def _architecture_in(file: WeightsFile | None, name: str) -> dict[str, Any] | None:
    if file is None or file.blueprint is None or file.blueprint["backbone"] != name:
        return None
    return file.blueprint.get("architecture")
