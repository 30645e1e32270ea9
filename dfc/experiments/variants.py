"""Naming the runs of one method that may not be averaged together, by what sets them apart."""

import inspect
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, Self

import pandas as pd

from dfc.configs import plain_settings, read_yaml
from dfc.locations import find_config
from dfc.runs.folder import RunFolder
from dfc.runs.settings import ADDED, Settings

_MOST_CHANGES, _LONGEST_VALUE = 4, 32  # in a name


@dataclass(frozen=True)
class Variant:
    """A method, and how some of its runs differ from the others."""

    recipe: str
    is_quick: bool = False
    changes: tuple[tuple[str, str], ...] = ()  # plain keys, with their values as text
    other: str = ""  # a difference that no setting shows, such as the images

    def without(self, keys: Collection[str]) -> Self:
        """The variant that leaves those settings alone."""
        return replace(self, changes=tuple(change for change in self.changes if change[0] not in keys))

    def name(self, *, marks_quick: bool) -> str:
        """Such as `insure (training_mask=soft)`."""
        words = [f"{_short_key(key)}={_short_value(value)}" for key, value in self.changes[:_MOST_CHANGES]]
        if len(self.changes) > _MOST_CHANGES:
            words.append(f"{len(self.changes) - _MOST_CHANGES} more")
        words = [*(["quick"] if self.is_quick and marks_quick else []), *words, *filter(None, [self.other])]
        return f"{self.recipe} ({', '.join(words)})" if words else self.recipe

    @property
    def is_told_by_name(self) -> bool:
        """Whether the name holds every change in full."""
        is_whole = all(_short_value(value) == value for _, value in self.changes)
        return is_whole and len(self.changes) <= _MOST_CHANGES and not self.other


@dataclass(frozen=True)
class _Group:
    """One dataset's runs that differ in the seed and the target alone."""

    runs: pd.DataFrame
    values: dict[str, Any]

    @property
    def first(self) -> pd.Series:
        return self.runs.iloc[0]

    @property
    def is_quick(self) -> bool:
        return self.values.get("quick") is True

    def text(self, key: str) -> str:
        return _as_text(self.values.get(key))


def compared_values(settings: Settings | None) -> dict[str, Any]:
    """A run's settings by plain key, with those that its release lacked as they then behaved."""
    if settings is None:
        return {}
    return {key: added.before for key, added in ADDED.items()} | without_implied_sources(settings).values


def without_implied_sources(settings: Settings) -> Settings:
    """Sources that are given with no target only choose the targets, which the tables already set apart."""
    values = settings.values
    if values.get("data.source_domains") and not values.get("data.target_domain"):
        return Settings.of(values | {"data.source_domains": None})
    return settings


def differing_keys(ours: dict[str, Any], theirs: dict[str, Any]) -> list[str]:
    """The settings whose difference keeps two runs from being averaged."""

    def key_with(key: str, values: dict[str, Any]) -> str:
        return Settings.of({key: values.get(key)}).group({"data_fingerprint": ""})

    unequal = [key for key in sorted(ours | theirs) if ours.get(key) != theirs.get(key)]
    return [key for key in unequal if key_with(key, ours) != key_with(key, theirs)]


def name_variants(runs: pd.DataFrame) -> pd.DataFrame:
    """Each run's `variant`, and its name as `method`. A name means the same on every dataset."""
    named = []
    for recipe, own in runs.assign(sets=_ood_choice(runs)).groupby("recipe"):
        groups = [
            _Group(members, compared_values(RunFolder(members["folder"].iloc[0]).settings()))
            for _, members in own.groupby(["dataset", "settings", "sets"])
        ]
        groups.sort(key=lambda group: (group.first["was_trained_on"], -len(group.runs)))
        marks_quick = any(a.is_quick != b.is_quick for a, b in _rivals(groups))
        holders: dict[tuple[str, str], _Group] = {}
        # The quick preset changes a dozen settings at once, so quick runs are compared with each other.
        for is_quick in (False, True):
            alike = [group for group in groups if group.is_quick == is_quick]
            for group, changes in zip(alike, _changes(recipe, alike), strict=True):
                variant = _unique(Variant(recipe, is_quick, changes), group, holders, marks_quick=marks_quick)
                columns = {"variant": variant, "method": variant.name(marks_quick=marks_quick)}
                named.append(pd.DataFrame([columns] * len(group.runs), index=group.runs.index))
    return pd.concat(named)


