"""Datasets of one domain, split by the seed."""

from pathlib import Path
from typing import Any

from dfc.data.collection import Collection
from dfc.data.readers.listing import as_text
from dfc.data.readers.user_data import read_user_data
from dfc.data.sources.demo import read_sample
from dfc.data.splits.stratified import Splits, split_collection
from dfc.datamodules.base import ImageDataModule


class SingleDomainDataModule(ImageDataModule):
    """Stratified splits. A subclass sets `name` and, unless the catalogue knows that name, overrides `load`."""

    def split(self, collection: Collection, held_out: list[str]) -> Splits:
        return split_collection(collection, self.seed, held_out)


class DemoDataModule(SingleDomainDataModule):
    """The Fashion-MNIST sample that ships with the package."""

    name = "demo"

    def load(self) -> Collection:
        return read_sample()


class FolderDataModule(SingleDomainDataModule):
    """Your own images.

    Args:
        path: A folder of class folders, a table of file and label, an OpenOOD image list or a MedMNIST .npz.
        name: The dataset's name in results. By default the last part of the path.
        image_root: Where the paths in a CSV or list start. By default that file's folder.
        group_column: The CSV column naming the patient, slide or scene that must not straddle splits.
        group_pattern: The same, as a regular expression on each image's relative path.
        group_near_duplicates: Keep bursts of almost equal frames in one split, as groups are kept.
        whole_images: Squash the whole image rather than crop its centre. By default, unless all images are square.
    """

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
        super().__init__(held_out_fraction=held_out_fraction, **kwargs)
        self.path, self.image_root, self.name = path, image_root, name or name_of(path)
        self.group_column, self.group_pattern = group_column, group_pattern
        self.group_near_duplicates, self.whole_images = group_near_duplicates, whole_images

    def split(self, collection: Collection, held_out: list[str]) -> Splits:
        return super().split(self.grouped(collection) if self.group_near_duplicates else collection, held_out)

    def load(self) -> Collection:
        return read_user_data(
            self.path, image_root=self.image_root, group_column=self.group_column, group_pattern=self.group_pattern
        )


def name_of(path: str) -> str:
    """A dataset's default name."""
    full = Path(path).expanduser().resolve()
    return as_text(full.name if full.is_dir() else full.stem)
