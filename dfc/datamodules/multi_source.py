"""Datasets of several domains, on DomainBed's protocol."""

from pathlib import Path
from typing import Any

from dfc.data.collection import Collection
from dfc.data.manifest import Manifest
from dfc.data.pixels.augmentation import AugmentationName
from dfc.data.readers.folders import read_domain_folders
from dfc.data.splits.domainbed import split_domains
from dfc.datamodules.base import ImageDataModule
from dfc.datamodules.sampling import DomainBatches
from dfc.datamodules.single_domain import name_of
from dfc.errors import DfcError

_HELD_BACK_WITH_OOD = 0.2


class MultiSourceDataModule(ImageDataModule):
    """A dataset of several domains, of which one is left out for testing. The splits are DomainBed's.

    Example:
        data = PACSDataModule(target_domain="sketch")
        trainer.fit(model, datamodule=data)
    """

    def __init__(
        self,
        target_domain: str | None = None,
        source_domains: list[str] | str | None = None,
        steps_per_epoch: int = 300,
        held_back_fraction: float | None = None,
        image_size: int = 224,
        batch_size: int = 32,
        augmentation: AugmentationName = "domainbed",
        held_out_fraction: float = 0.0,
        **kwargs: Any,
    ) -> None:
        """Check the settings. No image is read yet.

        Args:
            target_domain: The domain that is tested and never trained on.
            source_domains: The domains to train on, by default all but the target. With no target, all others are
                tested.
            steps_per_epoch: The number of steps between validations.
            held_back_fraction: The share of the sources' training images that is kept for OOD evaluation, which runs
                only if there are some. By default 0.2 when classes are held out, and otherwise 0.
            image_size: The side of the classifier's input, in pixels.
            batch_size: The number of images from each source domain, over all devices together.
            augmentation: The training transform.
            held_out_fraction: The share of classes that are not trained on, and serve as unknown classes.
            **kwargs: The other arguments of `SingleDomainDataModule`, such as `max_images`, `seed` and `bands`.

        Raises:
            DfcError: If a setting is out of range. An unknown domain raises it later, when the data is read.
        """
        super().__init__(image_size, batch_size, augmentation, held_out_fraction, **kwargs)
        if steps_per_epoch < 1:
            raise DfcError(f"--data.steps_per_epoch must be at least 1, not {steps_per_epoch}.")
        self.target_domain, self.steps_per_epoch = target_domain, steps_per_epoch
        self.chosen_sources = [source_domains] if isinstance(source_domains, str) else source_domains
        self.held_back_fraction = held_back_fraction

    def split(self, collection: Collection, held_out: list[str]) -> Manifest:
        """Split each domain as DomainBed does."""
        held_back = self.held_back_fraction
        if held_back is None:
            held_back = _HELD_BACK_WITH_OOD if held_out else 0
        return split_domains(
            collection,
            self.seed,
            target=self.target_domain,
            sources=self.chosen_sources,
            held_out=held_out,
            held_back_fraction=held_back,
        )

    def training_batches(self) -> DomainBatches:
        """Each step has the same number of images from every source domain."""
        train = self.splits.indices("train")
        by_domain = [train[self.domains[train] == name] for name in self.source_domains]
        return DomainBatches(by_domain, self.batch_size, self.steps_per_epoch, self.seed)


class DomainFolderDataModule(MultiSourceDataModule):
    """Your own images of several domains, of which one is left out for testing.

    Example:
        data = DomainFolderDataModule("sites", target_domain="hospital_c")
        trainer.fit(model, datamodule=data)
    """

    is_users_data = True

    def __init__(self, path: str, name: str | None = None, **kwargs: Any) -> None:
        """Check the settings. No image is read yet.

        Args:
            path: A folder laid out as <domain>/<class>/<image>.
            name: The dataset's name in results. By default the folder's.
            **kwargs: The arguments of `MultiSourceDataModule`, such as `target_domain`.

        Raises:
            DfcError: If a setting is out of range. Faults in the data raise it later, when the data is read.
        """
        super().__init__(**kwargs)
        self.path, self.name = path, name or name_of(path)

    def load(self) -> Collection:
        """Read the folder."""
        return read_domain_folders(Path(self.path).expanduser())
