"""Every kind of guard, and untidy sources of rows or images to fit them on, through the public calls."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from dfc import Guard
from tests.released import networks

RATE = 0.1  # so that small sets show it sharply
NEW_CLASS = 3  # no guard is fitted on it
FILTER = {
    "filter_model": "speck_vit",
    "filter_weights": str(Path(networks.__file__).with_name("version1") / "filter.safetensors"),
    "filter_image_size": 16,
    "device": "cpu",
}


@dataclass(frozen=True)
class Source:
    """`make(random, labels)` gives rows or images, and `foreign(random, count)` those of another domain."""

    make: Callable
    foreign: Callable
    sizes: tuple[int, ...] = (80, 80, 80)
    apart: float = 1.0  # at 0, the classes cannot be told from each other

    def draw(self, random, sizes=None):
        labels = np.repeat(np.arange(len(sizes or self.sizes)), sizes or self.sizes)
        return self.make(random, labels, self.apart), labels


def clean_rows(random, labels, apart, spread=1):
    return 7 * apart * np.eye(16)[labels] + spread * random.normal(size=(len(labels), 16))


def heavy_tailed_rows(random, labels, apart):
    """Student's t with four degrees of freedom."""
    return clean_rows(random, labels, apart, np.sqrt(4 / random.chisquare(4, (len(labels), 1))))


def clean_images(random, labels, apart):
    images = random.normal(70, 20, (len(labels), 8, 8, 3))
    for image, label in zip(images, labels, strict=True):
        image[1:6, 1:6] += 130 * apart * np.array([[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0]])[label]
    return images.clip(0, 255).astype(np.uint8)


def a_quarter(change):
    def make(random, labels, apart):
        images = clean_images(random, labels, apart)
        return np.where(random.random((len(labels), 1, 1, 1)) < 0.25, change(images), images)

    return make


def foreign_images(random, count):
    """Bright stripes."""
    return random.integers(190, 256, (count, 8, 1, 3), dtype=np.uint8).repeat(8, axis=2)


ROWS = Source(clean_rows, lambda random, count: random.normal(0, 5, (count, 16)))
IMAGES = Source(clean_images, foreign_images)
OF_ROWS = {
    "clean": ROWS,
    "heavy tails": replace(ROWS, make=heavy_tailed_rows),
    "uneven": replace(ROWS, sizes=(180, 14, 46)),
}
OF_IMAGES = {
    "clean": IMAGES,
    "dark": replace(IMAGES, make=a_quarter(lambda images: images // 16)),
    "two colours": replace(IMAGES, make=a_quarter(lambda images: (images > 90) * np.uint8(255))),
    "uneven": replace(IMAGES, sizes=(180, 14, 46)),
}


def _given(data, labels):
    """The arguments that stand for labelled rows or images."""
    if data.ndim == 2:
        return data, labels
    np.savez(file := f"{hash(data.tobytes())}.npz", train_images=data, train_labels=labels[:, None])
    return (file,)


def plain(data, labels, seed, **options):
    options |= {"false_alarm_rate": RATE, "seed": seed}
    if data.ndim == 2:
        return Guard.fit_features(data, labels, **options)
    return Guard.fit(*_given(data, labels), **FILTER, **options)


def one_class(data, labels, seed, **options):
    return plain(data, np.zeros_like(labels), seed, **options)


def per_class(data, labels, seed, **options):
    return plain(data, labels, seed, per_class=True, **options)


def taught(data, labels, seed, **options):
    is_first = labels != 1
    return plain(data[is_first], labels[is_first], seed, **options).update(
        *_given(data[~is_first], labels[~is_first]), **options
    )


def calibrated(data, labels, seed, **options):
    """The last image, which may be a stray, is among those that it is calibrated on."""
    is_later = np.arange(len(labels))[::-1] % 3 == 0
    return plain(data[~is_later], labels[~is_later], seed, **options).calibrate(data[is_later], **options)


def moved(data, labels, seed, **options):
    """It is fitted on other subjects, at another site. The stray, if there is one, comes at the new site."""
    elsewhere, random = data[:-1].copy(), np.random.default_rng(seed)
    for label in np.unique(labels):
        elsewhere[labels[:-1] == label] = random.permuted(elsewhere[labels[:-1] == label], axis=0)
    guard = plain(elsewhere + 2 if data.ndim == 2 else data[:-1, ::-1, ::-1], labels[:-1], seed, **options)
    return guard.calibrate(*_given(data, labels), **options)


def rejecting(data, labels, seed, **options):
    """The rejects are blends of two images, which lie among the classes."""
    pairs = data[np.random.default_rng(seed).integers(len(data) - 1, size=(2, 8))]
    return plain(data, labels, seed, **options).update(reject=pairs.mean(axis=0).astype(data.dtype))


def tuned(data, labels, seed, **options):
    return plain(data, labels, seed, tune=True, **options)


def around_a_classifier(data, labels, seed, **options):
    head = torch.nn.Linear(3, 3)
    head.weight.data, head.bias.data = 5 * torch.eye(3), torch.zeros(3)
    by_colour = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), head)
    return plain(data, labels, seed, classifier=by_colour, image_size=8, images_are_unseen=True, **options)


ON_ANYTHING = (plain, one_class, per_class, taught, calibrated, moved, rejecting)
ON_IMAGES = (*ON_ANYTHING, tuned, around_a_classifier)
