"""The finished runs below some folders, read into frames and sorted into groups that may be averaged."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from dfc.errors import DfcError
from dfc.experiments import published
from dfc.experiments.found import Found, find_runs
from dfc.experiments.labels import DOMAIN_BENCH
from dfc.experiments.variants import compared_values, differing_keys, name_variants, without_implied_sources
from dfc.ood.metrics import METRICS
from dfc.runs import folder as run_folder
from dfc.runs.folder import RunFolder
from dfc.sheets import from_cell

KEYS = list(run_folder.KEYS)


class _Columns(NamedTuple):
    text: list[str]
    numbers: list[str]
    added: tuple[str, ...] = ()  # numbers that older runs lack


_TABLES = {
    "results": _Columns(["detector", "ood_set", "ood_kind"], list(METRICS)),
    "accuracy": _Columns(["domain", "split"], ["accuracy"]),
    "collapse": _Columns(["features", "reader"], ["bits", "error"], ("effective_rank",)),
}
_SAME_AUROC = 0.01  # points by which one checkpoint may differ between devices
_HELD_OUT_OF = {"val": "adjacent_val", "test": "adjacent"}  # where a given part's held-out classes go
_USUAL_CHOICE = {"fit": "the highest val/accuracy", "test": "the user, as --ckpt_path"}
_BUDGET = {
    "model.backbone": "{}",
    "data.image_size": "{} px",
    "trainer.max_epochs": "{} epoch(s)",
    "trainer.max_steps": "{} steps",
    "data.max_images": "at most {} images",
}
_OF_EVERY_ROW = [*KEYS, "recipe", "variant", "task", "held_out_classes", "data_fingerprint", "ood_sets"]


@dataclass(frozen=True)
class Study:
    """`method` is a variant's name, such as `supcon (lr=0.1)`, and `recipe` the method that the run recorded.

    Within a dataset, method and target domain, runs differ in the seed alone. `task` names a dataset with its target.
    """

    runs: pd.DataFrame
    results: pd.DataFrame
    accuracy: pd.DataFrame
    collapse: pd.DataFrame
    notes: list[str]
    unlike_published: list[str]  # those of the notes that must go wherever a published figure does

    @property
    def custom_detectors(self) -> set[str]:
        """The names of the users' own."""
        return set().union(*self.runs["custom_detectors"])


def load_study(roots: Sequence[Path]) -> Study:
    """Every finished run below the roots, with each seed of a setting counted once."""
    return read_study(find_runs(roots))


def read_study(folders: Found) -> Study:
    """The same, for runs that are already found."""
    found, unfinished = _in_order_of_precedence(folders), folders.unfinished
    repeated = found.duplicated(KEYS)
    left_out = {"unfinished": unfinished, "repeating a seed that is already counted": list(found["run"][repeated])}
    notes = [f"Left out as {reason}: {_some(names)}." for reason, names in left_out.items() if names]
    runs = found[~repeated].reset_index(drop=True)
    files = {name: [_read_rows(RunFolder(folder), name) for folder in runs["folder"]] for name in _TABLES}
    notes += _add_tested_detectors(runs, found[repeated], files["results"])
    runs["ood_sets"] = [", ".join(sorted(set(rows["ood_set"]))) for rows in files["results"]]
    runs = runs.rename(columns={"method": "recipe"})
    runs = runs.join(name_variants(runs))
    runs["task"] = runs["dataset"] + runs["target_domain"].map(lambda target: f" → {target}" if target else "")
    keys = runs[_OF_EVERY_ROW]
    frames = {
        stem: pd.concat(parts, keys=runs.index).droplevel(1).join(keys).reset_index(drop=True)
        for stem, parts in files.items()
    }
    unlike_published = _unlike_published(runs)
    return Study(runs, **frames, notes=notes + unlike_published + _caveats(runs), unlike_published=unlike_published)


