"""The same EuroSAT tiles as 8-bit PNGs, 12-bit PNGs and 13-band GeoTIFFs: a run and a fitted guard of each, exported.

No `value_range` is given. Run it as `python -m benchmarks.pixel_types`, with EuroSAT and cifar10 in DFC_DATA.
Name any of `run`, `fast` and `fast_ungrouped` to measure only those guards.
"""

import contextlib
import io
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

import dfc
from dfc.cli.main import main
from dfc.data.sources.catalogue import DATASETS
from dfc.data.sources.ood_sets import load_ood_set

_UNKNOWN = ("Highway", "Pasture")
_FITTED, _TESTED, _FOREIGN = 100, 50, 50  # the first two for each class
_REFLECTANCE = 2750  # the value that EuroSAT's RGB edition shows as white
_BANDS = {"8-bit PNG": None, "12-bit PNG": None, "13-band GeoTIFF": [4, 3, 2]}
_GEO_TAGS = [(33550, "d", 3, (10.0, 10.0, 0.0)), (33922, "d", 6, (0.0, 0.0, 0.0, 5e5, 5e6, 0.0))]


def _tiles() -> Iterator[tuple[str, Image.Image]]:
    whole = DATASETS["eurosat"].load()
    for label in whole.classes:
        rows = np.random.default_rng(0).permutation(np.flatnonzero(whole.labels == label))
        tested = {"unknown": 2 * _TESTED} if label in _UNKNOWN else {"fit": _FITTED, "known": _TESTED}
        for row, part in zip(rows, np.repeat(list(tested), list(tested.values())), strict=False):
            yield f"{part}/{label}/{row}", whole.images.open(row)
    foreign = load_ood_set("cifar10", _FOREIGN)
    for row in range(len(foreign)):
        yield f"foreign/cifar10/{row}", foreign.open(row)


def _write(form: str, path: Path, image: Image.Image, random: np.random.Generator) -> None:
    """Deep values are spread within each 8-bit step, as a sensor's would be."""
    import imagecodecs

    path.parent.mkdir(parents=True, exist_ok=True)
    shares = ((np.asarray(image) + random.uniform(-0.5, 0.5, (*image.size[::-1], 3))) / 255).clip(0, 1)
    if form == "8-bit PNG":
        image.save(path.with_suffix(".png"))
    elif form == "12-bit PNG":
        path.with_suffix(".png").write_bytes(imagecodecs.png_encode(np.rint(shares * 4095).astype(np.uint16)))
    else:
        bands = random.integers(0, 10_000, (13, *shares.shape[:2]), dtype=np.uint16)
        bands[[3, 2, 1]] = np.rint(shares * _REFLECTANCE).transpose(2, 0, 1)
        layout = {"photometric": "minisblack", "planarconfig": "separate", "extratags": _GEO_TAGS}
        tifffile.imwrite(path.with_suffix(".tif"), bands, **layout)  # type: ignore[arg-type]


def _train(bands: list[int] | None) -> dfc.Guard:
    flags = ["--config=configs/folder.yaml", "--config=configs/quick.yaml", "--data.path=fit", "--run_name=run"]
    flags += ["--ood.sets=[]", "--ood.tuning_set=null", "--ood.every_n_epochs=0", "--wandb.enabled=false"]
    with contextlib.redirect_stdout(io.StringIO()):
        if main(["fit", *flags, *([f"--data.bands={bands}"] if bands else [])]):
            raise RuntimeError("The run failed.")
    return dfc.Guard.load("runs/run")


def _measure(guard: dfc.Guard) -> list[float]:
    guard.export("guard.onnx")
    known, *others = map(dfc.ExportedGuard("guard.onnx", threads=1), ("known", "unknown", "foreign"))
    assert all(one.verdict != "unreadable" for verdicts in (known, *others) for one in verdicts)
    accuracy = np.mean([one.label == Path(one.path).parent.name for one in known])
    return [accuracy, *(np.mean([one.is_alarm for one in verdicts]) for verdicts in (known, *others))]


# Which images count as related varies a little with the pixels, and with it the splits. Ungrouped, they are the same.
_GUARDS: dict[str, Callable[[list[int] | None], dfc.Guard]] = {
    "run": _train,
    "fast": lambda bands: dfc.Guard.fit("fit", bands=bands, speed="fast"),
    "fast_ungrouped": lambda bands: dfc.Guard.fit("fit", bands=bands, speed="fast", group_near_duplicates=False),
}

if __name__ == "__main__":
    tiles = list(_tiles())
    print("| Files | Guard | Accuracy | False alarms | Unknown classes caught | Other domain caught |")
    for form, bands in _BANDS.items():
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            random = np.random.default_rng(0)
            for name, image in tiles:
                _write(form, Path(name), image, random)
            for kind in sys.argv[1:] or _GUARDS:
                shares = _measure(_GUARDS[kind](bands))
                print(f"| {form} | {kind} |", *(f"{100 * share:.1f} |" for share in shares), flush=True)
