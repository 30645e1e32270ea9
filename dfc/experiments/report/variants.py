"""Naming the runs of one method that may not be averaged together, by what sets them apart."""

import inspect
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, product
from statistics import multimode
from typing import Any, Self

import pandas as pd

from dfc.runs.settings import ADDED, Settings, shipped_values

_MOST_CHANGES, _LONGEST_VALUE = 4, 32  # in a name


@dataclass(frozen=True)
class Variant:
    """A method, and how some of its runs differ from the others."""

    method: str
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
        return f"{self.method} ({', '.join(words)})" if words else self.method

    @property
    def is_told_by_name(self) -> bool:
        """Whether the name holds every change in full."""
        is_whole = all(_short_value(value) == value for _, value in self.changes)
        return is_whole and len(self.changes) <= _MOST_CHANGES and not self.other


@dataclass(frozen=True, eq=False)
class _Group:
    """One dataset's runs that differ in the seed and the target alone."""

    runs: pd.DataFrame

    @cached_property
    def first(self) -> pd.Series:
        return self.runs.iloc[0]

    @cached_property
    def values(self) -> dict[str, Any]:
        return shown_values(self.first["config"])

    @property
    def method(self) -> str:
        return self.first["method"]

    @property
    def is_quick(self) -> bool:
        return self.values.get("quick") is True

    def text(self, key: str) -> str:
        return as_text(self.values.get(key))


def shown_values(settings: Settings) -> dict[str, Any]:
    """A run's settings by plain key. Those that its release lacked are as they then behaved."""
    digested = {key: f"{settings.values.get(key)}@{digest[:6]}" for key, digest in settings.contents.items()}
    return {key: added.before for key, added in ADDED.items()} | settings.values | settings.identifying | digested


def differing_keys(ours: Settings, theirs: Settings) -> list[str]:
    """The settings whose difference keeps two runs from being averaged."""
    one, other = ours.identifying, theirs.identifying
    return [key for key in sorted(one | other) if one.get(key) != other.get(key)]


def name_variants(runs: pd.DataFrame) -> pd.DataFrame:
    """The name of each run's `variant`, and its `definition`. A name means the same on every dataset."""
    groups = [_Group(members) for _, members in runs.groupby(["method", "dataset", "settings"])]
    groups.sort(
        key=lambda group: (group.first["was_trained_on"], -len(group.runs), group.first["started"], group.first["run"])
    )
    partly_quick = {a.method for a, b in _rivals(groups) if a.is_quick != b.is_quick}
    # The quick preset changes a dozen settings at once, so quick runs are compared with each other.
    changes = _changes([group for group in groups if group.is_quick])
    changes |= _changes([group for group in groups if not group.is_quick])

    named, holders = [], dict[tuple[str, str], _Group]()
    for group in groups:
        marks_quick = group.method in partly_quick
        variant = Variant(group.method, group.is_quick, tuple(sorted(changes[group].items())))
        variant = _unique(variant, group, holders, marks_quick=marks_quick)
        columns = {"definition": variant, "variant": variant.name(marks_quick=marks_quick)}
        named.append(pd.DataFrame([columns] * len(group.runs), index=group.runs.index))
    return pd.concat(named)


def _rivals(groups: Sequence[_Group]) -> list[tuple[_Group, _Group]]:
    """The pairs that need different names."""
    pairs = combinations(groups, 2)
    return [(a, b) for a, b in pairs if a.method == b.method and a.first["dataset"] == b.first["dataset"]]


def _changes(groups: Sequence[_Group]) -> dict[_Group, dict[str, str]]:
    """For each group, the settings that vary within some dataset and at which it is not the usual one."""
    contested: dict[tuple[str, str], set[str]] = {}
    for a, b in _rivals(groups):
        for key in differing_keys(a.first["config"], b.first["config"]):
            contested.setdefault((a.method, key), set()).update((a.text(key), b.text(key)))
    changes: dict[_Group, dict[str, str]] = {group: {} for group in groups}
    for (method, key), seen in contested.items():
        for group, usual in _usual(key, [group for group in groups if group.method == method]).items():
            if group.text(key) in seen - {usual}:
                changes[group][key] = group.text(key)

    # What one method's name says, another's says too, or `erm` beside `insure (lr=0.1)` would hide the same rate.
    said = {change for own in changes.values() for change in own.items()}
    for group, (key, value) in product(groups, said):
        has_it = key in group.values and key not in ADDED and group.text(key) == value  # ADDED is filled in for all
        if has_it and (group.method, key) not in contested and value != as_text(_default(key, group)):
            changes[group][key] = value
    return changes


def _usual(key: str, groups: Sequence[_Group]) -> dict[_Group, str | None]:
    """For each group, the value that its name leaves out: the recipe's if any run has it, or else the commonest."""
    defaults: dict[_Group, str | None] = {group: as_text(_default(key, group)) for group in groups}
    if any(group.text(key) == default for group, default in defaults.items()):
        return defaults
    commonest = multimode(group.text(key) for group in groups)
    return dict.fromkeys(groups, commonest[0] if len(commonest) == 1 else None)


def _default(key: str, group: _Group) -> Any:
    """As the method's file sets it, or else the dataset's, or else the model's class."""
    if key in (values := shipped_values(group.first["dataset"]) | shipped_values(f"method/{group.method}")):
        return values[key]
    section, _, argument = key.partition(".")
    package, _, name = str(group.values.get("model.class_path")).rpartition(".")
    if section == "model" and package.startswith("dfc.models"):  # a user's own class is not imported
        from dfc import models  # it brings Lightning, which most reports can do without

        for ancestor in getattr(models, name, object).__mro__:
            if argument in (parameters := inspect.signature(ancestor).parameters):
                return parameters[argument].default
    return ADDED[key].default if key in ADDED else None


def _unique(variant: Variant, group: _Group, holders: dict[tuple[str, str], _Group], *, marks_quick: bool) -> Variant:
    """The variant, with a further word if its name is taken on this dataset. `holders` gains it."""

    def holder_of(candidate: Variant) -> _Group:
        return holders.setdefault((group.first["dataset"], candidate.name(marks_quick=marks_quick)), group)

    if (holder := holder_of(variant)) is group:
        return variant
    reason = hidden_difference(group.first, holder.first)
    variant, number = replace(variant, other=reason), 1
    while holder_of(variant) is not group:
        number += 1
        variant = replace(variant, other=f"{reason} {number}")
    return variant


def hidden_difference(ours: pd.Series, theirs: pd.Series) -> str:
    """In two or three words, what sets one run apart from another of the same name."""
    if differing_keys(ours["config"], theirs["config"]):
        return "other settings"
    if ours["was_trained_on"]:
        return "trained on"
    if ours["ood_sets"] != theirs["ood_sets"]:
        return "other OOD sets"
    return "other OOD images" if ours["ood_fingerprint"] != theirs["ood_fingerprint"] else "other data"


def as_text(value: Any) -> str:
    """A setting's value, as names and tables print it."""
    if isinstance(value, list):
        return "+".join(map(as_text, value)) or "none"
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    return f"{value:.12g}" if isinstance(value, int | float) else str(value)


def _short_key(key: str) -> str:
    return key.removeprefix("model.").removeprefix("trainer.")


def _short_value(value: str) -> str:
    return value if len(value) <= _LONGEST_VALUE else f"…{value[1 - _LONGEST_VALUE :]}"  # paths differ at their ends