def _ood_choice(runs: pd.DataFrame) -> pd.Series:
    """0 for a setting's usual OOD images, and so on. They may differ between targets, so each is compared alone."""
    tested = runs.assign(images=runs["ood_sets"] + " " + runs["ood_fingerprint"])
    return tested.groupby(["dataset", "recipe", "target_domain", "settings"])["images"].transform(
        lambda found: found.map({name: place for place, name in enumerate(found.value_counts().index)})
    )


def _rivals(groups: Sequence[_Group]) -> list[tuple[_Group, _Group]]:
    return [(a, b) for a, b in combinations(groups, 2) if a.first["dataset"] == b.first["dataset"]]


def _changes(recipe: str, groups: Sequence[_Group]) -> list[tuple[tuple[str, str], ...]]:
    """For each group, the settings that vary within some dataset and at which it is not the usual one."""
    contested: dict[str, set[str]] = {}
    for a, b in _rivals(groups):
        for key in differing_keys(a.values, b.values):
            contested.setdefault(key, set()).update((a.text(key), b.text(key)))
    changes: list[list[tuple[str, str]]] = [[] for _ in groups]
    for key, seen in sorted(contested.items()):
        for own, group, usual in zip(changes, groups, _usual(recipe, key, groups), strict=True):
            if group.text(key) in seen - {usual}:
                own.append((key, group.text(key)))
    return list(map(tuple, changes))


def _usual(recipe: str, key: str, groups: Sequence[_Group]) -> list[str | None]:
    """For each group, the value that goes unsaid: the recipe's if any run has it, or else the one that most share."""
    defaults: list[str | None] = [_as_text(_default(recipe, key, group)) for group in groups]
    if any(group.text(key) == default for group, default in zip(groups, defaults, strict=True)):
        return defaults
    (commonest, most), (_, next_most) = Counter(group.text(key) for group in groups).most_common(2)
    return [commonest if most > next_most else None] * len(groups)


def _default(recipe: str, key: str, group: _Group) -> Any:
    """As the method's file sets it, or else the dataset's, or else the model's class."""
    for name in (f"configs/method/{recipe}.yaml", f"configs/{group.first['dataset']}.yaml"):
        if (file := find_config(name)).is_file() and key in (values := plain_settings(read_yaml(file))):
            return values[key]
    section, _, argument = key.partition(".")
    package, _, name = str(group.values.get("model.class_path")).rpartition(".")
    if section == "model" and package.startswith("dfc.models"):  # a user's own class is not imported
        from dfc import models  # it brings Lightning, which most reports can do without

        for ancestor in getattr(models, name, object).__mro__:
            if argument in (parameters := inspect.signature(vars(ancestor).get("__init__", _no_arguments)).parameters):
                return parameters[argument].default
    return ADDED[key].default if key in ADDED else None


def _no_arguments() -> None:
    """Stands for the constructor of a class that has none of its own."""


def _unique(variant: Variant, group: _Group, holders: dict[tuple[str, str], _Group], *, marks_quick: bool) -> Variant:
    """The variant, with a further word if its name is taken on this dataset. `holders` gains it."""

    def holder_of(candidate: Variant) -> _Group:
        return holders.setdefault((group.first["dataset"], candidate.name(marks_quick=marks_quick)), group)

    if (holder := holder_of(variant)) is group:
        return variant
    reason = _hidden_difference(group, holder)
    variant, number = replace(variant, other=reason), 1
    while holder_of(variant) is not group:
        number += 1
        variant = replace(variant, other=f"{reason} {number}")
    return variant


def _hidden_difference(group: _Group, holder: _Group) -> str:
    ours, theirs = group.first, holder.first
    if ours["settings"] == theirs["settings"]:
        return "other OOD images" if ours["ood_sets"] == theirs["ood_sets"] else "other OOD sets"
    if differing_keys(group.values, holder.values):
        return "other settings"
    return "trained on" if ours["was_trained_on"] else "other data"


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return "+".join(map(_as_text, value)) or "none"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return f"{value:.12g}" if isinstance(value, int | float) else str(value)


def _short_key(key: str) -> str:
    return key.removeprefix("model.").removeprefix("trainer.")


def _short_value(value: str) -> str:
    return value if len(value) <= _LONGEST_VALUE else f"…{value[1 - _LONGEST_VALUE :]}"  # paths differ at their ends
