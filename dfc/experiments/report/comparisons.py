"""Every method against one baseline, paired by seed."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import pandas as pd

from dfc.errors import DfcError, suggestion
from dfc.evaluation.shift_table import TARGET, UNCHANGED
from dfc.experiments.report.glossary import base_of, is_frozen
from dfc.experiments.report.labels import ALL, label, rank
from dfc.experiments.report.model_tables import SAME_TEST, accuracies_on_test
from dfc.experiments.report.ood_tables import by_kind
from dfc.experiments.report.shift_tables import by_shift
from dfc.experiments.report.statistics import over_datasets, paired_change, paired_seeds
from dfc.experiments.report.study import Study
from dfc.experiments.report.table import NOT_SET, PAIRED, Cell, Difference, Row, Table, change_cell, figure_cell
from dfc.experiments.report.variants import as_text, differing_keys, shown_values
from dfc.runs.settings import Settings

MAIN_METRICS = ("fpr95", "accuracy")
_SIDES = ["variant", "baseline"]
_KEYS = [*_SIDES, "detector", "ood_kind", "metric", "shift"]
_OUTSIDE_THE_HASH = ("data.whole_images", "data.group_near_duplicates")
_SEEN_BY_THE_FILTER = ("ood.", "data.whole_images", "data.bands", "data.value_range")


def comparison(study: Study, baseline: str | None, metrics: Collection[str] = MAIN_METRICS) -> Table:
    """Every other variant less the baseline, on the seeds where both were tested on the same images.

    It prints one table, over all the datasets. Its data also has each dataset and target domain, and every metric.
    """
    rows = _figures(study)
    rows["baseline"] = rows["source_dataset"].map(baselines(study.runs, baseline))
    on = [*SAME_TEST, "member", "ood_images", *_KEYS[1:]]
    is_baseline = rows["variant"] == rows["baseline"]
    pairs = rows[~is_baseline].merge(rows.loc[is_baseline, [*on, "value"]].rename(columns={"value": "baseline_value"}))
    differences = list(_differences(study.runs, pairs))
    is_fixed = _cannot_differ(pairs, differences, study.custom_detectors)
    data = _changes(pairs[~is_fixed])
    data["chosen"] = study.is_chosen(data["dataset"], data["variant"])
    data["shift"] = data.pop("shift")  # new columns go last

    # A figure that has no mean over datasets is printed for each that has it.
    is_whole = ~data["dataset"].isin(study.runs["task"][study.runs["target_domain"] != ""])
    is_overall = data["dataset"] == ALL
    is_printed = is_overall | (is_whole & ~is_overall.groupby([data[key] for key in _KEYS]).transform("any"))
    printed = data[is_printed & data["metric"].isin(metrics)]
    datasets = sorted(set(pairs["dataset"]))

    caption = f"In percent. {PAIRED}"
    if (pairs["target_domain"] != "").any():
        caption += " With target domains, a figure is the mean over the targets that both have."
    if is_overall.any():
        caption += " Over datasets, each seed is averaged first."
    if is_fixed.any():
        caption += " Detectors that read only the frozen network cannot differ, and are left out."
    if unpaired := sorted(set(rows.loc[~is_baseline, "variant"]) - set(pairs["variant"]) - set(rows["baseline"])):
        names = ", ".join(label("variant", name) for name in unpaired)
        caption += f" No run of the baseline has the seed and the splits of {names}."
    if data["comparison"].nunique() == 1:
        caption = (
            f"{data['comparison'].iloc[0]}, on {', '.join(label('dataset', name) for name in datasets)}. {caption}"
        )

    def change(row: Row) -> Cell:
        cell, is_partial = change_cell(row), row["dataset"] == ALL and row["members"] < len(datasets)
        return replace(cell, note=", ".join(filter(None, [cell.note, f"{row['members']} datasets" * is_partial])))

    groups = ["comparison"] * (data["comparison"].nunique() > 1) + ["dataset"] * (printed["dataset"].nunique() > 1)
    return Table(
        "comparison",
        "Against the baseline method",
        caption,
        data,
        [*groups, "metric", "ood_kind", "shift", "detector"],
        [],
        parts={"Method": figure_cell("own_mean"), "Baseline": figure_cell("baseline_mean"), "Change": change},
        metrics=metrics,
        is_printed=is_printed,
        differences=differences,
    )


def in_detail(compared: Table) -> Table:
    """The same comparison, with a pane for each metric and dataset."""
    layout = (["comparison", "shift", "detector"], ["ood_kind"], ["metric", "dataset"])
    title = "Against the baseline, in detail"
    return Table("comparison_detail", title, compared.caption, compared.data, *layout, parts=compared.parts)


def baselines(runs: pd.DataFrame, wanted: str | None) -> dict[str, str]:
    """By dataset. The papers' is ERM on several domains and CE ResNet on one; without it, the first method serves."""
    known = sorted({*runs["variant"], *runs["method"]})
    if wanted is not None and wanted not in known:
        raise DfcError(f"No run is of the method {wanted!r}.{suggestion(wanted, known)} There are: {'; '.join(known)}.")
    chosen = {}
    for dataset, own in runs.groupby("dataset"):
        name = wanted or ("erm" if (own["target_domain"] != "").any() else "ce_resnet")
        named = own["variant"][(own["variant"] == name) | (own["method"] == name)]
        candidates = named if len(named) or wanted else own["variant"]
        chosen[dataset] = min(candidates, key=lambda variant: rank("variant", variant), default=name)
    return chosen


