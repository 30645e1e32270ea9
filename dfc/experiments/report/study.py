"""The finished runs below some folders, read into frames and sorted into groups that may be averaged."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import pandas as pd

from dfc.common.csv_cells import from_cell
from dfc.errors import DfcError, suggestion
from dfc.evaluation import shift_table
from dfc.experiments.report import published
from dfc.experiments.report.found import Found
from dfc.experiments.report.glossary import base_of
from dfc.experiments.report.labels import DETECTORS, DOMAIN_BENCH
from dfc.experiments.report.variants import differing_keys, hidden_difference, name_variants, shown_values
from dfc.ood.metrics import METRICS
from dfc.ood.results import IN_TARGET, SHIFT_PREFIX
from dfc.runs import record
from dfc.runs.folder import RunFolder
from dfc.runs.record import RunRecord
from dfc.runs.settings import Settings

KEYS = ["variant" if key == "method" else key for key in record.KEYS]


class _Columns(NamedTuple):
    text: list[str]
    numbers: list[str]
    added: tuple[str, ...] = ()  # numbers that older runs lack


_TABLES = {
    "results": _Columns(["detector", "ood_set", "ood_kind"], ["n_id", "n_ood", *METRICS], ("oscr",)),
    "held_out": _Columns(["detector", "label"], ["n_id", "n_ood", *METRICS, "oscr"]),
    "accuracy": _Columns(["domain", "split"], ["accuracy"], ("n",)),
    "collapse": _Columns(["features", "reader"], ["bits", "error"], ("effective_rank",)),
    "shift": _Columns(["shift", "shift_kind", "detector"], ["n", "accuracy", "false_alarm_rate", *shift_table.FIGURES]),
}
_BY_DETECTOR = ("results", "held_out", "shift")
_HELD_OUT_OF = {"val": "adjacent_val", "test": "adjacent"}  # where a given part's held-out classes go
_USUAL_CHOICE = {"fit": "the highest val/accuracy", "test": "the user, as --ckpt_path"}
_BUDGET = {
    "model.backbone": "{}",
    "data.image_size": "{} px",
    "trainer.max_epochs": "{} epoch(s)",
    "trainer.max_steps": "{} steps",
    "data.max_images": "at most {} images",
}
_FINGERPRINTS = ["data_fingerprint", "splits_fingerprint", "ood_fingerprint"]
_OF_EVERY_ROW = [*KEYS, "method", "definition", "task", "held_out_classes", "ood_sets", *_FINGERPRINTS]
_CAUSES = {
    "trained on": "its training was extended after it had finished",
    "other OOD images": "its tuning set or its OOD sets hold other images",
    "other data": "its images, their splits or their cropping differ",
}


class _Run(NamedTuple):
    folder: RunFolder
    name: str
    record: RunRecord
    config: Settings


@dataclass(frozen=True)
class Study:
    """`method` is that which a run recorded, and `variant` tells its settings apart, as in `supcon (lr=0.1)`.

    Within a dataset, variant and target domain, runs differ in the seed alone. `task` names a dataset with its target.
    """

    runs: pd.DataFrame
    results: pd.DataFrame
    held_out: pd.DataFrame
    accuracy: pd.DataFrame
    collapse: pd.DataFrame
    shift: pd.DataFrame
    notes: list[str]
    unlike_published: list[str]  # those of the notes that must go wherever a published figure does

    @property
    def custom_detectors(self) -> set[str]:
        """The names of the users' own."""
        return set().union(*self.runs["custom_detectors"])

    def with_only(self, detectors: Collection[str]) -> Self:
        """Without the other detectors' figures, if any are named."""
        if not detectors:
            return self
        known = sorted(set(self.results["detector"]))
        for name in detectors:
            if name not in known:
                listed = ", ".join(known) or "none"
                raise DfcError(f"No run has the detector {name!r}.{suggestion(name, known)} They have: {listed}.")
        kept = {name: (rows := getattr(self, name))[rows["detector"].isin(["", *detectors])] for name in _BY_DETECTOR}
        return replace(self, **kept)

    def is_chosen(self, tasks: pd.Series, variants: pd.Series) -> list[bool]:
        """For each pair: whether validation images would choose that variant of its method, on the seeds of all."""
        chosen = set()
        for (task, _), rows in self.accuracy.query("split == 'val'").groupby(["task", "method"]):
            means = rows.pivot_table("accuracy", ["seed", "splits_fingerprint"], "variant").dropna().mean().round(9)
            if means.max() > means.min():
                chosen |= {(task, variant) for variant in means.index[means == means.max()]}
        return [pair in chosen for pair in zip(tasks, variants, strict=True)]


