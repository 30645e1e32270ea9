"""LoRA, against timm's own models with the merged weights."""

from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file
from sklearn.preprocessing import normalize

from dfc import Guard, Run
from dfc.data.pixels.augmentation import AUGMENTATIONS
from dfc.errors import DfcError
from dfc.models import Backbone, CrossEntropyModule, LoraModule
from dfc.networks.adapters import merge_adapters
from dfc.networks.lora import LoraNetwork
from tests.conftest import isolate
from tests.support import dfc, record, table


def recipe(shared):
    start = ["--model.backbone=test_vit", f"--model.weights={shared / 'filter.safetensors'}", "--model.pretrained=true"]
    return [*start, "--model.optimizer=adamw", "--model.lr=0.001", "--ood.every_n_epochs=0"]


def state_of(run):
    return torch.load(Path(run, "checkpoints/last.ckpt"))["state_dict"]


@pytest.fixture(scope="module")
def tuned(program, shared, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        isolate(patch, tmp_path_factory.mktemp("tuned"))
        return program.fit(*recipe(shared), "--trainer.max_epochs=-1", "--trainer.max_steps=15", method="lora")


@pytest.mark.parametrize(
    ("name", "size"),
    [("test_vit", 32), ("test_vit3", 32), ("eva02_tiny_patch14_224", 28)],  # plain; no class token; reads qkv.weight
)
def test_adapters_train_as_the_merged_weights_would_and_frozen_weights_get_no_gradient(name, size):
    torch.manual_seed(0)
    network, images = LoraNetwork(Backbone(name, size), classes=3, rank=2, scale=16), torch.rand(2, 3, size, size)
    adapters = {key: value for key, value in network.backbone.model.named_parameters() if "lora_" in key}
    for adapter in adapters.values():
        torch.nn.init.normal_(adapter, std=0.1)
    plain = Backbone(name, size)
    plain.load_state_dict(merge_adapters(network.backbone.state_dict()))
    ours, theirs = network(images).variants["tuned"], plain.layers(images).flatten(1)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-3)

    direction = torch.randn_like(ours)
    (direction * (ours + theirs)).sum().backward()
    assert {key for key, value in network.backbone.model.named_parameters() if value.grad is not None} == set(adapters)
    whole = plain.model.blocks[0].attn.qkv.weight.grad
    expected = whole @ adapters["blocks.0.attn.qkv.lora_down"].T
    torch.testing.assert_close(adapters["blocks.0.attn.qkv.lora_up"].grad, expected, atol=1e-3, rtol=1e-2)


@pytest.mark.parametrize(
    ("name", "size", "in_training", "in_evaluation"),
    [("test_vit", 64, 1 + 8, 1 + 16), ("test_vit3", 64, 1 + 8, 1 + 16), ("eva02_tiny_patch14_224", 56, 1 + 16, 1 + 16)],
)
def test_patches_are_dropped_in_training_alone(name, size, in_training, in_evaluation):
    network, tokens = LoraNetwork(Backbone(name, size), classes=3, rank=2, scale=16, patch_dropout=0.5), []
    network.backbone.model.blocks[0].register_forward_pre_hook(lambda _, inputs: tokens.append(inputs[0].shape[1]))
    for is_training in (True, False):
        network.train(is_training)(torch.rand(2, 3, size, size))
    assert tokens == [in_training, in_evaluation]


def test_bfloat16_steps_on_a_cpu_avoid_fused_attention_and_leave_evaluation_as_it_was():
    torch.manual_seed(0)
    network, images = LoraNetwork(Backbone("test_vit", 32), classes=3, rank=2, scale=16), torch.rand(2, 3, 32, 32)
    before = network.eval()(images).variants["tuned"]
    with torch.autocast("cpu", torch.bfloat16):
        rounded = network.train()(images).variants["tuned"]
    assert not network.backbone.model.blocks[0].attn.fused_attn
    torch.testing.assert_close(rounded, before, atol=0.1, rtol=0)
    assert torch.equal(network.eval()(images).variants["tuned"], before)


def test_training_changes_every_blocks_four_layers_and_nothing_else(tuned, shared):
    prefix, start = "network.backbone.model.", load_file(shared / "filter.safetensors")
    merged = {key.removeprefix(prefix): value for key, value in merge_adapters(state_of(tuned)).items()}
    changed = {key for key in start.keys() - {"pos_embed"} if not torch.equal(start[key], merged[key])}
    layers = ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")
    blocks = len(timm.create_model("test_vit").blocks)
    assert changed == {f"blocks.{block}.{layer}.weight" for block in range(blocks) for layer in layers}


