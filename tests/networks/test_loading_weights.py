"""A file of weights is loaded whole or refused."""

import argparse
import logging
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

from dfc.errors import DfcError
from dfc.networks.backbone import Backbone
from dfc.networks.weights import find_weights


def trained(name, **options):
    """Unlike a fresh model in every tensor."""
    model = timm.create_model(name, num_classes=7, **options).eval()
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor += 0.05 * torch.rand_like(tensor)
    return model


def prefixed(state, prefix):
    return {prefix + key: value for key, value in state.items()}


def load(content, name="test_resnet", size=32):
    torch.save(content, "weights.pth")
    return Backbone(name, size, Path("weights.pth")).eval()


def assert_same_features(backbone, model):
    images = torch.rand(2, 3, backbone.image_size, backbone.image_size)
    maps = model.forward_features((images - backbone.mean) / backbone.std)
    assert torch.equal(backbone(images), model.forward_head(maps, pre_logits=True))


FORMS = {
    "ddp": lambda state: prefixed(state, "module."),
    "compiled inside": lambda state: prefixed(state, "module.backbone._orig_mod."),
    "wrapped": lambda state: {"epoch": 3, "model": state, "args": argparse.Namespace(lr=1)},
    "unknown wrapper": lambda state: {"best": {"student": state}, "score": np.float64(0.5)},
    "lightning": lambda state: {
        "state_dict": prefixed(state, "net.") | {"loss.weight": torch.ones(7)},
        "hyper_parameters": {"root": Path("data"), "shares": np.ones(3)},
    },
    "two names for one network": lambda state: prefixed(state, "model.") | prefixed(state, "encoder."),
}


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
@pytest.mark.parametrize("form", FORMS)
def test_prefixes_and_wrappers(name, form, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("dfc"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("dfc"), "propagate", False)
    model = trained(name, **({"img_size": 32} if name == "test_vit" else {}))
    with caplog.at_level(logging.INFO, "dfc"):
        assert_same_features(load(FORMS[form](model.state_dict()), name), model)
    assert len([line for line in caplog.messages if line.startswith("Reading weights.pth")]) == 1


def test_an_old_file_with_another_head_and_no_batch_counters():
    model = trained("test_resnet")
    model.fc = torch.nn.Sequential(torch.nn.Dropout(), model.fc)
    state = {key: value for key, value in model.state_dict().items() if "num_batches" not in key}
    torch.save(state, "old.pth", _use_new_zipfile_serialization=False)
    assert_same_features(Backbone("test_resnet", 32, Path("old.pth")).eval(), model)


def test_building_draws_the_random_numbers_that_timm_draws():
    save_file(prefixed(trained("test_vit").state_dict(), "model."), "weights.safetensors")
    torch.manual_seed(0)
    timm.create_model("test_vit", num_classes=0, img_size=32)
    expected = torch.get_rng_state()
    for weights in (None, Path("weights.safetensors")):
        torch.manual_seed(0)
        Backbone("test_vit", 32, weights)
        assert torch.equal(torch.get_rng_state(), expected)


def test_a_vit_loads_at_another_size():
    model = trained("test_vit", img_size=64)
    backbone = load(prefixed(model.state_dict(), "model."), "test_vit", 32)
    model.set_input_size(img_size=(32, 32))
    assert_same_features(backbone, model)


@pytest.mark.parametrize(
    ("saved", "name", "message"),
    [
        ("resnet18", "resnet34", r"80 tensors missing \(such as 'layer1.2"),
        ("resnet34", "resnet18", r"96 tensors with no place in the network \(such as 'layer1.2"),
        ("test_vit", "test_resnet", "tensors missing"),
        ("test_resnet", "test_vit", "tensors missing"),
    ],
)
def test_another_models_weights_are_refused(saved, name, message):
    with pytest.raises(DfcError, match=message):
        load(prefixed(trained(saved).state_dict(), "module."), name)


def test_another_patch_size_is_refused():
    with pytest.raises(DfcError, match=r"another shape.*patch_embed"):
        load(trained("test_vit", patch_size=8).state_dict(), "test_vit")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensor: tensor / 0, "1 tensor with NaN"),
        (lambda tensor: tensor[1:], "1 tensor of another shape"),
        (lambda tensor: tensor.to(torch.int8), "1 tensor of another shape or type"),
    ],
)
def test_one_bad_tensor_is_refused(change, message):
    state = trained("test_resnet").state_dict()
    with pytest.raises(DfcError, match=f"{message}.*bn1.bias"):
        load(state | {"bn1.bias": change(state["bn1.bias"])})


def test_two_networks_in_one_file_are_refused():
    with pytest.raises(DfcError, match=r"'student\.' and 'teacher\.'"):
        load({role: trained("test_resnet").state_dict() for role in ("student", "teacher")})


def leave_a_mark():
    Path("mark").touch()


class Marking:
    def __reduce__(self):
        return leave_a_mark, ()


def test_no_code_is_run():
    model = trained("test_resnet")
    assert_same_features(load({"state_dict": model.state_dict(), "extra": Marking()}), model)
    assert not Path("mark").exists()
    with pytest.raises(DfcError, match=r"state_dict\(\)"):
        load(model)


@pytest.mark.parametrize("kept", [0, 5, 100, -100])
def test_files_that_were_cut_short_are_refused(kept):
    state = trained("test_resnet").state_dict()
    torch.save(state, "weights.pth")
    save_file(state, "weights.safetensors")
    for file in (Path("weights.pth"), Path("weights.safetensors")):
        file.write_bytes(file.read_bytes()[:kept])
        with pytest.raises(DfcError, match="damaged"):
            Backbone("test_resnet", 32, file)


@pytest.mark.parametrize(
    ("name", "message"), [("resnet51x", "timm does not know"), ("./gone", "neither a model's folder"), ("", "timm")]
)
def test_unknown_model_names_are_refused(name, message):
    for use in (lambda: find_weights(name), lambda: Backbone(name, 32)):
        with pytest.raises(DfcError, match=message):
            use()


@pytest.mark.parametrize("size", [-1, 0, 8])
def test_sizes_that_cannot_work(size):
    with pytest.raises(DfcError, match=str(size)):
        Backbone("test_vit", size)
