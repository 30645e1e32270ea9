"""Datasets of one domain, split by the seed."""

from pathlib import Path
from typing import Any

from dfc.data.collection import Collection
from dfc.data.manifest import Manifest
from dfc.data.readers.listing import as_text
from dfc.data.readers.user_data import read_user_data
from dfc.data.sources.demo import read_sample
from dfc.data.splits.stratified import split_collection
from dfc.datamodules.base import ImageDataModule


class SingleDomainDataModule(ImageDataModule):
    """A dataset of one domain, split by class into `train`, `val`, `calibration` and `test`.

    A subclass sets `name`, and overrides `load` unless that is the name of a built-in dataset.

    Example:
        data = EuroSATDataModule(held_out_classes=["River"], max_images=2000)
        trainer.fit(model, datamodule=data)
    """

    def split(self, collection: Collection, held_out: list[str]) -> Manifest:
        """Split each class by the seed, keeping copies and groups together."""
        return split_collection(collection, self.seed, held_out)


class DemoDataModule(SingleDomainDataModule):
    """The Fashion-MNIST sample that ships with the package."""

    name = "demo"

    def load(self) -> Collection:
        """Read the sample, which needs no download."""
        return read_sample()


class FolderDataModule(SingleDomainDataModule):
    """Your own images of one domain. Any `val` and `test` splits that they come with are kept.

    Example:
        data = FolderDataModule("labels.csv", group_column="patient", image_size=128)
        trainer.fit(model, datamodule=data)
    """

    is_users_data = True

    def __init__(
        self,
        path: str,
        name: str | None = None,
        image_root: str | None = None,
        group_column: str | None = None,
        group_pattern: str | None = None,
        held_out_fraction: float = 0.0,
        group_near_duplicates: bool = True,
        whole_images: bool | None = None,
        **kwargs: Any,
    ) -> None:
        """Check the settings. No image is read yet.

        Args:
            path: A folder with a subfolder for each class, a table of file and label, an OpenOOD image list or a
                MedMNIST .npz file.
            name: The dataset's name in results. By default the last part of the path.
            image_root: The folder that the paths in a table or list start from. By default that file's folder.
            group_column: The table's column that names each image's patient, slide or scene. Such a group stays in
                one split.
            group_pattern: A regular expression that finds that name in each image's relative path.
            held_out_fraction: The share of classes that are not trained on, and serve as unknown classes.
            group_near_duplicates: Find related images, such as frames of one part, and keep them in one split.
            whole_images: Squash each image to a square instead of cropping its centre. By default true if any image
                is not square.
            **kwargs: The other arguments of `SingleDomainDataModule`, such as `image_size`, `batch_size` and `bands`.

        Raises:
            DfcError: If a setting is out of range. Faults in the data raise it later, when the data is read.
        """
        super().__init__(held_out_fraction=held_out_fraction, **kwargs)
        self.path, self.image_root, self.name = path, image_root, name or name_of(path)
        self.group_column, self.group_pattern = group_column, group_pattern
        self.group_near_duplicates, self.whole_images = group_near_duplicates, whole_images

    def load(self) -> Collection:
        """Read the folder, table, list or array file."""
        return read_user_data(
            self.path, image_root=self.image_root, group_column=self.group_column, group_pattern=self.group_pattern
        )


def name_of(path: str) -> str:
    """A dataset's default name."""
    full = Path(path).expanduser().resolve()
    return as_text(full.name if full.is_dir() else full.stem)
