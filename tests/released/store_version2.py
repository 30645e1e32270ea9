"""Writes the guards of format version 2, and an export, for later releases to open.

usage: PYTHONPATH=RELEASE_CHECKOUT:tests/released python tests/released/store_version2.py tests/released/version2
"""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
from PIL import Image

ORIGIN = Path("/tmp/dfc-release")  # these guards name the folder of their training images
VERSION_1 = Path(__file__).absolute().with_name("version1")
FILTER = {"filter_model": "speck_vit", "filter_weights": str(VERSION_1 / "filter.safetensors"), "filter_image_size": 16}
GUARDS = ("plain", "taught", "per_class", "rows", "int8")


def pictures(labels, seed):
    images = np.random.default_rng(seed).normal(70, 12, (len(labels), 8, 8, 3))
    for image, label in zip(images, labels, strict=True):
        image[1 : 4 + label, 1:6, label % 3] += 130
    return images.clip(0, 255).astype(np.uint8)


def rows(labels, seed):
    return 5 * np.eye(8)[labels] + np.random.default_rng(seed).normal(size=(len(labels), 8))


def write_images(folder, labels, seed):
    for number, (pixels, label) in enumerate(zip(pictures(labels, seed), labels, strict=True)):
        Path(folder, f"c{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(Path(folder, f"c{label}", f"{number:03}.png"))
    return folder


def write_training_images():
    return write_images("images", np.arange(180) % 3, seed=0)


def verdicts(name, guard):
    """On new inputs: of the three first classes, of the taught one, and of no class."""
    labels = np.arange(24) % 4
    if name == "rows":
        given = np.r_[rows(labels, seed=9), -rows(labels[:4], seed=8)]
    else:
        given = [*pictures(labels, seed=9), *(255 - pictures(labels[:4], seed=8))]
    return [[v.verdict, v.label, v.score, v.p_value] for v in guard(given)]


def write_guards():
    from dfc import ExportedGuard, Guard

    images, labels = write_training_images(), np.arange(180) % 3
    Guard.fit(images, **FILTER).save("plain")
    Guard.load("plain").update(write_images("new", [3] * 25, seed=1)).save("taught")
    Guard.fit(images, false_alarm_rate=0.1, per_class=True, **FILTER).save("per_class")
    Guard.fit_features(rows(labels, seed=0), labels).save("rows")
    Guard.fit(images, speed="fast", **FILTER).save("int8")
    Guard.load("taught").export("guard.onnx")
    answers = {name: verdicts(name, Guard.load(name)) for name in GUARDS}
    Path("verdicts.json").write_text(json.dumps(answers | {"onnx": verdicts("onnx", ExportedGuard("guard.onnx"))}))


if __name__ == "__main__":
    import networks  # noqa: F401

    out = Path(sys.argv[1]).absolute()
    ORIGIN.mkdir()
    os.chdir(ORIGIN)
    os.environ["DFC_CACHE"] = "cache"
    write_guards()
    shutil.copytree(ORIGIN, out, ignore=shutil.ignore_patterns("cache", "images", "new"))
    shutil.rmtree(ORIGIN)
