"""Published models by their hub names, against their publishers' own processors and passes."""

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_image

from dfc.data.pixels.preprocessing import Preprocessing
from dfc.networks.backbone import Backbone
from dfc.networks.weights import find_weights

pytestmark = pytest.mark.real


@pytest.mark.parametrize(
    ("name", "size"),
    [("microsoft/resnet-50", 224), ("google/vit-base-patch16-224", 224), ("google/vit-base-patch16-224", 64)],
)
@torch.no_grad()
def test_transformers_models(name, size):
    ours = Backbone(name, size, find_weights(name)).eval()
    theirs = transformers.AutoModelForImageClassification.from_pretrained(name)
    photo = Image.fromarray(load_sample_image("flower.jpg")[:384, :576])  # their crop of it falls on whole pixels
    images = torch.tensor(np.array(ours.preprocessing(photo)))[None] / 255
    normalised = (images - ours.mean) / ours.std
    processed = transformers.AutoImageProcessor.from_pretrained(name, size=size)(photo, return_tensors="pt")
    assert (normalised - processed["pixel_values"]).abs().mean() < 0.003
    options = {} if size == 224 else {"interpolate_pos_encoding": True}
    torch.testing.assert_close(theirs.classifier(ours(images)), theirs(normalised, **options).logits)


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "timm/resnet18.a1_in1k", "hf-hub:timm/resnet18.a1_in1k"])
@torch.no_grad()
def test_timm_models(name):
    ours, images = Backbone(name, 64, find_weights(name)).eval(), torch.rand(2, 3, 64, 64)
    theirs = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    mean, std = (torch.tensor(theirs.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    assert torch.equal(ours(images), theirs((images - mean) / std))
    assert ours.preprocessing == Preprocessing(64, "crop", 0.95, "bicubic")
