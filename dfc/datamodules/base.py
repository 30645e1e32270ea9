"""What single-domain and multi-source DataModules share."""

import copy
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch.utils.data import DataLoader, Dataset

from dfc.common.devices import sent_to
from dfc.data.batch import Batch
from dfc.data.collection import Collection, describe_skipped
from dfc.data.images import Images
from dfc.data.manifest import Manifest
from dfc.data.pixels.ahead import for_sending
from dfc.data.pixels.augmentation import AUGMENTATIONS, AugmentationName, to_float
from dfc.data.pixels.mapping import PixelMapping, check_settings, follows_tags, is_mapped
from dfc.data.pixels.preprocessing import Preprocessing, shows_whole
from dfc.data.pixels.store import Pixels, StoredPixels, open_pixels
from dfc.data.pixels.threads import CORES
from dfc.data.readers.loaders import Normalisation
from dfc.data.sources.catalogue import DATASETS
from dfc.data.splits.stratified import choose_held_out
from dfc.datamodules.sampling import GlobalBatches, RepeatedBatches, ShuffledBatches
from dfc.errors import DfcError
from dfc.features import ranks
from dfc.features.encoder import Encoder
from dfc.prepare.checks.blank import flag_blanks_among
from dfc.prepare.checks.labels import respelt, spelt_alike
from dfc.prepare.steps import frozen_features, prepare

log = logging.getLogger(__name__)


FrozenNetwork = Callable[[bool], Encoder | None]  # makes it, given whether it is to see whole images


class Trained(NamedTuple):
    """How a trained model's images were read."""

    mapping: PixelMapping | None
    classes: Sequence[str] = ()  # known and held out. Their spellings stand, even if two are alike


class _Batches(Dataset[Batch]):
    """Indexed by a whole batch's positions."""

    def __init__(self, pixels: Pixels, labels: np.ndarray, domains: np.ndarray) -> None:
        self.pixels, self.labels, self.domains = pixels, labels, domains
        self.aspects = (pixels.images.sizes[:, 0] / pixels.images.sizes[:, 1]).astype(np.float32)

    def __getitem__(self, indices: np.ndarray) -> Batch:
        columns = (self.labels[indices], self.domains[indices], indices, self.aspects[indices])
        return Batch(self.pixels[indices], *map(torch.tensor, columns))


class _Loader(DataLoader[Batch]):
    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        # Lazy: on resuming, Lightning makes the iterator before it sets the epoch, and workers would run ahead.
        yield from super().__iter__()


