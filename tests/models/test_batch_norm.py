from types import SimpleNamespace

import timm
import torch
from lightning.pytorch import LightningModule

from dfc.training.batch_norm import SyncBatchNorm


def test_synchronising_keeps_the_activation_inside_timms_batch_norm():
    module, images, plugin = LightningModule(), torch.randn(4, 3, 32, 32), SyncBatchNorm()
    module.network = timm.create_model("test_efficientnet")
    module.trainer = SimpleNamespace(strategy=SimpleNamespace(root_device=torch.device("cuda")))
    expected = module.network(images)
    plugin.apply(module)
    assert isinstance(module.network.bn1, torch.nn.SyncBatchNorm)
    torch.testing.assert_close(module.network(images), expected)
    torch.testing.assert_close(plugin.revert(module).network(images), expected)