def _in_order_of_precedence(folders: Found) -> pd.DataFrame:
    rows = [_describe(run) | {"run": name, "folder": run.path} for run, name in folders.finished.items()]
    _join_older_runs(rows)
    return pd.DataFrame(rows).sort_values([*KEYS, "command", "run"], ignore_index=True)  # fit before test


def _join_older_runs(rows: list[dict[str, Any]]) -> None:
    """In place. Older keys leave out given splits, so an older run joins newer ones with the same images there."""
    runs = [RunFolder(row["folder"]) for row in rows]
    older = [(row, run) for row, run in zip(rows, runs, strict=True) if "data_variant" not in run.record()]
    for row, run in zip(rows, runs, strict=True):
        record, settings = run.record(), run.settings() if older else None
        if settings is None or set(record.get("data_variant", ())) != {"given_splits"}:
            continue
        key_then = without_implied_sources(settings).group(record | {"data_variant": None})
        parts = [{part, _HELD_OUT_OF[part]} for part in record["given_parts"]]
        for old_row, old_run in older:
            if old_row["settings"] == key_then and all(old_run.samples_in(p) == run.samples_in(p) for p in parts):
                old_row["settings"] = row["settings"]


def _describe(run: RunFolder) -> dict[str, Any]:
    record, settings = run.record(), run.settings()
    if missing := [key for key in KEYS if record.get(key) is None]:
        raise DfcError(f"The record of {run} lacks {', '.join(missing)}.")
    if not run.table("accuracy").exists() and not run.table("results").exists():
        raise DfcError(f"{run} is marked finished, but holds no results. `dfc evaluate {run}` writes them again.")
    if settings is not None and "data_fingerprint" in record:  # derived anew, so that releases agree on it
        record["settings"] = without_implied_sources(settings).group(record)
    custom = settings and settings.config.get("ood", {}).get("custom")
    return {key: record[key] for key in KEYS} | {
        "command": record.get("command", "fit"),
        "held_out_classes": ", ".join(map(str, record.get("held_out_classes", []))),
        "data_fingerprint": record.get("data_fingerprint", ""),
        "was_trained_on": bool(record.get("earlier_lengths")),
        "custom_detectors": set(custom or ()),
        "ood_fingerprint": record.get("ood_fingerprint", ""),
        "classifier": record.get("encoders", {}).get("classifier", ""),
        "checkpoint_chosen_by": record.get("checkpoint_chosen_by") or _USUAL_CHOICE[record.get("command", "fit")],
        "training": _training(settings.values if settings else {}),
        "version": record.get("versions", {}).get("dfc", "unknown"),
    }


def _training(values: dict[str, Any]) -> str:
    """The network and the budget in words, as far as the config has them."""
    return ", ".join(words.format(values[key]) for key, words in _BUDGET.items() if values.get(key) not in (None, -1))


def _add_tested_detectors(runs: pd.DataFrame, repeats: pd.DataFrame, results: list[pd.DataFrame]) -> list[str]:
    """In place: a `test` that repeats a counted run, figures and all, still gives the detectors that only it has."""
    notes, alike = [], [*KEYS, "ood_fingerprint"]
    tests = repeats[repeats["command"] == "test"]
    for test in tests.merge(runs[alike].reset_index(names="place"), on=alike).itertuples():
        rows = _read_rows(RunFolder(test.folder), "results")
        added = rows[~rows["detector"].isin(results[test.place]["detector"])]
        shared = rows.merge(results[test.place], on=_TABLES["results"].text)
        is_same_checkpoint = (shared["auroc_x"] - shared["auroc_y"]).abs().max() < _SAME_AUROC
        networks = {test.classifier, runs["classifier"][test.place]} - {""}  # older runs record no fingerprint
        if len(added) and is_same_checkpoint and len(networks) < 2:
            results[test.place] = pd.concat([results[test.place], added], ignore_index=True)
            notes.append(f"Taken from {test.run} all the same: {_some(list(added['detector'].unique()))}.")
    return notes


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
    for (dataset, _), group in runs.groupby(["dataset", "recipe"]):
        variants = dict(list(group.groupby("method")))
        plainest = min(variants, key=len)
        first = variants[plainest]
        for method, members in variants.items():
            variant = members["variant"].iloc[0]
            if method != plainest and (not variant.is_told_by_name or _is_quick(first) != variant.is_quick):
                notes.append(f"On {dataset}, {method} is kept apart from {plainest}: {_differences(members, first)}.")
    if (runs["method"] != runs["recipe"]).any():
        notes.append("Brackets after a method's name say how those runs differ. Each name is averaged on its own.")
    for method, group in runs[runs["ood_sets"] != ""].groupby("method"):
        tasks = group.drop_duplicates("task").groupby("ood_sets")["task"].agg(list)
        if len(tasks) > 1:
            lists = "; ".join(f"{_some(names)} ({sets})" for sets, names in tasks.items())
            notes.append(f"Means over datasets for {method} span different OOD sets: {lists}.")
        if group.groupby("task")["seed"].agg(frozenset).nunique() > 1:
            notes.append(
                f"The datasets of {method} have different seeds. A mean over datasets uses every run; "
                "its spread and intervals use the seeds that all of them have."
            )
    return notes


