"""The shipped configs, once they are layered, say what the papers say."""

from pathlib import Path

import pytest

from dfc.errors import DfcError
from dfc.evaluation.settings import EvaluationSettings
from dfc.runs.settings import Settings
from dfc.training.command import Command
from dfc.training.layering import split_flags
from tests.support import write_noise

pytestmark = pytest.mark.filterwarnings("ignore:LightningCLI's args")
SUPCON = ["--config=configs/eurosat.yaml", "--config=configs/method/supcon.yaml"]
QUICK = "--config=configs/quick.yaml"


def resolved(*flags):
    return Command("fit", split_flags(flags)).settings().values


def test_domain_bench_starts_from_torchvisions_weights_and_tunes_k():
    values = resolved("--config=configs/eurosat.yaml")
    assert values["model.backbone"] == "resnet50.tv_in1k" and values["model.pretrained"] and values["ood.sweep_k"]


@pytest.mark.parametrize(
    ("flags", "is_pretrained"),
    [
        ([], False),
        ([QUICK], True),
        ([QUICK, "--model.pretrained=false"], False),
        (["--model.backbone=resnet18"], False),
        (["--model.backbone=test_vit", "--model.weights={shared}/filter.safetensors"], True),
    ],
)
def test_supcon_starts_from_scratch_unless_it_is_quick_or_given_weights(shared, flags, is_pretrained):
    assert resolved(*SUPCON, *(flag.format(shared=shared) for flag in flags))["model.pretrained"] == is_pretrained


def test_an_insure_run_from_before_the_masks_correction_goes_on_as_it_began():
    command = Command("fit", split_flags(["--config=configs/pacs.yaml"]))
    now = command.settings()
    earlier = Settings(now.text.replace("    average_mask: false\n", ""))
    assert now.identifying != earlier.identifying
    command.continue_as(earlier)
    assert command.config.model.init_args.average_mask is True and command.settings().values == earlier.values


def test_the_quick_teacher_shares_the_quick_filters_cache():
    values = resolved("--config=configs/eurosat.yaml", "--config=configs/method/tgt.yaml", QUICK)
    assert values["model.teacher_image_size"] == values["ood.filter_image_size"] == 112
    assert values["model.teacher"] == values["ood.filter_model"] and values["model.lr"] == 1e-3


@pytest.mark.parametrize(("flags", "length"), [([], (-1, 120)), (["--trainer.max_epochs=3"], (3, -1))])
def test_quick_lora_is_the_whole_recipe_at_the_filters_size(flags, length):
    values = resolved("--config=configs/eurosat.yaml", "--config=configs/method/lora.yaml", QUICK, *flags)
    assert values["data.image_size"] == values["ood.filter_image_size"] == 112
    assert values["model.backbone"] == values["ood.filter_model"] and values["model.lr"] == 1e-3
    assert (values["trainer.max_epochs"], values["trainer.max_steps"]) == length
    assert {"layered", "layered@tuned"} <= set(values["ood.detectors"])


def test_openoods_lists_choose_the_out_of_domain_images():
    write_noise(Path("data/images_classic/tin/val"), 6)
    values = resolved("--config=configs/eurosat.yaml", "--config=configs/openood_lists.yaml")
    folders = {name: values[f"ood.folders.{name}"] for name in ("tin", "tin_tuning", "mnist", "svhn")}
    chosen = {"tin": [0, 2, 5], "tin_tuning": [1], "mnist": [9]}
    for name, numbers in chosen.items():
        Path(folders[name]).parent.mkdir(parents=True, exist_ok=True)
        Path(folders[name]).write_text("".join(f"tin/val/{number:03}.png -1\n" for number in numbers))
    settings = EvaluationSettings(folders=folders)
    for name in ("tin", "tin_tuning"):
        assert [int(Path(file).stem) for file in settings.load_outside(name).names] == chosen[name]
    with pytest.raises(DfcError, match=r"No image of .*test_mnist.txt, such as tin/val/009.png"):
        settings.load_outside("mnist")
    with pytest.raises(DfcError, match=r"test_svhn.txt does not exist"):
        settings.load_outside("svhn")
