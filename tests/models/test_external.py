"""A classifier that was trained elsewhere gives in dfc the logits that it gives in its own library."""

import shutil
from pathlib import Path

import pytest
import timm
import torch
import transformers
from PIL import Image
from torchvision import transforms
from torchvision.datasets import ImageFolder

from dfc import Guard, Run
from tests.studies import load_study
from tests.support import SIDE, dfc, record, table

NAMES = [f"class{label}" for label in range(5)]
THEIRS = ["--model.backbone=test_resnet", "--model.weights=theirs.pth", f"--data.image_size={SIDE}"]
THEIRS += ["--data.crop_fraction=1", "--model.mean=[0.4]", "--model.std=[0.3]"]
TRANSFORM = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.4, 0.3)])


@pytest.fixture(scope="module")
def trained(shared):
    torch.manual_seed(0)
    network = timm.create_model("test_resnet", num_classes=5)
    images, labels = next(iter(torch.utils.data.DataLoader(ImageFolder(shared / "shapes", TRANSFORM), 40, True)))
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    for _ in range(40):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(images), labels).backward()
        optimizer.step()
    return network.eval()


def flags(program, *more, method="external"):
    own = ("--model", "--data.image_size", "--data.held_out")
    kept = [flag for flag in program.flags(method=method) if not flag.startswith(own)]
    return ["fit", *kept, "--ood.detectors=[msp, react]", "--run_name=r", *more]


def images_tested(shared):
    return [Image.open(shared / "shapes" / name) for name in Run("runs/r").features("test").samples]


def assert_has_logits(expected):
    torch.testing.assert_close(Run("runs/r").features("test").logits, expected, atol=2e-3, rtol=2e-3)


@pytest.mark.slow
def test_a_state_dict_becomes_a_run_like_any_other(program, shared, trained):
    torch.save({"state_dict": {f"net.{key}": value for key, value in trained.state_dict().items()}}, "theirs.pth")
    dfc(*flags(program, *THEIRS))
    run, images = Path("runs/r"), images_tested(shared)
    logits = trained(torch.stack(list(map(TRANSFORM, images))))
    assert_has_logits(logits)
    assert table(run, "accuracy")["accuracy"].min() > 90 and record(run)["checkpoint_chosen_by"] == "no training"
    assert [verdict.label for verdict in Guard.load(run)(images)] == [NAMES[row] for row in logits.argmax(dim=1)]
    shutil.rmtree(run / "features")
    Path("theirs.pth").unlink()
    dfc("evaluate", run, "--ood.detectors+=energy")
    assert_has_logits(logits)
    assert list(load_study([Path("runs")]).runs["method"]) == ["external"]


def test_another_order_of_classes_is_noticed_and_can_be_given(program, trained, refused):
    order, state = [2, 0, 1, 3, 4], trained.state_dict()
    torch.save(state | {key: state[key][order] for key in ("fc.weight", "fc.bias")}, "theirs.pth")
    names = [NAMES[label] for label in order]
    assert str(names) in refused(*flags(program, *THEIRS, "--ood.enabled=false"))
    dfc(*flags(program, *THEIRS, "--ood.enabled=false", f"--model.classes={names}", "--run_name=named"))
    assert table(Path("runs/named"), "accuracy")["accuracy"].min() > 90


def test_a_transformers_folder_brings_its_labels_and_its_preprocessing(program, shared):
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    labels = dict(enumerate(reversed(NAMES)))
    model = transformers.ViTForImageClassification(
        transformers.ViTConfig(**shape, image_size=16, patch_size=8, id2label=labels, initializer_range=0.3)
    )
    processor = transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}, image_mean=[0.2] * 3, resample=3)
    model.save_pretrained("vit")
    processor.save_pretrained("vit")
    dfc(*flags(program, "--model.weights=vit", "--ood.save_guard=false"))
    assert_has_logits(model.eval()(**processor(images_tested(shared), return_tensors="pt")).logits.flip(1))


@pytest.mark.parametrize(
    ("change", "more", "message"),
    [
        (lambda state: state, ["--data.held_out_classes=[class4]"], "has 5 outputs, but the 4 known"),
        (lambda state: {k: v for k, v in state.items() if not k.startswith("fc.")}, [], "no classification head"),
        (lambda state: state | {"fc.3.weight": torch.eye(5)}, [], "not one linear layer"),
    ],
)
def test_a_head_that_cannot_be_used_is_refused(program, trained, refused, change, more, message):
    torch.save(change(trained.state_dict()), "theirs.pth")
    assert message in refused(*flags(program, *THEIRS, *more, "--ood.enabled=false"))


def test_a_module_of_ones_own_is_evaluated_without_training_too(program):
    kept = [flag for flag in program.flags() if not flag.startswith(("--model", "--config"))]
    classes = ["--model=tests.runs.own.Plain", "--data=FolderDataModule"]
    dfc(
        "fit",
        *classes,
        *kept,
        "--data.held_out_classes=[]",
        "--trainer.max_epochs=0",
        "--ood.enabled=false",
        "--run_name=r",
    )
    assert table(program.test(Path("runs/r"), "--allow=tests"), "accuracy").equals(table(Path("runs/r"), "accuracy"))


def test_no_training_never_puts_a_random_head_in_the_place_of_a_finished_one(program, trained, refused):
    torch.save(trained.state_dict(), "theirs.pth")
    untrained = flags(program, *THEIRS[:3], "--trainer.max_epochs=0", "--ood.enabled=false", method="ce_resnet")
    assert "method/external.yaml" in refused(*untrained)
