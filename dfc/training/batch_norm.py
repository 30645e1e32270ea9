"""BatchNorm over all GPUs. Lightning's own conversion drops the activation that many timm models keep in that layer."""

from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import LayerSync
from timm.layers import convert_sync_batchnorm
from torch import nn


class SyncBatchNorm(LayerSync):
    """By timm's conversion, and on GPUs alone."""

    def apply(self, model: nn.Module) -> nn.Module:
        assert isinstance(model, LightningModule)
        return convert_sync_batchnorm(model) if model.trainer.strategy.root_device.type == "cuda" else model

    def revert(self, model: nn.Module) -> nn.Module:
        """Only evaluation follows, in which a synchronised layer is an ordinary one."""
        return model