def read_study(folders: Found) -> Study:
    """The finished runs, with each seed of a setting counted once."""
    found, assumed = _with_older_runs_joined([_open(folder, name) for folder, name in folders.finished.items()])
    found.sort(key=lambda run: (*run.record.keys.values(), run.folder.precedence))
    runs = pd.DataFrame(map(_describe, found))
    repeated = runs.duplicated(list(record.KEYS))
    remarks = {
        "Left out because they are unfinished": folders.unfinished,
        "Left out because they repeat a seed that is already counted": list(runs["run"][repeated]),
        "Assumed to have the weights and code of the newer seeds, because their release did not record them": assumed,
    }
    notes = [f"{remark}: {some(names)}." for remark, names in remarks.items() if names]
    runs = runs[~repeated].reset_index(drop=True)
    files = {name: [_read_rows(RunFolder(folder), name) for folder in runs["folder"]] for name in _TABLES}
    for name in _BY_DETECTOR:
        files[name] = list(map(_mark_own, files[name], runs["custom_detectors"]))
    runs["custom_detectors"] = [{_own_name(name, own) for name in own} for own in runs["custom_detectors"]]
    runs["ood_sets"] = [
        ", ".join(sorted(set(rows["ood_set"][rows["ood_kind"] != IN_TARGET]))) for rows in files["results"]
    ]
    files["shift"] = list(map(_with_site_versions, files["shift"], runs["set_fingerprints"]))
    runs = runs.join(name_variants(runs))
    runs["task"] = runs["dataset"] + runs["target_domain"].map(lambda target: f" → {target}" if target else "")
    keys = runs[_OF_EVERY_ROW]
    frames = {
        stem: pd.concat(parts, keys=runs.index).droplevel(1).join(keys).reset_index(drop=True)
        for stem, parts in files.items()
    }
    frames["shift"] = _told_apart(frames["shift"])
    unlike_published = _unlike_published(runs)
    return Study(runs, **frames, notes=notes + unlike_published + _caveats(runs), unlike_published=unlike_published)


def _open(folder: RunFolder, name: str) -> _Run:
    if not folder.table("accuracy").exists() and not folder.table("results").exists():
        raise DfcError(f"{folder} is marked finished, but holds no results. `dfc evaluate {folder}` writes them again.")
    return _Run(folder, name, folder.current_record(), folder.settings() or Settings("{}"))


def _with_older_runs_joined(runs: list[_Run]) -> tuple[list[_Run], list[str]]:
    """Older releases recorded less. Such a run joins newer ones if exactly one of their settings could be its own.

    Also gives the names of those whose weights or code are thereby assumed.
    """
    joined, assumed = [], []
    newer = [run for run in runs if run.record.contents or run.record.data_variant]
    for run in runs:
        rivals = [] if run.record.started else [new for new in newer if new.record.dataset == run.record.dataset]
        rivals = [new for new in rivals if new.record.started or new.record.settings != run.record.settings]
        guesses = [(_completed_from(run, new), new) for new in rivals]
        fitting = {one.record.settings: one for one, new in guesses if one.record.settings == new.record.settings}
        joined.append(fitting.popitem()[1] if len(fitting) == 1 else run)
        assumed += [run.name] if joined[-1].record.contents != run.record.contents else []
    return joined, assumed


