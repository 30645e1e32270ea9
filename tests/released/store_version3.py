"""Writes the guards of format version 3, and an export of version 2, for later releases to open.

usage: PYTHONPATH=RELEASE_CHECKOUT:tests/released python tests/released/store_version3.py tests/released/version3
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

VERSION_1 = Path(__file__).absolute().with_name("version1")
FILTER = {"filter_model": "speck_vit", "filter_weights": str(VERSION_1 / "filter.safetensors"), "filter_image_size": 16}
GUARDS = ("plain", "small_class", "tuned", "deep")


def pictures(labels, seed):
    images = np.random.default_rng(seed).normal(70, 12, (len(labels), 8, 8, 3))
    for image, label in zip(images, labels, strict=True):
        image[1 : 4 + label, 1:6, label % 3] += 130
    return images.clip(0, 255).astype(np.uint8)


def deepened(images):
    """In grey, at 12 bits."""
    return (images.mean(axis=-1) * 16).astype(np.uint16)


def write_images(folder, images, labels):
    for number, (pixels, label) in enumerate(zip(images, labels, strict=True)):
        Path(folder, f"c{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(Path(folder, f"c{label}", f"{number:03}.png"))
    return folder


def verdicts(name, guard):
    """On new images of four classes and of none, on a black frame, and on a mask of two colours."""
    labels = np.arange(40) % 4
    known = pictures(labels, seed=9)
    given = np.r_[known, 255 - pictures(labels[:4], seed=8), 0 * known[:1], (known[:1] > 150) * np.uint8(255)]
    judged = guard(list(deepened(given) if name == "deep" else given))
    return [[v.verdict, v.label, v.reason, v.score, v.p_value] for v in judged]


def write_guards():
    from dfc import ExportedGuard, Guard

    labels, uneven = np.arange(180) % 3, np.r_[np.arange(180) % 3, [3] * 12]
    images = write_images("images", pictures(labels, seed=0), labels)
    Guard.fit(images, **FILTER).save("plain")
    Guard.fit(write_images("uneven", pictures(uneven, seed=0), uneven), **FILTER).save("small_class")
    Guard.fit(images, tune=True, **FILTER).save("tuned")
    Guard.fit(write_images("deep_images", deepened(pictures(labels, seed=0)), labels), **FILTER).save("deep")
    assert Guard.load("tuned").state.is_tuned
    Guard.load("small_class").export("guard.onnx")
    answers = {name: verdicts(name, Guard.load(name)) for name in GUARDS}
    Path("verdicts.json").write_text(json.dumps(answers | {"onnx": verdicts("onnx", ExportedGuard("guard.onnx"))}))


if __name__ == "__main__":
    import networks  # noqa: F401

    out = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["DFC_CACHE"] = "cache"
        write_guards()
        shutil.copytree(scratch, out, ignore=shutil.ignore_patterns("cache", "*images", "uneven"))
