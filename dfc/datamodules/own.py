"""A user's own LightningDataModule. Its loaders train and validate; evaluation reads their images through this."""

import contextlib
import logging
import os
import pickle
import random
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.model_helpers import is_overridden

from dfc.data.batch import Batch
from dfc.data.collection import Collection
from dfc.data.images import FileImages
from dfc.data.manifest import Manifest
from dfc.data.readers.loaders import plain_pair, read_loaders
from dfc.data.splits.scenes import scene_numbers
from dfc.data.splits.stratified import split_collection
from dfc.datamodules.base import FrozenNetwork, ImageDataModule, network_of
from dfc.datamodules.seeding import seeded
from dfc.errors import DfcError

log = logging.getLogger(__name__)

_ADAPTER = "_dfc_adapter"


def image_data(datamodule: LightningDataModule | None) -> ImageDataModule:
    """The DataModule itself if it is dfc's; otherwise its adapter, which is made once."""
    if isinstance(datamodule, ImageDataModule):
        return datamodule
    if datamodule is None:
        raise DfcError("dfc needs the data as a LightningDataModule: trainer.fit(model, datamodule=...).")
    if not hasattr(datamodule, _ADAPTER):
        setattr(datamodule, _ADAPTER, OwnData(datamodule))
    return getattr(datamodule, _ADAPTER)


def for_trainer(data: ImageDataModule) -> LightningDataModule:
    """The other way round: the DataModule that Lightning is given."""
    return data.own if isinstance(data, OwnData) else data


class OwnData(ImageDataModule):
    """The images behind a user's loaders, with the resizing and the normalisation that lead back to their tensors."""

    def __init__(self, own: LightningDataModule) -> None:
        seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
        loaders, self._splits_by_seed = _set_up(own, seed)
        with seeded(seed):  # so that augmented images are the same whenever they are read
            self._loaded = read_loaders(loaders, own)
        super().__init__(self._loaded.preprocessing.size, loaders["train"].batch_size, "none", seed=seed)
        self.name = re.sub("_?data_?module$", "", type(own).__name__.lower()) or "own"
        self.preprocessing, self.normalisation = self._loaded.preprocessing, self._loaded.normalisation
        self.whole_images = self.preprocessing.fit == "squash"
        self.own, self.has_test_loader = own, "test" in loaders
        self._held_back = loaders["val" if "val" in loaders else "test"]
        self.group_near_duplicates = getattr(own, "group_near_duplicates", True)
        self._show()

    @cached_property
    def splits(self) -> Manifest:
        return self.make_manifest(network_of(self.own.trainer))

    def serving(self, manifest: Manifest) -> Self:
        """The copy becomes the adapter of the user's DataModule."""
        served = super().serving(manifest)
        setattr(self.own, _ADAPTER, served)
        return served

    def labelled_images(self) -> Collection:
        return self._loaded.collection

    def manifest_of(self, collection: Collection, parts: np.ndarray) -> Manifest:
        """With the classes in the order of the user's own labels."""
        return _LabelledManifest(collection, parts, names=self._loaded.classes)

    def make_manifest(self, network: FrozenNetwork | None = None) -> Manifest:
        def split(collection: Collection) -> Manifest:
            return self.manifest_of(collection, _parts(collection, self.seed))

        splits = self._checked(self._loaded.collection, split, network)
        if not all(len(splits.indices(part)) for part in ("val", "test")):
            raise DfcError(
                "Your DataModule's validation and test loaders hold too few scenes that are not also in training. If "
                "the images are unrelated and only look alike, give it the attribute `group_near_duplicates = False`."
            )
        log.info(f"{self.name}: {splits.describe()}")
        return splits

    @property
    def fixed_splits(self) -> np.ndarray | None:
        """None if setting up drew random numbers, as `random_split` does, so that another seed splits otherwise."""
        return None if self._splits_by_seed else self._loaded.collection.given_splits

    def as_batch(self, batch: Any) -> Batch:
        images, labels = plain_pair(batch)
        unknown = torch.full_like(labels, -1)
        return Batch(self._loaded.normalisation.undo(images), labels, unknown + 1, unknown, torch.ones(len(labels)))

    def held_back_batch(self, images: int) -> Any:
        """That many, as the user's loader gives them."""
        dataset = self._held_back.dataset
        return self._held_back.collate_fn([dataset[row] for row in range(min(images, len(dataset)))])

    def _show(self) -> None:
        view, (mean, std) = self.preprocessing, vars(self._loaded.normalisation).values()
        resizing = "squashed" if view.fit == "squash" else f"cropped to the central {view.crop_fraction:.0%}"
        log.info(f"Your loaders' images are {resizing} at {view.size} px, with mean {list(mean)} and std {list(std)}.")
        if not isinstance(self._loaded.collection.images, FileImages):
            log.warning(
                "dfc cannot repeat how your loaders make these images, so it evaluates on their tensors. The guard's "
                f"false-alarm rate holds for images prepared in the same way: {view.size} px square, with the same "
                "channel order. For other images, run `dfc guard calibrate`."
            )


