"""The finished runs below some folders, read into frames and sorted into groups that may be averaged."""

import glob
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from dfc import records
from dfc.errors import DfcError
from dfc.experiments import published
from dfc.experiments.labels import DOMAIN_BENCH
from dfc.records import flatten, read_record, read_yaml
from dfc.sheets import from_cell

KEYS = list(records.KEYS)
METRICS = ["fpr95", "fpr95_id_positive", "auroc", "aupr_in", "aupr_out"]
# File stem: its text columns, its numeric columns.
_FILES = {
    "results": (["detector", "ood_set", "ood_kind"], METRICS),
    "accuracy": (["domain", "split"], ["accuracy"]),
    "collapse": (["features", "reader"], ["bits", "error"]),
}
_PER_RUN = (
    "seed_everything",
    "run_name",
    "ckpt_path",
    "data.target_domain",
    "trainer.default_root_dir",
    "trainer.logger",
)


@dataclass(frozen=True)
class Study:
    """`method` is a variant's name, such as `supcon #2`, and `recipe` the method that the run recorded.

    Within a dataset, method and target domain, runs differ in the seed alone. `task` names a dataset with its target.
    """

    runs: pd.DataFrame
    results: pd.DataFrame
    accuracy: pd.DataFrame
    collapse: pd.DataFrame
    notes: list[str]


def load_study(roots: Sequence[Path]) -> Study:
    runs, notes = _find_runs(roots)
    files = {stem: [_read_rows(folder / f"{stem}.csv") for folder in runs["folder"]] for stem in _FILES}
    runs["ood_sets"] = [", ".join(sorted(set(rows["ood_set"]))) for rows in files["results"]]
    runs["recipe"], runs["method"] = runs["method"], _name_variants(runs)
    runs["task"] = runs["dataset"] + runs["target_domain"].map(lambda target: f" → {target}" if target else "")
    keys = runs[[*KEYS, "recipe", "task"]]
    frames = {
        stem: pd.concat(parts, keys=runs.index).droplevel(1).join(keys).reset_index(drop=True)
        for stem, parts in files.items()
    }
    return Study(runs, **frames, notes=notes + _caveats(runs))


def _find_runs(roots: Sequence[Path]) -> tuple[pd.DataFrame, list[str]]:
    folders: dict[Path, str] = {}
    for root in roots:
        if not root.is_dir():
            raise DfcError(f"{root} is not a folder. Give the folder that holds the runs, such as runs/.")
        # Path.rglob would pass over runs that are linked in from another disk.
        for name in sorted(glob.glob("**/run.json", root_dir=root, recursive=True)):  # noqa: PTH207
            folders.setdefault((root / name).parent.resolve(), str(root.resolve().name / Path(name).parent))
    rows, unfinished = [], []
    for folder, name in folders.items():
        record = read_record(folder)
        if record.get("finished") is not True:
            unfinished.append(name)
        elif missing := [key for key in KEYS if record.get(key) is None]:
            raise DfcError(f"{folder / 'run.json'} lacks {', '.join(missing)}.")
        elif not (folder / "accuracy.csv").exists() and not (folder / "results.csv").exists():
            raise DfcError(f"{folder} is marked finished, but holds neither accuracy.csv nor results.csv.")
        else:
            held_out = ", ".join(map(str, record.get("held_out_classes", [])))
            about = {"command": record.get("command", "fit"), "held_out_classes": held_out}
            about["ood_fingerprint"] = record.get("ood_fingerprint", "")
            rows.append({key: record[key] for key in KEYS} | about | {"run": name, "folder": folder})
    if not rows:
        raise DfcError(f"No finished run below {', '.join(map(str, roots))} ({len(unfinished)} unfinished).")

    runs = pd.DataFrame(rows).sort_values([*KEYS, "command", "run"], ignore_index=True)  # "fit" sorts before "test"
    repeated = runs.duplicated(KEYS)
    left_out = {"unfinished": unfinished, "repeating a seed that is already counted": list(runs["run"][repeated])}
    notes = [f"Left out as {reason}: {_some(names)}." for reason, names in left_out.items() if names]
    return runs[~repeated].reset_index(drop=True), notes