class ImageDataModule(LightningDataModule):
    """The base of all of dfc's DataModules. It describes a source, and loads the images of that source's manifest."""

    name: str  # the dataset's, in the catalogue and in results
    normalisation: Normalisation | None = None  # of a user's own loaders; dfc's give floats in [0, 1]
    whole_images: bool | None = False  # None squashes the images if any is not square
    is_users_data = False  # its labels and images are checked. A published dataset keeps its labels and its splits
    group_near_duplicates = False
    _trained: Trained | None = None

    def __init__(
        self,
        image_size: int = 64,
        batch_size: int = 256,
        augmentation: AugmentationName = "flip_crop",
        held_out_fraction: float = 1 / 3,
        held_out_classes: list[str] | None = None,
        max_images: int | None = None,
        max_store_gb: float = 16.0,
        num_workers: int | None = None,
        seed: int | None = None,
        bands: list[int] | None = None,
        value_range: list[float] | None = None,
        fit: Literal["crop", "squash"] | None = None,
        crop_fraction: float = 1.0,
        interpolation: Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"] = "bilinear",
    ) -> None:
        """Check the settings. No image is read yet.

        Args:
            image_size: The side of the classifier's input, in pixels.
            batch_size: The total over all devices. With several source domains, it is the number for each domain.
            augmentation: The training transform.
            held_out_fraction: The share of classes that are not trained on, and serve as unknown classes. The seed
                chooses them.
            held_out_classes: The names of those classes, in place of the fraction.
            max_images: Use only a sample of this size, which is the same for every seed.
            max_store_gb: Decoded images are cached if they fit in this many gigabytes. Otherwise they are decoded in
                every epoch.
            num_workers: Loader processes for each device. By default none, unless images are decoded in every epoch.
            seed: Chooses the splits and the batches. By default the run's seed.
            bands: The red, green and blue bands of multi-band images, counted from 1; or one band for grey.
            value_range: The pixel values that become black and white. By default the training images' range, or 0 and
                255 for 8-bit images.
            fit: Whether the classifier is evaluated on the central square or on the whole image, squashed. By default
                the augmentation and `whole_images` decide.
            crop_fraction: The side of that square, as a share of the image's shorter side.
            interpolation: How images are resized for the classifier's evaluation.

        Raises:
            DfcError: If a setting is out of range. Faults in the data raise it later, when the data is read.
        """
        super().__init__()
        for setting, value in {"image_size": image_size, "batch_size": batch_size, "max_images": max_images}.items():
            if value is not None and value < 1:
                raise DfcError(f"--data.{setting} must be at least 1, not {value}.")
        self.image_size, self.batch_size, self.augmentation = image_size, batch_size, AUGMENTATIONS[augmentation]
        self.held_out_fraction, self.held_out_classes = held_out_fraction, held_out_classes
        self.max_images, self.max_store_gb, self.num_workers = max_images, max_store_gb, num_workers
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed
        if not 0 <= self.seed < 2**32 or (num_workers or 0) < 0:
            raise DfcError("--data.seed must be from 0 to 2^32 - 1, and --data.num_workers must not be negative.")
        check_settings(bands, value_range)
        self.bands, self.value_range = bands, value_range
        if not 0 < crop_fraction <= 1:
            raise DfcError(f"--data.crop_fraction must be above 0 and at most 1, not {crop_fraction}.")
        self._fit, self._crop_fraction, self._interpolation = fit, crop_fraction, interpolation

    @cached_property
    def mapping(self) -> PixelMapping | None:
        """How deep or multi-band images become RGB."""
        return self.splits.collection.images.mapping if self._trained is None else self._trained.mapping

    @cached_property
    def shows_whole(self) -> bool:
        """Whether every network sees whole images, squashed, whatever its own way is."""
        if self.whole_images is not None:
            return self.whole_images
        if is_whole := shows_whole(self.splits.collection.images.sizes, None):
            log.info("Some images are not square, so all are squashed; --data.whole_images false crops the centre.")
        return is_whole

    @cached_property
    def preprocessing(self) -> Preprocessing:
        """How the classifier sees an image in evaluation."""
        fit = self._fit or ("squash" if self.shows_whole else self.augmentation.evaluation_fit)
        return Preprocessing(self.image_size, fit, self._crop_fraction, self._interpolation, mapping=self.mapping)

    @property
    def fixed_splits(self) -> np.ndarray | None:
        """The splits that came with the data, which no seed changes."""
        return self.splits.collection.given_splits

    def as_batch(self, batch: Any) -> Batch:
        """A training batch, in the form that dfc's own models take."""
        return batch

    def load(self) -> Collection:
        """The whole dataset."""
        return DATASETS[self.name].load()

    def labelled_images(self) -> Collection:
        """The whole dataset, with a user's labels spelt alike."""
        known = () if self._trained is None else self._trained.classes
        return spelt_alike(self.load(), known) if self.is_users_data else self.load()

    def usable_images(self) -> Collection:
        """The dataset through a first pixel mapping, since scenes are found before there is a training part."""
        whole, trained = self.labelled_images(), self._trained
        if trained is not None and (trained.mapping is None or not follows_tags(trained.mapping)):
            return whole.mapped(trained.mapping)
        return whole.mapped(whole.choose_mapping(self.bands, self.value_range))

    def split(self, collection: Collection, held_out: list[str]) -> Manifest:
        """Assign each image to a split."""
        raise NotImplementedError

    def training_batches(self) -> ShuffledBatches:
        """Which images form each step."""
        return ShuffledBatches(self.splits.indices("train"), self.batch_size, self.seed)

    def make_manifest(self, network: FrozenNetwork | None = None) -> Manifest:
        """Read, check and split the images, and keep nothing. Without a frozen network, only pixels are checked."""
        whole = self.usable_images()
        named = self.held_out_classes and list(respelt(self.held_out_classes, whole.classes))
        held_out = choose_held_out(whole.classes, self.seed, self.held_out_fraction, named)
        sample, split = whole.sample(self.max_images), partial(self.split, held_out=held_out)
        if self.is_users_data:
            manifest = self._checked(sample, split, network)
        else:  # the run's guard must know how many of its calibration images are blank
            manifest = flag_blanks_among(manifest := split(sample), manifest.indices("calibration"))
        if whole.skipped:
            log.warning(describe_skipped(whole.skipped))
        manifest.require(["train", "val", "test"])
        log.info(f"{self.name}: {manifest.describe()}")
        return self._with_final_mapping(manifest)

    @cached_property
    def splits(self) -> Manifest:
        """The manifest that it loads. Unless it is `serving` one, that is made on first use."""
        return self.make_manifest(network_of(self.trainer))

    def serving(self, manifest: Manifest) -> Self:
        """A copy that loads this manifest."""
        served = copy.copy(self)
        served.splits = manifest
        return served

    def reading_as(self, trained: Trained) -> Self:
        """A copy that reads images and labels as they were read for a trained model."""
        reading = copy.copy(self)
        reading._trained = trained
        return reading

    def _checked(
        self, collection: Collection, split: Callable[[Collection], Manifest], network: FrozenNetwork | None
    ) -> Manifest:
        network = network if collection.domains is None else None  # to one domain, all others are foreign
        encoder = network(shows_whole(collection.images.sizes, self.whole_images)) if network else None
        frozen = None if encoder is None else frozen_features(collection, encoder)
        manifest = prepare(collection, frozen, split, groups_scenes=self.group_near_duplicates)
        if frozen is None:
            return manifest
        # Every rank takes the first one's columns, since machines round differently.
        groups, parts, flags = ranks.gather((manifest.collection.groups, manifest.parts, manifest.flags))[0]
        return replace(manifest, collection=replace(manifest.collection, groups=groups), parts=parts, flags=flags)

    def _with_final_mapping(self, splits: Manifest) -> Manifest:
        images = splits.collection.images
        mapping = images.mapping if self._trained is None else self._trained.mapping
        if mapping is None or not is_mapped(mapping):
            return splits
        if self._trained is None:
            trained = images.take(splits.indices("train")).choose_mapping(self.bands, self.value_range) or mapping
            mapping = replace(trained, bands=mapping.bands, band_count=mapping.band_count)
        images, _, misfits = images.mapped(mapping)
        if misfits:
            raise DfcError(f"The model was trained on another type of image. {describe_skipped(misfits, most=3)}")
        log.info(f"Pixel mapping: {mapping} (see --data.bands and --data.value_range).")
        return replace(splits, collection=replace(splits.collection, images=images))

    @property
    def classes(self) -> list[str]:
        """The known classes, by label."""
        return self.splits.classes

    @cached_property
    def domains(self) -> np.ndarray:
        """Each image's domain name. A single-domain dataset is its own domain."""
        named = self.splits.collection.domains
        return np.full(len(self.splits.parts), self.name, dtype=object) if named is None else named

    @cached_property
    def source_domains(self) -> list[str]:
        """The names of the domains that are trained on."""
        return sorted(set(self.domains[self.splits.indices("train")]))

    def pixels_of(self, images: Images) -> Pixels:
        """Any images, as the classifier sees them in evaluation."""
        return open_pixels(images, self.preprocessing, self.max_store_gb)

    @cached_property
    def evaluation_pixels(self) -> Pixels:
        """The whole dataset, as the classifier sees it in evaluation."""
        return self.pixels_of(self.splits.collection.images)

    @cached_property
    def training_pixels(self) -> Pixels:
        """The whole dataset, in the form that the augmentation draws from."""
        images = self.splits.collection.images
        stored_as = self.augmentation.stored_as(self.image_size, int(images.sizes.max()))
        stored_as = replace(stored_as, fit="squash") if self.shows_whole else stored_as
        return open_pixels(images, stored_as, self.max_store_gb)

    def setup(self, stage: str) -> None:
        """Download, check and decode the images. File locks make this safe on every rank and in concurrent runs."""
        _ = self.evaluation_pixels
        if stage == "fit":
            _ = self.training_pixels

    def train_dataloader(self) -> DataLoader[Batch]:
        """Shuffled batches of the `train` split."""
        return self._loader(self.training_pixels, self.training_batches())

    def val_dataloader(self) -> DataLoader[Batch]:
        """The `val` split, in order."""
        return self._evaluation_loader("val")

    def test_dataloader(self) -> DataLoader[Batch]:
        """The `test` split, in order."""
        return self._evaluation_loader("test")

    def predict_dataloader(self) -> DataLoader[Batch]:
        """The `test` split, in order."""
        return self._evaluation_loader("test")

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        """Move the pixels as bytes, which are a quarter of the size of floats."""
        moved = batch.map(lambda part: sent_to(part, device))
        return replace(moved, aspects=batch.aspects)  # crops are drawn on the CPU

    def on_after_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Batch:
        """Turn the pixels into floats from 0 to 1, and augment them in training."""
        if self.trainer is not None and self.trainer.training:
            return self.augment(batch)
        return replace(batch, images=to_float(batch.images))

    def augment(self, batch: Batch) -> Batch:
        """From stored pixels to a training step's images."""
        if self.augmentation.views > 1:
            batch = batch.map(lambda part: torch.cat([part] * self.augmentation.views))
        return replace(batch, images=self.augmentation(batch.images, batch.aspects, self.image_size))

    def _evaluation_loader(self, part: str) -> DataLoader[Batch]:
        batches = GlobalBatches(self.splits.indices(part), self.batch_size * len(self.source_domains))
        return self._loader(self.evaluation_pixels, batches)

    def _loader(self, pixels: Pixels, batches: GlobalBatches) -> DataLoader[Batch]:
        if self.trainer is not None and self.trainer.overfit_batches:  # type: ignore[attr-defined]
            batches = RepeatedBatches(batches)
        workers = self.num_workers
        if workers is None:
            workers = 0 if isinstance(pixels, StoredPixels) else max(1, CORES // ranks.world_size())
        numbers = {name: number for number, name in enumerate(self.source_domains)}
        dataset = _Batches(pixels, self.splits.labels, np.array([numbers.get(name, -1) for name in self.domains]))
        on_gpu = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        # Its own generator, since every pass over a loader draws a seed and would shift training's random numbers.
        options: dict[str, Any] = {"num_workers": workers, "pin_memory": on_gpu, "generator": torch.Generator()}
        return _Loader(dataset, batch_size=None, sampler=batches, collate_fn=for_sending, **options)


def network_of(trainer: Trainer | None) -> FrozenNetwork | None:
    """That of the trainer's OOD evaluation, if it has one."""
    for callback in getattr(trainer, "callbacks", ()):
        if trainer is not None and hasattr(callback, "frozen_network"):
            return partial(callback.frozen_network, trainer.strategy.root_device)
    return None