def test_the_rates_warm_up_for_ten_steps_and_end_at_zero(program, shared, monkeypatch):
    rates, losses = [], LoraModule.losses

    def noting(module, batch):
        rates.append([group["lr"] for group in module.trainer.optimizers[0].param_groups])
        return losses(module, batch)

    monkeypatch.setattr(LoraModule, "losses", noting)
    length = ["--trainer.max_epochs=-1", "--trainer.max_steps=14"]
    program.fit(*recipe(shared), *length, "--ood.enabled=false", method="lora")
    assert np.argmax(rates, axis=0).tolist() == [10, 10] and rates[10] == pytest.approx([1e-3, 3e-3])
    assert rates[12] == pytest.approx([5e-4, 1.5e-3]) and len(rates) == 14


def test_the_head_starts_as_the_nearest_class_mean_of_the_frozen_network(program, shared):
    still = ["--model.lr=1e-12", "--model.head_lr=0", "--trainer.limit_train_batches=1", "--ood.enabled=false"]
    run = Run(program.fit(*recipe(shared), *still, method="lora"))
    train, test = run.features("train"), run.features("test")
    known, new = (part.space("tuned").numpy()[:, -2 * 64 :] for part in (train, test))
    means = np.stack([known[train.labels == label].mean(axis=0) for label in range(4)]) - known.mean(axis=0)
    np.testing.assert_allclose(test.logits, 16 * normalize(new - known.mean(axis=0)) @ normalize(means).T, atol=1e-2)


def test_the_table_has_layered_on_both_networks_and_detectors_get_the_true_head(tuned):
    scores, test = table(tuned, "scores"), Run(tuned).features("test")
    assert not np.allclose(scores["layered"], scores["layered@tuned"]) and not record(tuned)["not_applicable"]
    assert test.space("tuned").shape == test.space("layers").shape
    torch.testing.assert_close(test.features @ test.head.weight.T + test.head.bias, test.logits)


def test_its_guard_needs_no_code_and_its_run_serves_as_a_filter(tuned, shared):
    assert Guard.load(tuned)(shared / "shapes/class1/000.png").label == "class1"
    module = LoraModule.load_from_checkpoint(tuned / "checkpoints/best.ckpt").eval()
    images = torch.rand(2, 3, 32, 32)
    merged = Backbone("test_vit", 32, tuned / "checkpoints/best.ckpt").eval()
    torch.testing.assert_close(merged.layers(images).flatten(1), module(images).variants["tuned"])
    guard = Guard.fit(shared / "shapes", filter_model=str(tuned), filter_image_size=32, images_are_unseen=True)
    assert guard(shared / "shapes/class1/000.png").label == "class1"


@pytest.mark.slow
def test_a_resumed_run_keeps_its_head_and_ends_as_an_unbroken_one(program, shared, refused, monkeypatch):
    flags = [*recipe(shared), "--trainer.callbacks+=tests.runs.plugins.Break", "--ood.enabled=false"]
    flags += ["--trainer.limit_train_batches=3", "--trainer.max_epochs=-1", "--trainer.max_steps=5"]
    monkeypatch.setenv("BREAK_AT", "epoch 1")
    refused("fit", *program.flags(*flags, "--run_name=r", method="lora"))
    monkeypatch.delenv("BREAK_AT")
    dfc("fit", "--resume=runs/r")
    torch.testing.assert_close(state_of("runs/r"), state_of(program.fit(*flags, method="lora")), atol=0, rtol=0)


def test_a_checkpoint_is_refused_by_another_methods_class(tuned):
    with pytest.raises(DfcError, match="CrossEntropyModule did not train this checkpoint"):
        CrossEntropyModule.load_from_checkpoint(tuned / "checkpoints/best.ckpt")


def test_a_backbone_that_is_no_transformer_is_refused(program, refused):
    assert "test_resnet is not" in refused("fit", *program.flags(method="lora"))


def test_the_crops_are_squares_of_three_quarters_of_the_side_or_more():
    torch.manual_seed(0)
    ramp = torch.arange(0, 256, 4, dtype=torch.uint8).expand(64, 64)
    images = torch.stack([ramp, ramp.T, ramp]).expand(300, -1, -1, -1)
    crops = AUGMENTATIONS["flip_zoom"](images, torch.ones(300), 64)
    across, down = crops[:, 0, 0, 48] - crops[:, 0, 0, 16], crops[:, 1, 48, 0] - crops[:, 1, 16, 0]
    sides = down * 255 / 128
    assert 0.749 < sides.min() < 0.76 and 0.99 < sides.max() < 1.001 and 0.4 < (across < 0).float().mean() < 0.6
    torch.testing.assert_close(across.abs(), down, atol=1e-3, rtol=0)