def _figures(study: Study) -> pd.DataFrame:
    """Each run's `value` of every figure. A dataset's target domains are its `member`s."""
    accuracy = accuracies_on_test(study.accuracy)
    accuracy = accuracy.assign(detector="", ood_kind="", metric="accuracy", shift="test", ood_images="")
    shifted = by_shift(study.shift)
    is_known = (shifted["shift_kind"] == UNCHANGED) | ((shifted["shift_kind"] == TARGET) & (shifted["detector"] == ""))
    others = pd.concat([by_kind(study.results).assign(shift=""), shifted[~is_known]])

    about = study.runs[[*SAME_TEST, "variant", "target_domain", "task", "ood_sets", "ood_fingerprint"]]
    others = others.rename(columns={"dataset": "task"}).merge(about)
    images = (others["ood_sets"] + others["ood_fingerprint"]).where(others["ood_kind"] == "out_of_domain", "")
    # Runs with fewer sources count as a dataset of their own, as their accuracy does.
    names = accuracy.drop_duplicates(["task", "variant"]).set_index(["task", "variant"])["dataset"].rename("name")
    others = others.assign(
        source_dataset=others["dataset"],
        dataset=others.join(names, on=["task", "variant"])["name"].fillna(others["dataset"]),
        member=others["target_domain"],
        ood_images=images,
    )
    return pd.concat([others, accuracy], ignore_index=True)


def _changes(pairs: pd.DataFrame) -> pd.DataFrame:
    """For each dataset, for all together and, apart from accuracy, for each target domain."""
    by_target = pairs[(pairs["target_domain"] != "") & (pairs["metric"] != "accuracy")]
    each = pd.concat([pairs, by_target.assign(dataset=by_target["task"])], ignore_index=True)
    overall = over_datasets(paired_seeds(pairs, ["dataset", *_KEYS], "member"), _KEYS)
    data = pd.concat([paired_change(each, ["dataset", *_KEYS], "member"), overall], ignore_index=True)
    return data.assign(comparison=[_title(*sides) for sides in data[_SIDES].itertuples(index=False)])


def _title(variant: str, baseline: str) -> str:
    return f"{label('variant', variant)} against {label('variant', baseline)}"


def _differences(runs: pd.DataFrame, pairs: pd.DataFrame) -> Iterator[Difference]:
    """Every setting in which the two sides differ. One that differs so on only some of the datasets names those."""
    configs = runs.groupby(["dataset", "variant"])["config"].first()
    for (variant, baseline), datasets in pairs.groupby(_SIDES)["source_dataset"].unique().items():
        found: dict[tuple[str, str, str], list[str]] = {}
        for dataset in sorted(datasets):
            for entry in _differing(configs[dataset, variant], configs[dataset, baseline]):
                found.setdefault(entry, []).append(label("dataset", dataset))
        # Those that both sides have come first, since they can make a comparison unfair.
        for (key, own, theirs), where in sorted(found.items(), key=lambda item: (NOT_SET in item[0], item[0])):
            setting = key if len(where) == len(datasets) else f"{key} (on {', '.join(where)})"
            yield Difference(_title(variant, baseline), setting, own, theirs)


def _differing(ours: Settings, theirs: Settings) -> Iterator[tuple[str, str, str]]:
    def text(settings: Settings, key: str) -> str:
        is_of_another_class = key.startswith("model.") and key not in settings.values
        values = {} if is_of_another_class else shown_values(settings)
        return as_text(values[key]) if key in values else NOT_SET

    for key in (*differing_keys(ours, theirs), *_OUTSIDE_THE_HASH):
        if key != "method" and text(ours, key) != text(theirs, key):
            yield key, text(ours, key), text(theirs, key)


def _cannot_differ(pairs: pd.DataFrame, differences: list[Difference], custom: Collection[str]) -> pd.Series:
    """The pairs of detectors that never read the classifier, where both sides had the same frozen network."""
    refiltered = {one.comparison for one in differences if one.setting.startswith(_SEEN_BY_THE_FILTER)}
    is_fixed = pd.Series(False, index=pairs.index)
    for (variant, baseline, detector), rows in pairs.groupby([*_SIDES, "detector"]):
        if base_of(detector) in custom:  # what it reads is not known. OSCR also counts the classifier's mistakes
            is_fixed[rows.index] = (rows["value"] == rows["baseline_value"])[rows["metric"] != "oscr"].all()
        else:
            is_fixed[rows.index] = is_frozen(detector) and _title(variant, baseline) not in refiltered
    return is_fixed
