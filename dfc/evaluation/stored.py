"""Features from a run's store. Those that are missing or stale are computed once, and stored."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import torch

from dfc.errors import DfcError
from dfc.evaluation.extraction import origin_of
from dfc.evaluation.sets import Sets, find_outside, outside_set
from dfc.evaluation.settings import PART_NAMES, EvaluationSettings
from dfc.evaluation.shifted import changed_set, site_set
from dfc.features.encoder import Encoder
from dfc.features.indexed import encode
from dfc.features.sets import ImageSet, Listing
from dfc.features.tensor_file import DamagedFile
from dfc.ood.features import Features, Spaces
from dfc.runs.features import FeatureStore, Origin
from dfc.runs.folder import RunFolder

log = logging.getLogger(__name__)


class Subject(Protocol):
    """A run's trained network and its dataset, which are slow to get and so asked for only in need."""

    model_config: dict[str, Any] | None  # what builds the network, if it is a user's own

    @property
    def classifier(self) -> Encoder: ...

    @property
    def parts(self) -> Mapping[str, ImageSet]: ...


class StoredFeatures:
    """One run's sets, as the `settings` ask for them. If those store no features, new ones go to `scratch`."""

    def __init__(
        self,
        folder: RunFolder,
        scratch: Path,
        settings: EvaluationSettings,
        restore: Callable[[], Subject],
        device: torch.device,
    ) -> None:
        self.store = FeatureStore(folder.features, None if settings.save_features else scratch)
        self.settings, self.device, self._restore, self._record = settings, device, restore, folder.record()
        self.is_filtered = settings.enabled and _has_test_part(folder)  # the frozen network sees the images too
        self._dataset_digests = folder.dataset_digests()  # older runs lack these, and their parts' digests stand in
        self._opened: dict[str, ImageSet] = {}
        self.loaded: dict[str, Encoder] = {}  # by role
        # By role: the record's, the loaded encoder's, or else that of the first set read.
        self.fingerprints = {role: digest for role, digest in self._record.encoders.items() if role == "classifier"}

    @cached_property
    def subject(self) -> Subject:
        """Restored on first use."""
        return self._restore()

    def encoder(self, role: str) -> Encoder:
        """Loaded on first use. From then on, sets that another network made count as stale."""
        if role not in self.loaded:
            if role == "domain":
                self.loaded[role] = self.settings.make_filter(whole=self._record.whole_images)
            else:
                self.loaded[role] = self.subject.classifier
            fingerprint = self.loaded[role].fingerprint()
            if role == "classifier" and self._record.encoders.get(role, fingerprint) != fingerprint:
                raise DfcError(
                    "The checkpoint no longer holds the weights that this run tested. Run `test` on it again."
                )
            self.fingerprints[role] = fingerprint
        return self.loaded[role]

    def sets(self, classes: list[str], parts: list[str]) -> Sets[Listing]:
        """Those parts, the shifted sets and, with a filter, the out-of-domain ones: stored, by the same networks."""
        local = self.settings.filter_weights or self.settings.filter_model
        if self.is_filtered and Path(local).expanduser().exists():  # it may have changed under the same name
            self.encoder("domain")
        listed = {name: self.listing(name) for name in parts}
        self._dataset_digests = self._dataset_digests or {digest for part in listed.values() for digest in part.digests}
        sets = Sets(classes, listed, shifted={name: self.listing(name) for name in self.settings.shifted_names})
        if self.is_filtered:
            sets = sets.with_outside(self.settings, find_outside(self.settings, self.listing))
        if self.loaded:  # the sets that were accepted before a network was loaded are compared with it now
            for image_set in sets.all:
                self.listing(image_set.name)
        return sets

    def listing(self, name: str) -> Listing:
        """A set's images, once its features are in the store."""
        try:
            origin = self.store.origin(name)
            listing = None if origin is None else self.store.listing(name)
            if origin is not None and listing is not None and self._is_current(listing, origin):
                return listing
            return self._compute(name, listing, origin)
        except DamagedFile as error:
            log.warning(f"{error} Its features are computed again.")
            return self._compute(name, None, None)

    def read(self, listing: Listing) -> Features:
        """The features of a listing that this object gave."""
        try:
            return self.store.read(listing)
        except DamagedFile as error:
            log.warning(f"{error} Its features are computed again.")
            expected = dict(self.fingerprints)
            if self._compute(listing.name, None, None).fingerprint != listing.fingerprint or (
                not expected.items() <= self.fingerprints.items()
            ):
                raise DfcError(f"{listing.name} or a network has changed since it was stored. Try again.") from error
            return self.store.read(listing)

    def offers(self, name: str) -> list[str]:
        """What a stored set's features offer to detectors."""
        origin = self.store.origin(name)
        return [] if origin is None else origin.offers

    def _roles(self, name: str) -> list[str]:
        is_filtered = self.is_filtered and not (name == "target" and self._left_out_its_target)
        return ["classifier", "domain"] if is_filtered else ["classifier"]

    @cached_property
    def _left_out_its_target(self) -> bool:
        """Whether the run is from before targets were scored. It must stay evaluable without its images."""
        with suppress(DamagedFile):
            origin = self.store.origin("target")
            if self._record.ood_fingerprint and origin is not None and origin.filter is None:
                log.warning("This run did not score its target domain. `lightning test` on its checkpoint does.")
                return True
        return False

    def _is_current(self, listing: Listing, origin: Origin) -> bool:
        name, roles = listing.name, self._roles(listing.name)
        if origin.request != self.settings.request_for(name):
            return False
        if "domain" in roles and origin.filter != self.settings.filter_request:
            return False
        if any(self.fingerprints.setdefault(role, origin.encoders[role]) != origin.encoders[role] for role in roles):
            return False
        # A folder may have gained images. If it is gone, as on another machine, the stored ones stand for it.
        present = self._images(name) if self.settings.is_at_hand(name) else listing
        return (present.fingerprint, present.site_fingerprint) == (listing.fingerprint, listing.site_fingerprint)

    def _compute(self, name: str, listing: Listing | None, origin: Origin | None) -> Listing:
        image_set = self._images(name)
        has_same_images = listing is not None and listing.fingerprint == image_set.fingerprint
        spaces: Spaces = {}
        for role in self._roles(name):
            encoder = self.encoder(role)
            if listing and origin and has_same_images and origin.encoders.get(role) == self.fingerprints[role]:
                spaces |= {key: v for key, v in self.store.read(listing).spaces.items() if key in encoder.offers}
            else:
                spaces |= encode(encoder, image_set, self.device)
        features = Features.of(spaces, head=self.encoder("classifier").head)
        fingerprints = {role: self.fingerprints[role] for role in self._roles(name)}
        self.store.write(image_set, features, origin_of(name, features, self.settings, fingerprints))
        return self.store.listing(name)

    def _images(self, name: str) -> ImageSet:
        if name not in PART_NAMES:
            if name not in self._opened:
                self._opened[name] = self._open(name)
            return self._opened[name]
        if name not in self.subject.parts:
            raise DfcError(f"This run has no images in {name}; its parts are {', '.join(self.subject.parts)}.")
        return self.subject.parts[name]

    def _open(self, name: str) -> ImageSet:
        settings, record, digests = self.settings, self._record, self._dataset_digests
        if name in settings.sites:
            return site_set(settings, name, record.classes, record.held_out_classes, digests, record.mapping)
        if name in settings.shifted_names:
            return changed_set(name, self.subject.parts)
        return outside_set(settings, name, digests, record.mapping)


def _has_test_part(folder: RunFolder) -> bool:
    """A multi-source run may test on its targets alone, and then detects nothing."""
    record = folder.record()
    if record.parts is not None:
        return "test" in record.parts
    held_back = folder.required_settings().values.get("data.held_back_fraction")
    return not record.target_domain or bool(record.held_out_classes if held_back is None else held_back)
