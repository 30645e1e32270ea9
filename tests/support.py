"""Tiny images and tiny runs, through the real entry point."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image

from dfc.cli.main import main

SIDE = 32
COLOURS = np.array([[200, 40, 40], [40, 200, 40], [40, 40, 200], [200, 200, 40], [40, 200, 200], [120, 120, 120]])
COMMAND = [sys.executable, "-m", "dfc"]
# Another batch or instruction set sums in another order. A squared distance is a difference of float32 sums, which
# can cancel 8 of their 24 bits, and a score magnifies it by the 64 steps between quantiles, which takes 6 more.
SCORE_TOLERANCE = 2**14 * float(np.finfo(np.float32).eps)


def approx_scores(expected):
    """For scores of the same images by the same float32 network."""
    return pytest.approx(expected, rel=SCORE_TOLERANCE, abs=SCORE_TOLERANCE)


def picture(label, random, tint=0):
    """A noisy square of the class's colour, whose size also tells the class."""
    pixels = random.normal(60 + tint, 12, (SIDE, SIDE, 3))
    # Always in one place: the images in each of several places would be frames of one subject.
    pixels[2 : 14 + 3 * label, 2 : 14 + 3 * label] += COLOURS[label] - 60
    return pixels.clip(0, 255).astype(np.uint8)


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(pixels) if isinstance(pixels, np.ndarray) else pixels).save(path, **options)
    return path


def write_classes(root, classes=3, each=12, seed=0, tint=0, names=None, suffix="png"):
    random = np.random.default_rng(seed)
    for label, name in enumerate(names or [f"class{label}" for label in range(classes)]):
        for number in range(each):
            save(Path(root) / name / f"{number:03}.{suffix}", picture(label, random, tint))
    return Path(root)


def deepened(file):
    """An 8-bit picture as five 12-bit bands, of which 4, 3 and 2 are its red, green and blue."""
    rgb = np.rint(np.asarray(Image.open(file)) * (4095 / 255)).astype(np.uint16)
    return np.dstack([rgb[::-1, :, 0], rgb[..., ::-1], rgb[:, ::-1, 1]])


def write_deep(source, target, scale=1):
    for file in source.rglob("*.png"):
        path = (target / file.relative_to(source)).with_suffix(".tif")
        path.parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(path, deepened(file) // scale, photometric="minisblack", planarconfig="contig")
    return target


def write_noise(root, count, seed=0):
    random = np.random.default_rng(seed)
    for number in range(count):
        blocks = Image.fromarray(random.integers(0, 256, (4, 4, 3), dtype=np.uint8))
        save(root / f"{number:03}.png", blocks.resize((40, 36), Image.Resampling.NEAREST))
    return root


def blobs(random, sizes, apart, noise=1.0, width=16):
    """Rows and labels. The classes are all equally far apart, so that one left out stands for an unknown one."""
    labels = np.repeat(np.arange(len(sizes)), sizes)
    noise = np.broadcast_to(noise, len(sizes))[labels, None]
    return apart * np.eye(width)[labels] + noise * random.normal(size=(len(labels), width)), labels


def alarms(guard, images):
    return np.mean([verdict.is_alarm for verdict in guard(images)])


def dfc(*arguments):
    assert main(list(map(str, arguments))) == 0


def record(run):
    return json.loads((run / "run.json").read_text())


def table(run, name):
    return pd.read_parquet(run / "scores.parquet") if name == "scores" else pd.read_csv(run / f"{name}.csv")


def slurm_variables(tasks, started=None):
    """What SLURM 22.05 sets in a batch script or, with the tasks `started` by node, in the first task of an srun."""
    job = {"SLURM_JOB_ID": "1", "SLURM_JOB_NAME": "fit", "SLURM_NTASKS": str(tasks)}
    step = {"SLURM_STEP_NUM_TASKS": str(tasks), "SLURM_STEP_TASKS_PER_NODE": started} if started else {}
    return job | step | dict.fromkeys(["SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"], "0")


def wait_for(condition, seconds=120, every=0.01):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(every)


class Program:
    def __init__(self, shared):
        self.shared = shared
        self.filter = {
            "filter_model": "test_vit",
            "filter_weights": str(shared / "filter.safetensors"),
            "filter_image_size": SIDE,
        }
        self.teacher = ["--model.teacher=test_vit", f"--model.teacher_weights={shared / 'filter.safetensors'}"]
        self.teacher.append(f"--model.teacher_image_size={SIDE}")

    def flags(self, *extra, dataset="folder", method=None):
        """A second of training for a tiny network. Later flags win."""
        folders = {name: str(self.shared / name) for name in ("noise", "tuning")}
        own = {
            "folder": [f"--data.path={self.shared / 'shapes'}", "--data.held_out_classes=[class4]"],
            "domain_folder": [f"--data.path={self.shared / 'domains'}", "--data.steps_per_epoch=3"],
        }
        return [
            f"--config=configs/{dataset}.yaml",
            *([f"--config=configs/method/{method}.yaml"] if method else []),
            *own.get(dataset, []),
            *("--model.backbone=test_resnet", "--model.pretrained=false", "--model.optimizer=adam", "--model.lr=0.01"),
            *("--model.warmup_epochs=0", f"--data.image_size={SIDE}", "--data.batch_size=16"),
            *("--trainer.max_epochs=1", "--trainer.max_steps=-1", "--trainer.accelerator=cpu"),
            *("--trainer.enable_progress_bar=false", "--wandb.enabled=false"),
            *(f"--ood.{name}={value}" for name, value in self.filter.items()),
            *(self.teacher if method == "tgt" else []),
            *("--ood.k=5", "--ood.sets=[]", f"--ood.folders={json.dumps(folders)}", "--ood.tuning_set=tuning"),
            *map(str, extra),
        ]

    def fit(self, *extra, **choices):
        return self._new_run("fit", *self.flags(*extra, **choices))

    def test(self, run, *extra):
        checkpoint = run / "checkpoints" / "best.ckpt"
        return self._new_run("test", f"--ckpt_path={checkpoint}", *extra)

    def _new_run(self, *arguments):
        before = set(Path("runs").glob("*"))
        dfc(*arguments)
        (run,) = set(Path("runs").glob("*")) - before
        assert record(run)["finished"]
        return run.absolute()
