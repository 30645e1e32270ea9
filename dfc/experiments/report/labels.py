"""How the built-in names are printed and ordered. A name from elsewhere is printed as it is, and comes last."""

import re

DETECTORS = {
    "pt_knn": "PT KNN",
    "msp": "MSP",
    "energy": "Energy",
    "mahalanobis": "Mahalanobis",
    "mahalanobis_pp": "Mahalanobis++",
    "nci": "NCI",
    "knn": "KNN",
    "react": "ReAct",
    "vim": "ViM",
    "ash": "ASH",
    "scale": "SCALE",
    "gen": "GEN",
    "rmds": "RMDS",
    "class_margin": "Class margin",
    "kernel_ridge": "Kernel ridge",
    "disagreement": "Disagreement",
    "df_knn": "DF + KNN",
    "df_react": "DF + ReAct",
    "df_mahalanobis": "DF + Mahalanobis",
    "df_mahalanobis_pp": "DF + Mahalanobis++",
    "fused": "Fused",
    "layered": "Layered",
    "layered_fused": "Layered + classifier",
}
KINDS = {"in_domain": "In-domain", "out_of_domain": "Out-of-domain", "in_target": "In-target"}
METRICS = {
    "fpr95": "FPR@95 ↓",
    "fpr95_id_positive": "FPR@95 with known images positive ↓",
    "auroc": "AUROC ↑",
    "aupr_in": "AUPR-In ↑",
    "aupr_out": "AUPR-Out ↑",
    "oscr": "OSCR ↑",
    "accuracy": "Accuracy ↑",
    "false_alarms": "False alarms ↓",
    "shift_auroc": "Full-spectrum AUROC ↑",
}
LOWER_IS_BETTER = [metric for metric, text in METRICS.items() if text.endswith("↓")]
ALL, ALL_BUT_ROCK, AVERAGE = "All datasets", "All but Rock", "Average"
ALL_EACH_OWN, EIGHT, CHANGE = "All, each against its own strongest", "The eight published datasets", "Change"
TEACHER_DATASETS = ("colon", "eurosat", "fashion", "food", "garbage", "rock", "tissue", "yoga")
DOMAIN_BENCH = tuple(sorted([*TEACHER_DATASETS, "butterfly", "cards", "plant"]))
FILTERED = re.compile(r"df(?P<percentile>\d+(?:\.\d+)?)?_(?P<inner>.+)")

_LAST = (ALL, ALL_EACH_OWN, EIGHT, AVERAGE, CHANGE)
_SPACES = {"domain": "frozen features", "layers": "frozen layers", "z_prime": "z′", "student": "the student's head"}
_SPACES["tuned"] = "tuned layers"
_NAMES = {
    "detector": DETECTORS,
    "baseline": {name: f"against {text}" for name, text in DETECTORS.items()},
    "ood_kind": KINDS,
    "shift": {"test": "Test images", "target": "Target domain"},
    "view": {"alarms": "Accuracy and false alarms", "areas": "AUROC"},
    "ood_set": {"": "Known classes", "adjacent": "In-domain (adjacent)"},
    "metric": METRICS,
    "split": {"val": "Validation", "test": "Test"},
    "reader": {"detector": "Detector", "probe": "Probe"},
    "features": {
        "classifier": "Classifier",
        "z": "z",
        "z_prime": "z′",
        "student": "Student's head",
        "untrained": "Before training",
        "dinov2": "DINOv2",
    },
    "variant": {
        "ce_resnet": "CE ResNet",
        "ce_dinov2": "CE DINOv2",
        "supcon": "SupCon ResNet",
        "tgt": "TGT",
        "lora": "LoRA DINOv2",
        "erm": "ERM",
        "erm_sma": "ERM + SMA",
        "insure": "INSURE",
    },
    "dataset": {ALL_BUT_ROCK: ALL_BUT_ROCK}
    | {name: name.title() for name in DOMAIN_BENCH}
    | {"eurosat": "EuroSAT", "pacs": "PACS", "vlcs": "VLCS", "office_home": "OfficeHome"}
    | {"terra_incognita": "TerraIncognita", "domain_net": "DomainNet"},
}


def label(key: str, value: str) -> str:
    """`key` is the column that holds `value`."""
    names = _NAMES.get(key, {})
    base, _, space = value.partition("@")
    if key == "detector" and space and label(key, base) != base:
        return f"{label(key, base)} on {_SPACES.get(space, space)}"
    if key == "detector" and (parts := FILTERED.fullmatch(value)) and parts["inner"] in names:
        return f"DF{parts['percentile'] or ''} + {names[parts['inner']]}"
    stem, suffix = _split(value)
    return names.get(stem, stem) + suffix


def rank(key: str, value: str) -> tuple[int, int, float, str]:
    """A sort key; `key` is the column that holds `value`."""
    names, percentile = list(_NAMES.get(key, {})), 99.0
    stem = _split(value)[0]
    if key == "detector" and (parts := FILTERED.fullmatch(value)):
        stem, percentile = f"df_{parts['inner']}", float(parts["percentile"] or percentile)
    lateness = _LAST.index(value) if value in _LAST else -1
    return lateness, names.index(stem) if stem in names else len(names), percentile, value


def _split(value: str) -> tuple[str, str]:
    """A name, and what follows it: a variant's ` (lr=0.1)`, or ` → target`."""
    stem = re.split(r" [(→]", value)[0]
    return stem, value[len(stem) :]
