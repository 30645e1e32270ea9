"""A run's settings: what trained it, what evaluated it, and the one key that says which runs are the same."""

import hashlib
import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import yaml

from dfc.common.locations import find_config
from dfc.errors import DfcError
from dfc.runs.configs import RECIPE_SECTIONS, parse_yaml, plain_settings, read_yaml
from dfc.runs.contents import contents_of, sliced_digest_of
from dfc.runs.record import RunRecord


class Added(NamedTuple):
    """An option that older configs lack."""

    default: Any
    before: Any  # the value at which it does what was done without it


# Every new option needs a line here, or released runs would be refused and their seeds kept apart from new ones.
ADDED = {
    "optimizer": Added(None, None),
    "lr_scheduler": Added(None, None),
    "ood.save_features": Added(True, True),
    "data.whole_images": Added(None, False),
    "data.group_near_duplicates": Added(True, False),
    "data.bands": Added(None, None),
    "data.value_range": Added(None, None),
    "data.fit": Added(None, None),
    "data.crop_fraction": Added(1.0, 1.0),
    "data.interpolation": Added("bilinear", "bilinear"),
    "ood.filter_precision": Added("float32", "float32"),
    "model.average_mask": Added(False, True),
    "model.normalise_features": Added(True, False),
    "ood.shifts": Added(None, None),
    "ood.shifted_folders": Added(None, None),
}

_MACHINE_TRAINER_KEYS = (
    *("accelerator", "devices", "num_nodes", "strategy", "plugins", "logger", "default_root_dir", "profiler"),
    *("enable_progress_bar", "enable_model_summary", "log_every_n_steps", "num_sanity_val_steps", "sync_batchnorm"),
)
_LOCATIONS = ("data.path", "data.image_root")  # the data's content is hashed instead
_OF_NEITHER = (  # how and where a run is carried out
    *(f"trainer.{key}" for key in _MACHINE_TRAINER_KEYS),
    *("data.num_workers", "data.max_store_gb", "model.compile", "model.channels_last", *_LOCATIONS),
    *("ood.every_n_epochs", "wandb", "quick"),
)
_NETWORK_AND_SPLITS = (
    *("model", "method", "seed_everything", "data.class_path", "data.seed", "data.image_size", "data.augmentation"),
    *("data.held_out_fraction", "data.held_out_classes", "data.held_back_fraction", "data.max_images"),
    *("data.target_domain", "data.source_domains", "data.group_column", "data.group_pattern"),
    *("data.whole_images", "data.group_near_duplicates", "data.bands", "data.value_range"),
    *("data.fit", "data.crop_fraction", "data.interpolation"),
)
LENGTHS = ("trainer.max_epochs", "trainer.max_steps")
# The keys inside these come and go.
_COMPARED_WHOLE = (
    *("optimizer", "lr_scheduler", "trainer.callbacks", "ood.folders", "ood.shifted_folders", "ood.custom"),
    *("model.dict_kwargs", "data.dict_kwargs"),
)

_NOT_IN_THE_HASH = (
    *("seed_everything", "data.target_domain"),  # they have columns of their own
    *("ood.save_guard", "ood.false_alarm_rate", "ood.save_features"),  # shift.csv holds its own rate
    *("data.whole_images", "data.group_near_duplicates"),  # `data_variant` holds their effect, where they have one
    *("ood.detectors", "ood.percentiles"),  # they choose a table's rows, and change none of them
    *("ood.shifts", "ood.shifted_folders"),  # the same; a report tells a site's versions apart by their fingerprints
    "ood.folders",  # their names and images are hashed instead
)
_METHOD_OF_MODULE = {"SupConModule": "supcon", "TeacherGuidedModule": "tgt"}  # where the class's name is not it
_FIRST_DEFAULT_DETECTORS = [
    *("pt_knn", "msp", "energy", "mahalanobis", "nci", "knn", "react"),
    *("df_knn", "df_react", "df_mahalanobis", "mahalanobis_pp", "df_mahalanobis_pp", "fused"),
]


class Difference(NamedTuple):
    """One setting in two configs."""

    now: Any
    saved: Any