def _completed_from(old: _Run, new: _Run) -> _Run:
    def samples(run: _Run, part: str) -> set[str]:
        splits = run.folder.splits()
        rows = zip(splits.get("sample", []), splits.get("split", []), strict=True)
        return {sample for sample, split in rows if split in (part, _HELD_OUT_OF[part])}

    config = replace(old.config, contents=old.config.contents_shared_with(new.config) | old.record.contents)
    data_variant = old.record.data_variant
    if data_variant is None and set(new.record.data_variant or ()) == {"given_splits"}:
        has_same_parts = all(samples(old, part) == samples(new, part) for part in new.record.given_parts)
        data_variant = new.record.data_variant if has_same_parts else None
    return old._replace(config=config, record=config.identified(replace(old.record, data_variant=data_variant)))


def _describe(run: _Run) -> dict[str, Any]:
    record, values = run.record, run.config.values
    budget = [words.format(values[key]) for key, words in _BUDGET.items() if values.get(key) not in (None, -1)]
    if record.ood_fingerprint and "ood.filter_model" in values:
        budget.append(f"filter {values['ood.filter_model']} at {values.get('ood.filter_image_size')} px")
    return {
        **record.keys,
        **{key: getattr(record, key) for key in (*_FINGERPRINTS, "set_fingerprints", "started")},
        **{"run": run.name, "folder": run.folder.path, "config": run.config},
        "held_out_classes": ", ".join(map(str, record.held_out_classes)),
        "was_trained_on": bool(record.earlier_lengths),
        "custom_detectors": set(run.config.config.get("ood", {}).get("custom") or ()),
        "checkpoint_chosen_by": record.checkpoint_chosen_by or _USUAL_CHOICE[record.command],
        "training": ", ".join(budget),
        "version": record.versions.get("dfc", "unknown"),
        "commits": ", ".join(sorted(set(record.commits.values()))),
    }


def _with_site_versions(rows: pd.DataFrame, fingerprints: dict[str, str]) -> pd.DataFrame:
    return rows.assign(version=[fingerprints.get(SHIFT_PREFIX + name, "")[:6] for name in rows["shift"]])


def _told_apart(rows: pd.DataFrame) -> pd.DataFrame:
    """Shifts with names under which they may be averaged. A run's identity leaves out their images and their rate."""
    if rows.empty:
        return rows
    names = rows["shift"].where(rows["shift_kind"] != shift_table.TARGET, shift_table.TARGET)
    has_versions = rows.groupby(["dataset", names])["version"].transform("nunique") > 1
    names = names.mask(has_versions, names + " (images " + rows["version"] + ")")
    if rows["false_alarm_rate"].nunique() > 1:
        names += [f" (at {rate:g}%)" if pd.notna(rate) else "" for rate in rows["false_alarm_rate"]]
    return rows.assign(shift=names)


def _mark_own(rows: pd.DataFrame, custom: set[str]) -> pd.DataFrame:
    return rows.assign(detector=rows["detector"].map(lambda name: _own_name(name, custom)).astype("str"))


def _own_name(detector: str, custom: set[str]) -> str:
    """A user's detector with a built-in one's name must not get its published figures, nor pair with it."""
    base = base_of(detector)
    return detector.replace(base, f"own_{base}", 1) if base in custom and base in DETECTORS else detector


def _read_rows(run: RunFolder, name: str) -> pd.DataFrame:
    text, numbers, added = _TABLES[name]
    types = dict.fromkeys(text, "str") | dict.fromkeys([*numbers, *added], "float64")
    try:
        if (path := run.checked_result(name)) is None:
            return pd.DataFrame(columns=list(types)).astype(types)
        blank = {column: ["", "nan"] for column in [*numbers, *added]}
        rows = pd.read_csv(path, dtype=types, keep_default_na=False, na_values=blank)
        if missing := [column for column in [*text, *numbers] if column not in rows]:
            raise ValueError(f"it lacks the columns {', '.join(missing)}")
        rows = rows.reindex(columns=list(types))
    except (OSError, ValueError) as error:
        raise DfcError(f"Cannot read {run.table(name)}: {error}") from error
    if rows.duplicated(text).any():
        raise DfcError(f"{run.table(name)} has several rows for one {' and '.join(text)}.")
    return rows.assign(**{column: rows[column].map(from_cell) for column in text})