def _read_rows(path: Path) -> pd.DataFrame:
    text, numbers = _FILES[path.stem]
    types = dict.fromkeys(text, "str") | dict.fromkeys(numbers, "float64")
    if not path.exists():
        return pd.DataFrame(columns=list(types)).astype(types)
    try:
        blank = {name: ["", "nan"] for name in numbers}
        rows = pd.read_csv(path, usecols=list(types), dtype=types, keep_default_na=False, na_values=blank)
    except (OSError, ValueError) as error:
        raise DfcError(f"Cannot read {path}: {error}") from error
    if rows.duplicated(text).any():
        raise DfcError(f"{path} has several rows for one {' and '.join(text)}.")
    return rows.assign(**{name: rows[name].map(from_cell) for name in text})


def _name_variants(runs: pd.DataFrame) -> pd.Series:
    """Runs of one dataset and method whose settings or OOD sets differ become `method #2` and so on, largest first."""
    # OOD sets may differ from one target domain to the next, so they are compared within a target.
    tested = runs.assign(images=runs["ood_sets"] + " " + runs["ood_fingerprint"])
    sets = tested.groupby(["dataset", "method", "target_domain", "settings"])["images"].transform(
        lambda found: found.map({name: place for place, name in enumerate(found.value_counts().index)})
    )
    names = runs["method"].copy()
    for (_, method), group in runs.assign(sets=sets).groupby(["dataset", "method"]):
        variants = sorted(group.groupby(["settings", "sets"]), key=lambda item: (_is_quick(item[1]), -len(item[1])))
        for number, (_, variant) in enumerate(variants[1:], start=2):
            names[variant.index] = f"{method} #{number}"
    return names


def _caveats(runs: pd.DataFrame) -> list[str]:
    notes, quick = [], []
    for (dataset, recipe), group in runs.groupby(["dataset", "recipe"]):
        first = group[group["method"] == recipe]
        for method, variant in group.groupby("method"):
            if _is_quick(variant):
                quick.append(f"{method} on {dataset}")
            if method != recipe:
                notes.append(f"On {dataset}, {method} is kept apart from {recipe}: {_differences(variant, first)}.")
    if quick:
        notes.append(f"Made with the quick preset, so not comparable with published figures: {_some(quick)}.")
    if fewer := sorted(set(runs["dataset"][(runs["target_domain"] != "") & (runs["held_out_classes"] != "")])):
        notes.append(f"Runs on {_some(fewer)} hold out classes, so their accuracy is not comparable with DomainBed's.")
    sets = ", ".join(sorted(set(published.domain_bench()["ood_set"]) - {""}))
    unlike = runs[runs["dataset"].isin(DOMAIN_BENCH) & ~runs["ood_sets"].isin(["", sets])]
    for used, names in unlike.groupby("ood_sets")["dataset"].unique().items():
        notes.append(f"Runs on {_some(list(names))} have the OOD sets [{used}]; published means are over [{sets}].")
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


def _differences(variant: pd.DataFrame, first: pd.DataFrame) -> str:
    ours, theirs = variant.iloc[0], first.iloc[0]
    if ours["settings"] == theirs["settings"]:
        if ours["ood_sets"] == theirs["ood_sets"]:
            return "its tuning set or its OOD sets hold other images"
        return f"its OOD sets are [{ours['ood_sets']}], not [{theirs['ood_sets']}]"
    new, old = _config(variant), _config(first)
    keys = [key for key in sorted(new | old) if new.get(key) != old.get(key) and not key.startswith(_PER_RUN)]
    changes = _some([f"{key} is {new.get(key)}, not {old.get(key)}" for key in keys], "; ")
    return f"its settings are {ours['settings']}, not {theirs['settings']}" + (f" ({changes})" if changes else "")


def _config(variant: pd.DataFrame) -> dict[str, Any]:
    path = variant["folder"].iloc[0] / "config.yaml"
    return flatten(read_yaml(path)) if path.exists() else {}


def _is_quick(variant: pd.DataFrame) -> bool:
    return _config(variant).get("quick") is True


def _some(names: list[str], separator: str = ", ", most: int = 5) -> str:
    return separator.join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
