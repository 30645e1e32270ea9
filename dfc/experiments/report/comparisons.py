"""Paired comparisons: every method against one baseline, and a detector against its strongest rival."""

from collections.abc import Collection
from dataclasses import replace

import pandas as pd

from dfc.errors import DfcError, suggestion
from dfc.experiments.report.glossary import OURS, base_of, caveat
from dfc.experiments.report.labels import ALL, ALL_EACH_OWN, label, rank
from dfc.experiments.report.model_tables import SAME_TEST, accuracies_on_test
from dfc.experiments.report.ood_tables import by_kind
from dfc.experiments.report.statistics import paired_change
from dfc.experiments.report.study import Study
from dfc.experiments.report.table import PAIRED, PRINTED_METRICS, Cell, Row, Table, change_cell, figure_cell

_FIGURE = ["detector", "ood_kind", "metric"]


def comparison(study: Study, baseline: str | None) -> Table:
    """Every other method and variant less the baseline, on the seeds where both were tested on the same images."""
    rows = _figures(study)
    rows["baseline"] = rows["source_dataset"].map(_baselines(study.runs, baseline))
    on = [*SAME_TEST, "member", "ood_images", *_FIGURE, "baseline"]
    is_baseline = rows["variant"] == rows["baseline"]
    pairs = rows[~is_baseline].merge(rows.loc[is_baseline, [*on, "value"]].rename(columns={"value": "baseline_value"}))
    keys = ["variant", "baseline", *_FIGURE]
    overall = _overall(pairs[pairs["target_domain"] == ""], keys)
    data = pd.concat([paired_change(pairs, ["dataset", *keys], "member"), overall], ignore_index=True)
    names = data[["variant", "baseline"]].itertuples(index=False)
    data["comparison"] = [" against ".join(label("variant", name) for name in pair) for pair in names]
    data["chosen"] = study.is_chosen(data["dataset"], data["variant"])

    caption = f"In percent. {PAIRED}"
    if (pairs["target_domain"] != "").any():
        caption += " Accuracy on unseen domains is the mean over the targets that both have."
    if (pairs["metric"] == "oscr").any():
        caption += " OSCR is the open-set classification rate."
    if len(overall):
        caption += " Over datasets, each seed is averaged first."
    if unpaired := sorted(set(rows.loc[~is_baseline, "variant"]) - set(pairs["variant"]) - set(rows["baseline"])):
        names = ", ".join(label("variant", name) for name in unpaired)
        caption += f" No run of the baseline has the seed and the splits of {names}."
    parts = {"Method": figure_cell("own_mean"), "Baseline": figure_cell("baseline_mean"), "Change": change_cell}
    layout = (["comparison", "detector"], ["ood_kind"], ["metric", "dataset"])
    return Table("comparison", "Against the baseline method", caption, data, *layout, parts=parts)


def _figures(study: Study) -> pd.DataFrame:
    """Each run's `value` of every figure. A dataset's target domains are its `member`s."""
    about = study.runs[[*SAME_TEST, "variant", "target_domain", "task", "ood_sets", "ood_fingerprint"]]
    detection = by_kind(study.results).rename(columns={"dataset": "task"}).merge(about)
    images = (detection["ood_sets"] + detection["ood_fingerprint"]).where(detection["ood_kind"] != "in_domain", "")
    detection = detection.assign(
        source_dataset=detection["dataset"], dataset=detection["task"], member="", ood_images=images
    )
    accuracy = accuracies_on_test(study.accuracy).assign(detector="", ood_kind="", metric="accuracy", ood_images="")
    rows = pd.concat([detection, accuracy], ignore_index=True)
    return rows[rows["metric"].isin(PRINTED_METRICS)]


def _baselines(runs: pd.DataFrame, wanted: str | None) -> dict[str, str]:
    """By dataset. The papers' is ERM on several domains and CE ResNet on one; without it, the first method serves."""
    known = sorted({*runs["variant"], *runs["method"]})
    if wanted is not None and wanted not in known:
        raise DfcError(f"No run is of the method {wanted!r}.{suggestion(wanted, known)} There are: {'; '.join(known)}.")
    baselines = {}
    for dataset, own in runs.groupby("dataset"):
        name = wanted or ("erm" if (own["target_domain"] != "").any() else "ce_resnet")
        named = own["variant"][(own["variant"] == name) | (own["method"] == name)]
        candidates = named if len(named) or wanted else own["variant"]
        baselines[dataset] = min(candidates, key=lambda variant: rank("variant", variant), default=name)
    return baselines


def _overall(pairs: pd.DataFrame, keys: list[str], name: str = ALL) -> pd.DataFrame:
    """The change over all the datasets, where there are several."""
    overall = paired_change(pairs, keys, "dataset")
    return overall[overall["members"] > 1].assign(dataset=name)


def strongest_baseline(results: pd.DataFrame, custom: Collection[str]) -> Table:
    """dfc's detectors and the users' own, which `custom` names, each less the best of the others."""
    values = by_kind(results).query("metric == 'fpr95'")
    keys = ["variant", "detector", "ood_kind"]
    ours = set(OURS) - set(custom)
    rivals = values[~values["detector"].map(base_of).isin(ours)]
    rivals = rivals.rename(columns={"detector": "baseline", "value": "baseline_value"})
    contenders = values[values["detector"].isin(ours) | values["detector"].map(base_of).isin(custom)]
    pairs = contenders.merge(rivals)
    pairs = pairs[pairs["baseline"].map(base_of) != pairs["detector"].map(base_of)]

    each = _with_strongest(pairs, contenders, [*keys, "dataset"])
    overall = _with_strongest(pairs, contenders, keys)
    data = pd.concat(
        [
            paired_change(each, ["dataset", *keys, "baseline"], "dataset"),
            _overall(overall, [*keys, "baseline"]),
            _overall(each, keys, ALL_EACH_OWN).assign(baseline=""),
        ],
        ignore_index=True,
    )

    def baseline_cell(row: Row) -> Cell:
        return replace(figure_cell("baseline_mean")(row), note=label("detector", row["baseline"]))

    caption = (
        "In percent. The baseline is the detector with the lowest mean, other than dfc's own. It is picked on the test "
        f"images, which favours it. {PAIRED} {caveat(set(data['detector']) & ours, results['dataset'])}"
    ).strip()
    parts = {"FPR@95 ↓": figure_cell("own_mean"), "Baseline": baseline_cell, "Change": change_cell}
    title = "Against the strongest baseline"
    return Table(
        "strongest_baseline", title, caption, data, ["ood_kind", "dataset"], [], ["variant", "detector"], parts=parts
    )


def _with_strongest(pairs: pd.DataFrame, contenders: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """The pairs of each group's strongest baseline. One that missed some of the runs might have had easy ones."""
    runs = contenders.groupby(keys).size().rename("runs")
    found = pairs.groupby([*keys, "baseline"])["value"].transform("size")
    complete = pairs[found == pairs.join(runs, on=keys)["runs"]]
    by_dataset = complete.groupby(list(dict.fromkeys([*keys, "baseline", "dataset"])))["baseline_value"].mean()
    means = by_dataset.groupby([*keys, "baseline"]).mean().reset_index()
    strongest = means.sort_values(["baseline_value", "baseline"]).drop_duplicates(keys)
    return complete.merge(strongest[[*keys, "baseline"]])
