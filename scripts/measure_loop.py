"""Auditing, discovery, updating and drift on real images. Prints means over three draws, in percent, as Markdown.

usage: python scripts/measure_loop.py {audit,discover,update,drift} FOLDER...

Each folder of classes is sampled to 2,400 images, which DINOv2 reads at 112 px. Guards are fitted on those features, so
that the network runs once. The planted junk comes from DFC_DATA, and `audit` needs cleanlab, to compare with.
"""

import logging
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageFilter

import dfc
from dfc.data.pixels.preprocessing import shows_whole
from dfc.data.readers.user_data import read_user_data
from dfc.data.sources.ood_sets import load_ood_set
from dfc.features.encoder import DomainEncoder, Encoders
from dfc.features.indexed import read_features
from dfc.features.sets import ImageSet
from dfc.features.streaming import stream_features
from dfc.networks import dinov2
from dfc.ood import Features

IMAGES, SIZE, SEEDS = 2400, 112, range(3)
JUNK = ("tin", "texture", "cifar100")
CPU = torch.device("cpu")
Figures = dict[str, float]


class Dataset:
    def __init__(self, folder: Path) -> None:
        found = read_user_data(folder).sample(IMAGES)
        self.images, self.labels, self.classes = found.images, found.labels, found.classes
        self.is_whole = shows_whole(self.images.sizes, None)
        self.encoders = Encoders(domain=DomainEncoder.pretrained(dinov2.NAME, SIZE, whole=self.is_whole))
        self.features = self.read(self.images).space("layers")

    def read(self, images: object) -> Features:
        return read_features(self.encoders, ImageSet.of("the sample", images), CPU)

    def encode(self, pictures: Iterator[Image.Image]) -> torch.Tensor:
        return torch.cat([batch.space("layers") for _, batch in stream_features(self.encoders, pictures, CPU)])

    def guard_without(self, seed: int, count: int) -> tuple[dfc.Guard, np.ndarray, list[np.ndarray]]:
        """A guard on three quarters of the known images, the rows of the others, and those of `count` new classes."""
        random = np.random.RandomState(seed)
        new = random.permutation(self.classes)[:count]
        known = random.permutation(np.flatnonzero(~np.isin(self.labels, new)))
        given, later = np.split(known, [len(known) * 3 // 4])
        guard = dfc.Guard.fit_features(self.features[given], self.labels[given], seed=seed)
        return guard, later, [random.permutation(np.flatnonzero(self.labels == name)) for name in new]


def audit(data: Dataset) -> Iterator[Figures]:
    from cleanlab.outlier import OutOfDistribution
    from cleanlab.rank import get_label_quality_scores
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_predict
    from sklearn.preprocessing import scale

    junk = [images.path(row) for images in (load_ood_set(name, 300) for name in JUNK) for row in range(len(images))]
    for seed in SEEDS:
        random = np.random.RandomState(seed)
        rows = random.permutation(len(data.labels))[:1200]
        table = pd.DataFrame({"path": [str(data.images.path(row)) for row in rows], "label": data.labels[rows]})
        figures = {"listed when clean": audited(data, table)[0]["issue"].isin(["wrong_label", "foreign"]).sum() / 1200}
        table.loc[:59, "label"] = [random.choice(sorted({*data.classes} - {own})) for own in table["label"][:60]]
        table.loc[60:83, "path"] = list(map(str, random.choice(junk, 24, replace=False)))
        planted = {"wrong_label": set(table["path"][:60]), "foreign": set(table["path"][60:84])}
        findings, features, labels = audited(data, table)
        for issue, truth in planted.items():
            hits = findings.query("issue == @issue")["path"].isin(truth)
            figures |= {f"{issue}: top": hits[: len(truth)].sum() / len(truth), f"{issue}: precision": hits.mean()}
            figures[f"{issue}: recall"] = hits.sum() / len(truth)
            for space in ("layers", "domain"):
                points = features.space(space).numpy()
                if issue == "foreign":
                    quality = OutOfDistribution().fit_score(features=points, verbose=False)
                else:
                    model = LogisticRegression(max_iter=200)
                    chances = cross_val_predict(model, scale(points), labels, cv=5, method="predict_proba")
                    quality = get_label_quality_scores(labels, chances)
                worst = features.samples[quality.argsort()[: len(truth)]]
                figures[f"{issue}: cleanlab on {space}"] = np.isin(worst, list(truth)).mean()
        yield figures


def audited(data: Dataset, table: pd.DataFrame) -> tuple[pd.DataFrame, Features, np.ndarray]:
    with tempfile.TemporaryDirectory() as scratch:
        table.to_csv(listing := Path(scratch, "labels.csv"), index=False)
        found = read_user_data(listing)
        findings = dfc.audit(listing, filter_image_size=SIZE, whole_images=data.is_whole, device=CPU)
    return findings, data.read(found.images), np.unique(found.labels, return_inverse=True)[1]


def discover(data: Dataset) -> Iterator[Figures]:
    for seed in SEEDS:
        guard, later, (new,) = data.guard_without(seed, 1)
        figures = {}
        for share, count in (("30%", 90), ("10%", 30)):
            found = guard.discover(data.features[np.r_[new[:count], later[: 300 - count]]])
            is_found = found["verdict"] != "known"
            figures[f"found at {share}"] = is_found[:count].mean()
            figures[f"false at {share}"] = is_found[count:].sum() / max(1, is_found.sum())
            if count == 90:
                figures["in its largest group"] = (found["group"][:count] == 1).sum() / max(1, is_found[:count].sum())
                figures["caught singly"] = np.mean([one.is_alarm for one in guard(data.features[new[:count]])])
        one_class = later[data.labels[later] == data.labels[later[0]]]
        for name, rows in (("none", later[:300]), ("one known class", one_class)):
            figures[f"any in {name}"] = (guard.discover(data.features[rows])["verdict"] != "known").any()
        yield figures


def update(data: Dataset) -> Iterator[Figures]:
    for seed in SEEDS:
        before, later, (new, unknown) = data.guard_without(seed, 2)
        after = before.update(data.features[new[:30]], data.labels[new[:30]])
        verdicts = pd.DataFrame(after(data.features[new[30:]]))
        is_right, is_known = verdicts["label"] == data.labels[new[0]], verdicts["verdict"] == "known"
        figures = {"new: right": is_right.mean(), "and known": (is_right & is_known).mean()}
        figures["its false alarms"] = 1 - is_known.mean()
        for name, guard in (("before", before), ("after", after)):
            old = pd.DataFrame(guard(data.features[later]))
            figures[f"old: right {name}"] = (old["label"] == data.labels[later]).mean()
            figures[f"false alarms {name}"] = (old["verdict"] != "known").mean()
            figures[f"another caught {name}"] = np.mean([one.is_alarm for one in guard(data.features[unknown])])
        yield figures


def drift(data: Dataset) -> Iterator[Figures]:
    """The blurred images and the bursts are of the same 200 later images in every draw.

    A burst starts with the image itself: noise on every frame would be a true shift.
    """
    random = np.random.RandomState(0)
    later, others = np.split(random.permutation(len(data.labels)), [200])
    blurred = {radius: data.encode(blur(data.images.open(row), radius) for row in later) for radius in (0.5, 1)}
    frames = data.encode(shaken(data.images.open(row), random) for row in later[:60] for _ in range(5))
    bursts = torch.cat([data.features[later[:60], None], frames.unflatten(0, (60, 5))], dim=1)
    junk = data.read(load_ood_set(JUNK[0], 300)).space("layers")

    for seed in SEEDS:
        random = np.random.RandomState(seed)
        given, fresh = np.split(random.permutation(others), [1000])
        guard = dfc.Guard.fit_features(data.features[given], data.labels[given], seed=seed)
        clean, rows = data.features[fresh], random.permutation(200)

        def watched(*parts: torch.Tensor, guard: dfc.Guard = guard) -> object:
            monitor = guard.monitor()
            monitor(torch.cat(parts))
            return monitor

        figures = {}
        for radius, features in blurred.items():
            figures[f"blur {radius}: batch of 50"] = watched(features[rows[:50]]).has_shifted
            delay = (watched(clean[:500], features[rows]).drift_at or np.nan) - 500
            figures |= {f"blur {radius}: stream": delay > 0, f"blur {radius}: images until then": delay / 100}
        by_class = clean[np.argsort(data.labels[fresh], kind="stable")]
        mixed = torch.cat([clean[:160], junk[rows[:40]]])[random.permutation(200)]
        for name, stream in (("clean", clean), ("sorted by class", by_class), ("a fifth junk", mixed)):
            monitor = watched(stream)
            figures[f"{name}: shift or drift"] = monitor.has_shifted or monitor.drift_at is not None
        monitor = watched(bursts[random.permutation(60)[:40]].flatten(0, 1))
        figures["bursts: shift or drift"] = monitor.has_shifted or monitor.drift_at is not None
        figures["bursts: too many alarms"] = ": more than chance" in monitor.summary
        figures["bursts: scenes of 40"] = monitor.scenes / 100
        yield figures


def blur(image: Image.Image, radius: float) -> Image.Image:
    """`radius` is in the image's pixels, or in the network's if those are larger."""
    return image.filter(ImageFilter.GaussianBlur(radius * max(1, min(image.size) / SIZE)))


def shaken(image: Image.Image, random: np.random.RandomState) -> Image.Image:
    """Moved by up to 2% of its width, with faint sensor noise."""
    right, down = np.round(random.uniform(0, 0.02, 2) * image.size).astype(int)
    pixels = np.pad(np.asarray(image), [(down, 0), (right, 0), (0, 0)], mode="reflect")[: image.height, : image.width]
    return Image.fromarray((pixels + random.normal(0, 1, pixels.shape)).round().clip(0, 255).astype(np.uint8))


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    measure = {job.__name__: job for job in (audit, discover, update, drift)}[sys.argv[1]]
    columns = {Path(folder).name: pd.DataFrame(measure(Dataset(Path(folder)))).mean() for folder in sys.argv[2:]}
    means = 100 * pd.DataFrame(columns)
    means["Mean"] = means.mean(axis=1)
    print("| |", " | ".join(means.columns), "|")
    for name, figures in means.iterrows():
        print(f"| {name} |", " | ".join(f"{figure:.1f}" for figure in figures), "|")