def _caveats(runs: pd.DataFrame) -> list[str]:
    notes = []
    for (dataset, _), group in runs.groupby(["dataset", "method"]):
        variants = dict(list(group.groupby("variant")))
        plainest = min(variants, key=len)
        first = variants[plainest]
        for variant, members in variants.items():
            definition = members["definition"].iloc[0]
            if variant != plainest and (not definition.is_told_by_name or _is_quick(first) != definition.is_quick):
                notes.append(f"On {dataset}, {variant} is kept apart from {plainest}: {_differences(members, first)}.")
    if (runs["variant"] != runs["method"]).any():
        notes.append("Brackets after a method's name say how those runs differ. Each name is averaged on its own.")
    for variant, group in runs[runs["ood_sets"] != ""].groupby("variant"):
        tasks = group.drop_duplicates("task").groupby("ood_sets")["task"].agg(list)
        if len(tasks) > 1:
            lists = "; ".join(f"{some(names)} ({sets})" for sets, names in tasks.items())
            notes.append(f"Means over datasets for {variant} span different OOD sets: {lists}.")
        if group.groupby("task")["seed"].agg(frozenset).nunique() > 1:
            notes.append(
                f"The datasets of {variant} have different seeds. A mean over datasets uses every run; "
                "its spread and intervals use the seeds that all of them have."
            )
    return notes


def _unlike_published(runs: pd.DataFrame) -> list[str]:
    notes = []
    groups = runs.groupby(["dataset", "variant"])
    quick = [f"{variant} on {dataset}" for (dataset, variant), members in groups if _is_quick(members)]
    if quick:
        notes.append(
            f"These runs used the quick preset, so they are not comparable with published figures: {some(quick)}."
        )
    if departures := _departures(runs):
        notes.append(f"These runs differ from the recipe behind the published figures: {some(departures, '; ', 12)}.")
    if fewer := sorted(set(runs["dataset"][(runs["target_domain"] != "") & (runs["held_out_classes"] != "")])):
        notes.append(f"Runs on {some(fewer)} hold out classes, so their accuracy is not comparable with DomainBed's.")
    sets = ", ".join(sorted(set(published.domain_bench()["ood_set"]) - {""}))
    unlike = runs[runs["dataset"].isin(DOMAIN_BENCH) & ~runs["ood_sets"].isin(["", sets])]
    for used, names in unlike.groupby("ood_sets")["dataset"].unique().items():
        notes.append(f"Runs on {some(list(names))} have the OOD sets [{used}]; published means are over [{sets}].")
    return notes


def _departures(runs: pd.DataFrame) -> list[str]:
    """For each group that gets published figures beside it, how its settings differ from its method's file."""
    departures = []
    datasets = {*DOMAIN_BENCH, *published.domainbed()["dataset"]}
    for (dataset, variant), members in runs[runs["dataset"].isin(datasets)].groupby(["dataset", "variant"]):
        changes = published.departures(members["config"].iloc[0].values, members["method"].iloc[0])
        if changes and not _is_quick(members):  # that has its own note
            departures.append(f"{variant} on {dataset} has {some(changes, most=3)}")
    return departures


def _differences(members: pd.DataFrame, first: pd.DataFrame) -> str:
    ours, theirs = members.iloc[0], first.iloc[0]
    if not (keys := differing_keys(ours["config"], theirs["config"])):
        sets = f"its OOD sets are [{ours['ood_sets']}], not [{theirs['ood_sets']}]"
        return _CAUSES.get(hidden_difference(ours, theirs), sets)
    new, old = shown_values(ours["config"]), shown_values(theirs["config"])
    changes = some([f"{key} is {new.get(key)}, not {old.get(key)}" for key in keys], "; ")
    return f"its settings are {ours['settings']}, not {theirs['settings']} ({changes})"


def _is_quick(members: pd.DataFrame) -> bool:
    return members["definition"].iloc[0].is_quick


def some(names: list[str], separator: str = ", ", most: int = 5) -> str:
    return separator.join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
