"""The `--ood.*` settings, and the detectors, filter and sets that they stand for."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from dfc.common.locations import data_root
from dfc.data.images import Images
from dfc.data.manifest import PARTS
from dfc.data.pixels.changes import SHIFTS
from dfc.data.readers.tables import read_ood_list
from dfc.data.sources.ood_sets import OOD_SETS, TUNING_SET, load_ood_folder, load_ood_set
from dfc.errors import DfcError, suggestion
from dfc.features.encoder import DomainEncoder, Precision
from dfc.networks import dinov2
from dfc.ood.conformal import images_needed
from dfc.ood.detector import Detector
from dfc.ood.features import FROZEN_SPACES
from dfc.ood.results import SHIFT_PREFIX, TARGET_PREFIX
from dfc.ood.suite import DEFAULT_NAMES, Suite
from dfc.runs.weights import resolve_network

PART_NAMES = (*(part for part in PARTS if part != "unused"), "target", "target_adjacent")


class EvaluationSettings:
    """The `--ood.*` settings, which `OODEvaluation` documents. Changing them never retrains."""

    def __init__(
        self,
        enabled: bool = True,
        detectors: list[str] = list(DEFAULT_NAMES),  # noqa: B006 - a list, so that `--ood.detectors+` appends
        percentiles: list[float] | None = None,
        custom: dict[str, Detector] | None = None,
        k: int = 50,
        p: float = 0.99,
        sweep_k: bool = False,
        filter_model: str = dinov2.NAME,
        filter_weights: str | None = None,
        filter_image_size: int = 224,
        sets: list[str] = list(OOD_SETS),  # noqa: B006
        folders: dict[str, str] | None = None,
        tuning_set: str | None = TUNING_SET,
        max_images: int | None = 10_000,
        every_n_epochs: int | None = None,
        curve_images: int = 1000,
        save_guard: bool = True,
        false_alarm_rate: float = 0.05,
        save_features: bool = True,
        filter_precision: Precision = "float32",
        shifts: list[str] | None = None,
        shifted_folders: dict[str, str] | None = None,
    ) -> None:
        images_needed(false_alarm_rate)
        counts = {"curve_images": curve_images, "filter_image_size": filter_image_size, "max_images": max_images}
        for name, count in counts.items():
            if count is not None and count < 1:
                raise DfcError(f"--ood.{name} must be at least 1, not {count}.")
        if (every_n_epochs or 0) < 0:
            raise DfcError(f"--ood.every_n_epochs must not be negative, as {every_n_epochs} is.")
        _check_outside_names([*sets, *(folders or {}), *filter(None, [tuning_set])])
        self.shifts, self.shifted_folders = list(dict.fromkeys(shifts or ())), shifted_folders or {}
        _check_shifts(self.shifts, self.shifted_folders)
        self.enabled, self.detectors, self.percentiles, self.custom = enabled, detectors, percentiles or [], custom
        self.k, self.p, self.sweep_k = k, p, sweep_k
        self.filter_model, self.filter_weights, self.filter_image_size = filter_model, filter_weights, filter_image_size
        self.set_names, self.folders, self.tuning_set, self.max_images = sets, folders or {}, tuning_set, max_images
        self.every_n_epochs, self.curve_images = every_n_epochs, curve_images
        self.save_guard, self.false_alarm_rate, self.save_features = save_guard, false_alarm_rate, save_features
        self.filter_precision = filter_precision

    def suite(self, offered: Collection[str]) -> Suite:
        """The table's detectors, not yet fitted, for features that offer those spaces."""
        filtered = [name.removeprefix("df") for name in self.detectors if name.startswith("df_")]
        names = [*self.detectors, *(f"df{percentile:g}{name}" for percentile in self.percentiles for name in filtered)]
        if "knn" in names:
            variants = set(offered) - {"features", "logits", "head", *FROZEN_SPACES}
            names += [f"knn@{variant}" for variant in sorted(variants)]
        return Suite(names, offered=offered, custom=self.custom, k=self.k, p=self.p, sweep_k=self.sweep_k)

    def filter_network(self) -> tuple[str, str | None]:
        """Its name and its local weights, which a finished run stands for."""
        return resolve_network(self.filter_model, self.filter_weights, named=self.filter_model != dinov2.NAME)

    def make_filter(self, *, whole: bool) -> DomainEncoder:
        """The frozen network, which with `whole` crops nothing."""
        name, weights = self.filter_network()
        return DomainEncoder.pretrained(
            name, self.filter_image_size, weights, whole=whole, precision=self.filter_precision
        )

    @property
    def filter_request(self) -> dict[str, Any]:
        """The settings that choose the frozen network."""
        request = {"model": self.filter_model, "weights": self.filter_weights, "size": self.filter_image_size}
        # Features that were stored before there was a choice do not name their precision.
        return request if self.filter_precision == "float32" else request | {"precision": self.filter_precision}

    @property
    def outside_names(self) -> list[str]:
        """The out-of-domain sets that are asked for, the tuning set among them."""
        return list(dict.fromkeys([*self.set_names, *self.folders, *filter(None, [self.tuning_set])]))

    @property
    def shifted_names(self) -> list[str]:
        """The names of the shifted sets that are asked for, such as `shift:blur`."""
        return [f"{SHIFT_PREFIX}{name}" for name in (*self.shifts, *self.shifted_folders)]

    @property
    def sites(self) -> dict[str, str]:
        """The folders of other sites, by the names of their sets."""
        return {f"{SHIFT_PREFIX}{name}": folder for name, folder in self.shifted_folders.items()}

    def request_for(self, name: str) -> dict[str, Any]:
        """The settings that choose a set's images."""
        if name not in (*self.outside_names, *self.sites):
            return {}
        return {"folder": str((self.folders | self.sites).get(name, "")), "max_images": self.max_images}

    def is_at_hand(self, name: str) -> bool:
        """Whether an out-of-domain set or a site has a folder here, so that reading it fetches nothing."""
        if name in (folders := self.folders | self.sites):
            return Path(folders[name]).expanduser().exists()
        if name == TUNING_SET and self.is_at_hand("tin"):
            return True
        if name in OOD_SETS:
            return OOD_SETS[name].source.is_present(OOD_SETS[name].folder)
        return name in self.outside_names and (data_root() / "ood" / name).is_dir()

    def load_outside(self, name: str) -> Images:
        """An out-of-domain set's images, fetched if need be."""
        if name in self.folders:
            path = Path(self.folders[name]).expanduser()
            root, files = read_ood_list(path) if path.suffix == ".txt" and not path.is_dir() else (path, None)
            return load_ood_folder(root, self.max_images, files)
        return load_ood_set(name, self.max_images)


def _check_outside_names(names: Collection[str]) -> None:
    reserved = (*PART_NAMES, "unused")
    if taken := sorted({name for name in names if name in reserved or name.startswith((SHIFT_PREFIX, TARGET_PREFIX))}):
        raise DfcError(f"An out-of-domain set cannot be called {taken}: the dataset's splits use that name.")


def _check_shifts(shifts: Collection[str], sites: Collection[str]) -> None:
    for name in shifts:
        if name not in SHIFTS:
            raise DfcError(
                f"--ood.shifts has no change {name!r}.{suggestion(name, list(SHIFTS))} The changes are "
                f"{', '.join(SHIFTS)}. Give images of your own with --ood.shifted_folders."
            )
    if taken := sorted({"", "test", "target", *shifts}.intersection(sites)):
        raise DfcError(f"A folder in --ood.shifted_folders cannot be called {taken}: another test set has that name.")
