"""Rebuild the demo's sample from Debian's package: `apt-get install dataset-fashion-mnist`, then run this."""

from pathlib import Path

import numpy as np

from dfc.data.readers.arrays import read_idx
from dfc.data.sources.demo import SAMPLE_FILE

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
IMAGES_PER_CLASS = 250


def main() -> None:
    images = read_idx(DEBIAN_FOLDER / "train-images-idx3-ubyte.gz")
    labels = read_idx(DEBIAN_FOLDER / "train-labels-idx1-ubyte.gz")
    chosen = np.sort(np.concatenate([np.flatnonzero(labels == label)[:IMAGES_PER_CLASS] for label in range(10)]))
    np.savez_compressed(SAMPLE_FILE, images=images[chosen], labels=labels[chosen])


if __name__ == "__main__":
    main()
