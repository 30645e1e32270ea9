"""Adapters that were not merged are refused as that, and never dropped."""

from pathlib import Path

import pytest
import timm
import torch

from dfc.errors import DfcError
from dfc.networks.backbone import Backbone
from dfc.networks.weights import find_weights


@pytest.mark.parametrize(
    "key", ["blocks.0.attn.qkv.lora_A.default.weight", "blocks.0.attn.qkv.base_layer.bias", "head.modules_to_save.w"]
)
def test_a_state_dict_with_adapters_under_any_prefix(key):
    state = {f"body.{name}": tensor for name, tensor in timm.create_model("test_vit").state_dict().items()}
    torch.save(state | {f"base_model.model.{key}": torch.ones(2)}, "tuned.pth")
    with pytest.raises(DfcError, match=r"PEFT adapters.*merge_and_unload"):
        Backbone("test_vit", 32, Path("tuned.pth"))


@pytest.mark.parametrize("has_base", [False, True])
def test_a_folder_with_adapters_as_the_model_or_as_its_weights(has_base):
    Path("tuned").mkdir()
    if has_base:
        timm.models.save_for_hf(timm.create_model("test_vit"), "tuned", safe_serialization=True)
    Path("tuned/adapter_config.json").write_text("{}")
    for load in (lambda: Backbone("./tuned", 32), lambda: find_weights("test_vit", "tuned")):
        with pytest.raises(DfcError, match="PEFT adapters"):
            load()
