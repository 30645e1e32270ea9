"""What landmarks cost `layered` against the exact solve, on EuroSAT. DINOv2 reads 56 px, so that this takes minutes."""

from collections.abc import Iterator

import numpy as np
import torch

from benchmarks.measure import DEVICE, Line
from dfc.data.sources.catalogue import DATASETS
from dfc.data.splits.stratified import choose_held_out, split_collection
from dfc.features.encoder import DomainEncoder
from dfc.features.indexed import encode
from dfc.features.sets import ImageSet
from dfc.networks import dinov2
from dfc.ood.detectors.layered import Layered
from dfc.ood.features import Features
from dfc.ood.kernel import MOST_LANDMARKS
from dfc.ood.metrics import fpr95

_IMAGES, _DRAWS = 18_000, 3


def landmarks() -> Iterator[Line]:
    tiles = DATASETS["eurosat"].load().sample(_IMAGES)
    layers = encode(DomainEncoder.pretrained(dinov2.NAME, 56), ImageSet.of("tiles", tiles.images), DEVICE)["layers"]
    figures, sizes = [], []
    for seed in range(_DRAWS):
        splits = split_collection(tiles, seed, choose_held_out(tiles.classes, seed, 1 / 3))
        whole = Features(layers, labels=torch.from_numpy(splits.labels))
        train, val, test, unknown = (whole[splits.indices(part)] for part in ("train", "val", "test", "adjacent"))
        sizes.append(len(train))
        for detector in (Layered(), Layered(most_landmarks=len(train))):
            detector.fit(train, val)
            figures.append(100 * fpr95(detector(test).numpy(), detector(unknown).numpy()))
    approximate, exact = np.reshape(figures, (_DRAWS, 2)).mean(axis=0)
    detail = f"{approximate:.1f} against {exact:.1f}; {MOST_LANDMARKS:,} landmarks among {np.mean(sizes):,.0f} images"
    yield Line("In-domain FPR@95 with landmarks, over the exact solve", approximate / exact, "", detail)
