"""Models that transformers or timm saved, against those libraries' own passes."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image

from dfc.data.pixels.preprocessing import Preprocessing
from dfc.errors import DfcError
from dfc.networks.backbone import Backbone
from dfc.networks.blueprint import blueprint_of, build_from
from dfc.networks.classifier import LinearClassifier
from dfc.networks.weights import find_weights

TOKENS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
TOKENS |= {"image_size": 32, "patch_size": 8}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
CLASSIFIERS = {
    "vit": TOKENS,
    "deit": TOKENS | {"architectures": ["DeiTForImageClassification"]},
    "beit": TOKENS | {"use_mask_token": True},
    "resnet": STAGES | {"embedding_size": 8},
    "convnext": STAGES | {"num_stages": 2},
    "swin": {"image_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 2},
    "mobilenet_v2": {"depth_multiplier": 0.25},
}


def save(kind, auto=transformers.AutoModelForImageClassification, processor=None, **settings):
    config = transformers.AutoConfig.for_model(kind, **(CLASSIFIERS.get(kind, {}) | settings))
    model = auto.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained("model")
    (processor or transformers.ViTImageProcessor(size=32)).save_pretrained("model")
    return model


def load(size=32):
    return Backbone("model", size, find_weights("model"))


def head_input(model, images, **options):
    seen = []
    head = [layer for layer in model.classifier.modules() if isinstance(layer, torch.nn.Linear)][-1]
    with head.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0])):
        model(2 * images - 1, **options)
    return seen[0]


def assert_trains(backbone):
    assert all(layer.training for layer in backbone.modules())
    backbone.use_channels_last()
    backbone(torch.rand(2, 3, backbone.image_size, backbone.image_size)).sum().backward()
    assert not [key for key, value in backbone.named_parameters() if value.requires_grad and value.grad is None]


@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_features_are_what_the_publishers_head_reads(kind):
    model, images = save(kind), torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(load().eval()(images), head_input(model, images))
    assert_trains(load())


@pytest.mark.parametrize(
    ("kind", "features"),
    [
        ("vit", lambda model, images: model(images).last_hidden_state[:, 0]),
        ("dinov2", lambda model, images: model(images).pooler_output),
        ("ijepa", lambda model, images: model(images).last_hidden_state.mean(dim=1)),
        ("clip", lambda model, images: model.vision_model(images).pooler_output),
        ("siglip", lambda model, images: model.vision_model(images).pooler_output),
    ],
)
def test_models_without_a_head(kind, features):
    text = {key: value for key, value in TOKENS.items() if key not in ("image_size", "patch_size")}
    settings = {"vision_config": TOKENS, "text_config": text} if kind in ("clip", "siglip") else TOKENS
    model, images = save(kind, transformers.AutoModel, **settings), torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(load().eval()(images), features(model, 2 * images - 1))
    assert_trains(load())


@pytest.mark.slow
def test_a_vit_at_another_size_and_in_onnx():
    import onnxruntime

    model, images = save("vit"), torch.rand(3, 3, 48, 48)
    expected, backbone = head_input(model, images, interpolate_pos_encoding=True), load(48).eval()
    torch.testing.assert_close(backbone(images), expected)
    torch.onnx.export(backbone, (images[:2],), "vit.onnx", input_names=["images"], dynamic_shapes=({0: "batch"},))
    (exported,) = onnxruntime.InferenceSession("vit.onnx").run(None, {"images": images.numpy()})
    torch.testing.assert_close(torch.from_numpy(exported), expected, atol=1e-4, rtol=0)
    with pytest.raises(DfcError, match="multiple of 8"):
        load(36)


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        ("ViT", {"size": 32}, Preprocessing(32, "squash", 1, "bilinear")),
        ("ConvNext", {"size": 32, "crop_pct": 0.8, "resample": 3}, Preprocessing(32, "crop", 0.8, "bicubic")),
        ("CLIP", {"size": 40, "crop_size": 32}, Preprocessing(32, "crop", 0.8, "bicubic")),
        ("MobileViT", {"size": 40, "crop_size": 32, "resample": 2}, Preprocessing(32, "crop", 0.8, "bilinear")),
    ],
)
def test_the_network_gets_what_the_processor_would_give(kind, settings, expected):
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    save("vit", processor=processor)
    backbone = load()
    assert backbone.preprocessing == expected
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype=np.uint8)).resize((120, 80))
    backbone.model = torch.nn.Identity()
    ours = backbone(torch.tensor(backbone.preprocessing(image))[None] / 255)
    assert (ours - processor(image, return_tensors="pt")["pixel_values"]).abs().mean() < 0.01


def test_a_folder_without_a_processor():
    model, images = save("vit"), torch.rand(2, 3, 32, 32)
    Path("model/preprocessor_config.json").unlink()
    torch.testing.assert_close(load().eval()(images), head_input(model, images))


def save_timm():
    model = timm.create_model("test_vit", depth=2, img_size=32, num_classes=3).eval()
    model.pretrained_cfg |= {"mean": (0.1, 0.2, 0.3), "std": (0.5, 0.5, 0.25), "crop_pct": 0.75}
    timm.models._hub.save_for_hf(model, "model", model_args={"depth": 2, "img_size": 32}, safe_serialization=True)
    return model


@pytest.mark.slow
def test_a_timm_folder_needs_no_transformers():
    model, backbone, images = save_timm(), load().eval(), torch.rand(2, 3, 32, 32)
    normalised = (images - torch.tensor([0.1, 0.2, 0.3])[:, None, None]) / torch.tensor([0.5, 0.5, 0.25])[:, None, None]
    torch.testing.assert_close(model.head(backbone(images)), model(normalised))
    assert backbone.preprocessing == Preprocessing(32, "crop", 0.75, "bicubic")
    program = (
        "import sys, dfc.networks.blueprint, dfc.runs.weights; dfc.networks.backbone.Backbone('model', 32);"
        "assert not {'transformers', 'lightning', 'wandb'} & sys.modules.keys()"
    )
    root = str(Path(__file__).parents[2])
    subprocess.run([sys.executable, "-c", f"import sys; sys.path.insert(0, {root!r}); {program}"], check=True)


@pytest.mark.parametrize("write", [lambda: save("vit"), lambda: save("resnet"), save_timm])
def test_a_checkpoint_outlives_the_folder(write):
    write()
    network, images = LinearClassifier(load(), 3).eval(), torch.rand(2, 3, 32, 32)
    blueprint = json.loads(json.dumps(blueprint_of(network)))
    state = {f"network.{key}": value for key, value in network.state_dict().items()}
    torch.save({"network": blueprint, "state_dict": state}, "best.ckpt")
    shutil.rmtree("model")
    rebuilt = build_from(blueprint).eval()
    rebuilt.load_state_dict(network.state_dict())
    assert torch.equal(rebuilt(images).logits, network(images).logits)
    assert rebuilt.backbone.preprocessing == network.backbone.preprocessing
    assert torch.equal(Backbone("model", 32, Path("best.ckpt")).eval()(images), network(images).features)


def test_built_in_names_keep_their_blueprint():
    blueprint = blueprint_of(LinearClassifier(Backbone("test_resnet", 32), 3))
    assert blueprint == {"kind": "linear", "backbone": "test_resnet", "size": 32, "options": {"classes": 3}}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 3}, "16 tensors missing"),
        ({"num_hidden_layers": 1}, "16 tensors with no place"),
        ({"intermediate_size": 8}, "6 tensors of another shape"),
        ({"model_type": "own", "auto_map": {"AutoModel": "own.Model"}}, "own code is never run"),
        ({"model_type": "bert"}, "not a plain image encoder"),
        ({"model_type": "detr"}, "not a plain image encoder"),
    ],
)
def test_folders_that_are_refused(change, message):
    save("vit")
    config = Path("model/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(DfcError, match=message):
        load()


def test_a_training_loops_own_file():
    model, images = save("vit"), torch.rand(2, 3, 32, 32)
    state = {f"module.{key}": value for key, value in model.state_dict().items()}
    torch.save({"model": state}, "own.pt")
    torch.testing.assert_close(Backbone("model", 32, Path("own.pt")).eval()(images), head_input(model, images))
    state["module.vit.layernorm.bias"][0] = torch.nan
    torch.save(state, "diverged.pt")
    with pytest.raises(DfcError, match="1 tensor with NaN"):
        Backbone("model", 32, Path("diverged.pt"))
