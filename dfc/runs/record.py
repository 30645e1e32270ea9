"""What run.json holds."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from dfc.data.pixels.mapping import PixelMapping

KEYS = ("dataset", "method", "target_domain", "seed", "settings")
IN_CHECKPOINTS = (
    *KEYS,
    *("data_fingerprint", "data_variant", "earlier_lengths", "splits_fingerprint", "contents", "pixel_mapping"),
    "follows_tags",
)


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """The record of one `fit` or `test`. A default is what holds for a run from before that field."""

    finished: bool = False
    trained: bool = False  # set while a finished run is being evaluated again
    command: str = "fit"
    started: str = ""  # UTC, in ISO form

    dataset: str = ""
    method: str = ""
    target_domain: str = ""
    seed: int = 0
    settings: str = ""  # see `Settings.group`
    data_fingerprint: str = ""
    data_variant: dict[str, Any] | None = None  # what sets two uses of the same images and labels apart
    earlier_lengths: list[list[int]] = field(default_factory=list)  # of a run that was trained on after finishing
    splits_fingerprint: str = ""
    contents: dict[str, str] = field(default_factory=dict)  # see `contents_of`
    commits: dict[str, str] = field(default_factory=dict)  # of the user's code, by class

    classes: list[str] = field(default_factory=list)
    held_out_classes: list[str] = field(default_factory=list)
    parts: list[str] | None = None  # those that have images
    given_parts: list[str] = field(default_factory=list)
    whole_images: bool = False
    pixel_mapping: dict[str, Any] | None = None
    follows_tags: bool = False  # see `PixelMapping`
    skipped_files: dict[str, str] = field(default_factory=dict)

    checkpoint: str | None = None  # the one that a `test` was given
    best_epoch: int | None = None
    checkpoint_chosen_by: str | None = None
    wandb_id: str = ""
    wandb_project: str | None = None
    accelerator: str = ""
    processes: int = 1
    versions: dict[str, str] = field(default_factory=dict)

    ood_sets: list[str] = field(default_factory=list)
    tuning_set: str | None = None
    ood_fingerprint: str = ""  # empty if accuracy alone was measured
    set_fingerprints: dict[str, str] = field(default_factory=dict)  # of every out-of-domain set that was found
    not_applicable: list[str] = field(default_factory=list)
    detectors: dict[str, dict[str, float]] = field(default_factory=dict)  # their hyperparameters
    guard: str | None = None  # "saved", or why not
    filter_images_computed: int | None = None
    encoders: dict[str, str] = field(default_factory=dict)  # fingerprints by role
    control: dict[str, Any] | None = None  # the collapse meter's reading of the untrained network
    checksums: dict[str, str] = field(default_factory=dict)  # by table

    @classmethod
    def upgrade(cls, stored: Mapping[str, Any]) -> Self:
        """From what any release wrote to run.json, or under `dfc` in a checkpoint."""
        return cls(**{entry.name: stored[entry.name] for entry in fields(cls) if stored.get(entry.name) is not None})

    @property
    def keys(self) -> dict[str, Any]:
        """Runs with equal keys repeat each other, and those whose keys differ in the seed alone are averaged."""
        return {key: getattr(self, key) for key in KEYS}

    @property
    def mapping(self) -> "PixelMapping | None":
        """How its deep or multi-band images become RGB."""
        # It brings NumPy, which a mistyped command must not wait for.
        from dfc.data.pixels.mapping import PixelMapping, without_tags

        mapping = PixelMapping(**self.pixel_mapping) if self.pixel_mapping else None
        return mapping if self.follows_tags else without_tags(mapping)

    @property
    def is_trained(self) -> bool:
        """Finished, or killed while it was being evaluated again."""
        return self.finished or self.trained

    def changed_sets(self, found: Mapping[str, str]) -> list[str]:
        """Those of some out-of-domain sets, given as fingerprints by name, that the run lacked or saw otherwise."""
        if self.set_fingerprints:
            return [name for name in found if self.set_fingerprints.get(name, "") != found[name]]
        return [name for name in found if found[name] and name not in (*self.ood_sets, self.tuning_set)]