@dataclass(frozen=True)
class Settings:
    """A whole config, as `config.yaml` holds it."""

    text: str
    given: frozenset[str] = frozenset()  # the plain keys that a command set itself, rather than left at their defaults
    contents: Mapping[str, str] = field(default_factory=dict)  # see `contents_of`

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        """From its parsed form."""
        return cls(yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True))

    @cached_property
    def config(self) -> dict[str, Any]:
        """The parsed form, not to be changed."""
        return parse_yaml(self.text)

    @cached_property
    def values(self) -> dict[str, Any]:
        """By plain key."""
        values = plain_settings(self.config)
        if "method" in values and values.get("model.class_path"):
            values["method"] = method_name(values["method"], values["model.class_path"])
        return values

    @cached_property
    def identifying(self) -> dict[str, Any]:
        """The values that set runs apart, with digests in the place of the names of weights and code."""
        values = self.values | dict(self.contents)
        if values.get("data.source_domains") and not values.get("data.target_domain"):
            values["data.source_domains"] = None  # they only choose the targets, which have a column of their own
        return {
            key: value
            for key, value in values.items()
            if not _is_under(key, [*_OF_NEITHER, *_NOT_IN_THE_HASH])
            and not (key in ADDED and value == ADDED[key].before)
        }

    def group(self, record: RunRecord) -> str:
        """The `settings` key of reports, sweeps and W&B: equal for runs that differ only in seed and target."""
        data = [record.data_fingerprint, record.data_variant or {}, record.earlier_lengths]
        described = json.dumps(
            [self.identifying, data, record.ood_fingerprint, sorted(record.ood_sets)], sort_keys=True
        )
        return hashlib.blake2b(described.encode(), digest_size=16).hexdigest()[:10]

    def identified(self, record: RunRecord) -> RunRecord:
        """The record, with the keys and the digests that follow from these settings."""
        method = self.values.get("method", record.method)
        return replace(record, method=method, settings=self.group(record), contents=dict(self.contents))

    def has_content(self, key: str, stored: str) -> bool:
        """Whether the weights or the code under a key, if they are at hand, are those that a run has a digest of."""
        return self.contents.get(key, stored) == stored or sliced_digest_of(key, self.values[key]) == stored

    def contents_shared_with(self, other: "Settings") -> dict[str, str]:
        """The other's digests, for the weights and the code that both configs name."""
        return {key: digest for key, digest in other.contents.items() if other.values.get(key) == self.values.get(key)}

    def with_evaluation(self, ood: Mapping[str, Any]) -> Self:
        """The same training, with another `ood` section whose weights and code are as they are now."""
        new = self.of(self.config | {"ood": dict(ood)})
        now = contents_of(new.values)
        evaluating = {key: digest for key, digest in now.items() if _is_under(key, ["ood"])}
        return replace(new, contents=now | new.contents_shared_with(self) | evaluating)

    def portable(self) -> Self:
        """Without the devices that it was trained on."""
        dropped = set(_MACHINE_TRAINER_KEYS) - {"default_root_dir", "enable_progress_bar"}
        return self.of(self.config | {"trainer": {k: v for k, v in self.config["trainer"].items() if k not in dropped}})

    def training_changes(self, saved: "Settings") -> dict[str, Difference]:
        """What would make this another training than the saved one. A time limit only pauses one with a length."""
        has_length = any(_bound(self.values.get(key)) < math.inf for key in LENGTHS)
        apart = ["ood", "trainer.max_time"] if has_length else ["ood"]
        return {key: pair for key, pair in self._changes(saved).items() if not _is_under(key, apart)}

    def evaluation_changes(self, saved: "Settings") -> dict[str, Difference]:
        """What calls for evaluating the saved run again. A default table that has grown since does not."""
        changes = {key: pair for key, pair in self._changes(saved).items() if _is_under(key, ["ood"])}
        if "ood.detectors" not in self.given and saved.values.get("ood.detectors") == _FIRST_DEFAULT_DETECTORS:
            changes.pop("ood.detectors", None)
        return changes

    def dropped_rows(self, saved: "Settings") -> list[str]:
        """The detectors, shifts and percentiles that the saved run asked for, and these settings do not."""
        own = self._rows()
        return [row for row in saved._rows() if row not in own]

    def _rows(self) -> list[str]:
        ood = self.config.get("ood", {})
        percentiles = [f"percentile {percentile:g}" for percentile in ood.get("percentiles") or ()]
        named = [name for key in ("detectors", "custom", "shifts", "shifted_folders") for name in ood.get(key) or ()]
        return list(dict.fromkeys([*named, *percentiles]))

    def resuming_conflicts(self, saved: "Settings") -> dict[str, Difference]:
        """The training changes, less a greater length: a run may be trained on."""
        changes = self.training_changes(saved).items()
        return {key: pair for key, pair in changes if key not in LENGTHS or _bound(pair.now) < _bound(pair.saved)}

    def testing_conflicts(self, saved: "Settings") -> dict[str, Difference]:
        """The changes that contradict a checkpoint's network or its splits."""
        changes = replace(self, contents={})._changes(saved)
        changes.pop("model.inference_mask", None)  # it changes how the weights are read, and not the weights
        return {key: pair for key, pair in changes.items() if _is_under(key, _NETWORK_AND_SPLITS)}

    def has_data_of(self, saved: "Settings") -> bool:
        """Whether both name the same place, which is all that can be known without reading the data."""
        return all(self.values.get(key) == saved.values.get(key) for key in _LOCATIONS)

    def _changes(self, saved: "Settings") -> dict[str, Difference]:
        theirs, changes = saved._comparable(), {}
        for key, value in self._comparable().items():
            if key in theirs:
                earlier = theirs[key]
            elif key in ADDED and value != ADDED[key].default:
                earlier = ADDED[key].before
            elif key not in ADDED and key in self.given:  # such as a new argument of a user's own class
                earlier = None
            else:  # an option that the saved run did not know, left alone
                continue
            if value != earlier:
                changes[key] = Difference(value, earlier)
        for key in self.contents.keys() & saved.contents.keys():
            if self.has_content(key, saved.contents[key]):  # wherever it is by now
                changes.pop(key, None)
            else:
                changes.setdefault(key, Difference(f"{self.values[key]}, edited or replaced", saved.values[key]))
        return changes

    def _comparable(self) -> dict[str, Any]:
        values = {key: v for key, v in self.values.items() if not _is_under(key, [*_OF_NEITHER, *_COMPARED_WHOLE])}
        for key in _COMPARED_WHOLE:
            section, _, name = key.rpartition(".")
            values[key] = (self.config.get(section, {}) if section else self.config).get(name) or None
        return values