@dataclass(frozen=True, eq=False)
class _LabelledManifest(Manifest):
    """The classes are in the order of the user's own labels."""

    names: list[str] = field(default_factory=list)

    @cached_property
    def classes(self) -> list[str]:
        return self.names


@dataclass
class _Done:
    """Stands for a DataModule's `setup` once that has run, since a second random split would not be the first."""

    setup: Callable[[str], None]

    def __call__(self, stage: str) -> None:
        if stage == "predict":
            self.setup(stage)


def _set_up(own: LightningDataModule, seed: int) -> tuple[dict[str, Any], bool]:
    """The loaders, and whether the seed had a part in making them."""
    names = [name for name in ("train", "val", "test") if is_overridden(f"{name}_dataloader", own)]
    if "train" not in names or len(names) < 2:
        raise DfcError("Your DataModule needs a train_dataloader, and a val_dataloader or a test_dataloader.")
    if own.trainer is not None and own.trainer.state.status == "running":
        return _keep_set_up(own, names), False
    if own.trainer is None:  # its set-up may ask for one
        own.trainer = Trainer(accelerator="cpu", devices=1, barebones=True, plugins=[LightningEnvironment()])
    with seeded(seed):
        unused = _random_state()
        own.prepare_data()
    states = []
    for stage in ("test", "fit") if "test" in names else ("fit",):
        with seeded(seed):  # a random split is then the same in `fit` and in `test`
            own.setup(stage)
            states.append(_random_state())
    own.setup = _Done(own.setup)  # type: ignore[method-assign]
    with seeded(seed):
        loaders = {name: getattr(own, f"{name}_dataloader")() for name in names}
        states.append(_random_state())
    return loaders, any(state != unused for state in states)


def _random_state() -> bytes:
    return pickle.dumps([random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()])


def _keep_set_up(own: LightningDataModule, names: list[str]) -> dict[str, Any]:
    """A user's own Trainer has set up one stage, and may hold its loaders. The other is set up only if need be."""
    loaders = {}
    for name in names:
        make = getattr(own, f"{name}_dataloader")
        with contextlib.suppress(AttributeError, KeyError, TypeError):  # its dataset is not there yet
            loaders[name] = make()
        if getattr(loaders.get(name), "dataset", None) is None:
            own.setup("test" if name == "test" else "fit")
            loaders[name] = make()
    own.setup = _Done(own.setup)  # type: ignore[method-assign]
    return loaders


def _parts(collection: Collection, seed: int) -> np.ndarray:
    """Half of the validation images calibrate. One held-back loader alone gives all three held-back parts."""
    assert collection.given_splits is not None
    parts, scenes = collection.given_splits.copy(), scene_numbers(collection)
    for earlier, later in (("train", "val"), ("train", "test"), ("test", "val")):
        parts[(parts == later) & np.isin(scenes, scenes[parts == earlier])] = "unused"
    if unused := (parts == "unused").sum():
        log.warning(f"{unused:,} validation or test images are related to another loader's, and are not evaluated.")
    pool, shares = np.flatnonzero(parts == "val"), {"val": 1 / 2, "calibration": 1 / 2}
    if not (parts == "val").any() or not (parts == "test").any():
        pool = np.flatnonzero((parts == "val") | (parts == "test"))
        shares = dict.fromkeys(["val", "calibration", "test"], 1 / 3)
        log.warning("Your DataModule has one held-out set, so it is split equally into val, calibration and test.")
    if len(pool):
        held_back = replace(collection.take(pool), given_splits=None)
        parts[pool] = split_collection(held_back, seed, shares=shares).parts
    return parts
