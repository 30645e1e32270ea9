"""Writes what a release stores, for later releases to open.

usage: PYTHONPATH=RELEASE_CHECKOUT:tests/released python tests/released/store.py tests/released/version1
"""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import timm
import torch
from safetensors.torch import save_file

ORIGIN = Path("/tmp/dfc-release")  # configs hold absolute paths, which the tests replace
FILTER = {"filter_model": "speck_vit", "filter_weights": "filter.safetensors", "filter_image_size": 16}
FLAGS = [
    *("--config=configs/folder.yaml", "--data.path=images.npz", "--data.held_out_classes=['3']"),
    *("--data.image_size=16", "--data.batch_size=32", "--model.backbone=speck_resnet", "--model.pretrained=false"),
    *("--model.optimizer=adam", "--model.lr=0.02", "--trainer.max_epochs=3", "--trainer.accelerator=cpu"),
    *("--trainer.enable_progress_bar=false", "--wandb.enabled=false", "--ood.k=5", "--ood.sets=[sklearn_digits]"),
    *("--ood.tuning_set=sklearn_flower", "--ood.max_images=20", *(f"--ood.{k}={v}" for k, v in FILTER.items())),
]


def verdicts(guard):
    images = np.load("images.npz")["train_images"][:12]
    return [[v.verdict, v.label, v.score, v.p_value] for v in guard([*images, *(255 - images[:4])])]


def write_inputs():
    random, labels = np.random.default_rng(0), np.arange(280) % 4
    images = random.normal(70, 12, (280, 8, 8, 3))
    for image, label in zip(images, labels, strict=True):
        image[1 : 4 + label, 1:6, label % 3] += 130
    np.savez_compressed("images.npz", train_images=images.clip(0, 255).astype(np.uint8), train_labels=labels)
    torch.manual_seed(0)
    # At timm's small initial weights all images have almost one feature, and rounding would decide the scores.
    state = timm.create_model("speck_vit", num_classes=0).state_dict()
    save_file({name: 20 * value if value.ndim > 1 else value for name, value in state.items()}, "filter.safetensors")


def write_runs():
    from dfc import Guard
    from dfc.cli.main import main
    from dfc.models import CrossEntropyModule

    def break_in_second_epoch(module):
        if module.current_epoch == 1:
            raise OSError("broken on purpose")

    assert main(["fit", *FLAGS, "--run_name=finished"]) == 0
    CrossEntropyModule.on_train_epoch_start = break_in_second_epoch
    assert main(["fit", *FLAGS, "--run_name=broken"]) == 1
    Guard.fit("images.npz", **FILTER).save("guard")
    answers = {name: verdicts(Guard.load(name)) for name in ("guard", "runs/finished")}
    Path("verdicts.json").write_text(json.dumps(answers))


if __name__ == "__main__":
    import networks  # noqa: F401

    out = Path(sys.argv[1]).absolute()
    ORIGIN.mkdir()
    os.chdir(ORIGIN)
    os.environ["DFC_CACHE"] = "cache"
    write_inputs()
    write_runs()
    shutil.copytree(ORIGIN, out, ignore=shutil.ignore_patterns("cache", ".lock"))
    shutil.rmtree(ORIGIN)