def _unlike_published(runs: pd.DataFrame) -> list[str]:
    notes = []
    groups = runs.groupby(["dataset", "method"])
    quick = [f"{method} on {dataset}" for (dataset, method), members in groups if _is_quick(members)]
    if quick:
        notes.append(f"Made with the quick preset, so not comparable with published figures: {_some(quick)}.")
    if departures := _departures(runs):
        notes.append(f"Published figures are of another recipe than these runs: {_some(departures, '; ', 12)}.")
    if fewer := sorted(set(runs["dataset"][(runs["target_domain"] != "") & (runs["held_out_classes"] != "")])):
        notes.append(f"Runs on {_some(fewer)} hold out classes, so their accuracy is not comparable with DomainBed's.")
    sets = ", ".join(sorted(set(published.domain_bench()["ood_set"]) - {""}))
    unlike = runs[runs["dataset"].isin(DOMAIN_BENCH) & ~runs["ood_sets"].isin(["", sets])]
    for used, names in unlike.groupby("ood_sets")["dataset"].unique().items():
        notes.append(f"Runs on {_some(list(names))} have the OOD sets [{used}]; published means are over [{sets}].")
    return notes


def _departures(runs: pd.DataFrame) -> list[str]:
    """For each group that gets published figures beside it, how its settings differ from its method's file."""
    departures = []
    datasets = {*DOMAIN_BENCH, *published.domainbed()["dataset"]}
    for (dataset, method), variant in runs[runs["dataset"].isin(datasets)].groupby(["dataset", "method"]):
        settings = RunFolder(variant["folder"].iloc[0]).settings()
        changes = [] if settings is None else published.departures(settings.values, variant["recipe"].iloc[0])
        if changes and not _is_quick(variant):  # that has its own note
            departures.append(f"{method} on {dataset} has {_some(changes, most=3)}")
    return departures


def _differences(variant: pd.DataFrame, first: pd.DataFrame) -> str:
    ours, theirs = variant.iloc[0], first.iloc[0]
    if ours["settings"] == theirs["settings"]:
        if ours["ood_sets"] == theirs["ood_sets"]:
            return "its tuning set or its OOD sets hold other images"
        return f"its OOD sets are [{ours['ood_sets']}], not [{theirs['ood_sets']}]"
    new, old = (compared_values(RunFolder(run["folder"]).settings()) for run in (ours, theirs))
    keys = differing_keys(new, old)
    if not keys:
        return "its images, their splits or their cropping differ, or it was trained on after it had finished"
    changes = _some([f"{key} is {new.get(key)}, not {old.get(key)}" for key in keys], "; ")
    return f"its settings are {ours['settings']}, not {theirs['settings']} ({changes})"


def _is_quick(variant: pd.DataFrame) -> bool:
    return variant["variant"].iloc[0].is_quick


def _some(names: list[str], separator: str = ", ", most: int = 5) -> str:
    return separator.join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