def shipped_values(name: str) -> dict[str, Any]:
    """What `configs/<name>.yaml` sets, with its recipe, by plain key. It is empty if there is no such file."""
    file = find_config(f"configs/{name}.yaml")
    content = read_yaml(file) if file.is_file() else {}
    recipe, _ = (content.pop(section, {}) for section in RECIPE_SECTIONS)
    return plain_settings(recipe if isinstance(recipe, dict) else {}) | plain_settings(content)


def method_name(given: str, class_path: str) -> str:
    """A shipped method's name is kept for its own class: any other is named for itself."""
    if shipped_values(f"method/{given}").get("model.class_path", class_path) == class_path:
        return given
    name = class_path.rpartition(".")[2]
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name.removesuffix("Module") or name).lower()
    if class_path.startswith("dfc."):
        return _METHOD_OF_MODULE.get(name, words)
    return class_path if shipped_values(f"method/{words}") else words


def refuse_conflicts(conflicts: Mapping[str, Difference], source: object) -> None:
    """Name each one, if there are any."""
    if conflicts:
        lines = [f"  {key}: {pair.now!r} now, {pair.saved!r} before" for key, pair in conflicts.items()]
        heading, advice = f"These settings conflict with those of {source}:", "Change them back, or start a new run."
        raise DfcError("\n".join([heading, *lines, advice]))


def dropping_notice(rows: Iterable[str]) -> str:
    """For a repeated command, whose own `--ood.*` settings replace those that `dfc evaluate` has added."""
    return (
        f"This command does not ask for {', '.join(dict.fromkeys(rows))}, so running it removes those rows from the "
        "results. They are kept in earlier/, and you can add them again with `dfc evaluate`."
    )


def _bound(length: int | None) -> float:
    return math.inf if length in (None, -1) else length


def _is_under(key: str, sections: Iterable[str]) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)
