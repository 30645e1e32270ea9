"""What each detector is, in a sentence, for a reader who has the report alone."""

from collections.abc import Collection, Iterable

from dfc.experiments.report.labels import FILTERED, label, rank
from dfc.ood.features import FROZEN_SPACES

OURS = ("fused", "layered", "layered_fused")
# The datasets that were used in designing those detectors.
_CHOSEN_ON = {"eurosat", "fashion", "plant", "pacs", "pbc", "trashnet"}

_MEANINGS = {
    "pt_knn": "The distance to the K-th nearest training image in the features of a frozen, pretrained network "
    "(DINOv2 by default). It does not read the classifier.",
    "msp": "The classifier's largest softmax probability, negated.",
    "energy": "The log-sum-exp of the classifier's logits, negated.",
    "mahalanobis": "The distance to the nearest class mean in the classifier's features, under one shared covariance.",
    "mahalanobis_pp": "Mahalanobis on unit-length features, with a shrunk covariance. Not in the paper.",
    "nci": "How poorly the classifier's features line up with the predicted class's weights.",
    "knn": "The distance to the K-th nearest training image in the classifier's features.",
    "react": "Energy, after the classifier's largest activations are clipped.",
    "vim": "The length of the features outside their leading directions, minus the logits' log-sum-exp.",
    "ash": "Energy, after all but the classifier's largest activations are set to zero and those are made equal.",
    "scale": "Energy, after the classifier's features are scaled up by how little their largest activations hold.",
    "gen": "A generalised entropy of the classifier's largest softmax probabilities.",
    "rmds": "Mahalanobis, minus the same distance to all the training images taken as one class.",
    "class_margin": "The Mahalanobis++ distance to the nearest class minus the mean over classes. Not in the paper.",
    "kernel_ridge": "The largest output of a kernel regression onto the labels, negated. Not in the paper.",
    "disagreement": "How far a teacher-guided network's prediction of its teacher's features is from them.",
    "fused": "dfc's own, not in the paper. It adds up the evidence of four scores: Mahalanobis++ and the class margin "
    "on the frozen network's features, and the classifier's Mahalanobis++ and, if it has logits, Energy.",
    "layered": "dfc's own, not in the paper. It adds up kernel regressions and distances on four layers of the frozen "
    "network. It does not read the classifier.",
    "layered_fused": "dfc's own, not in the paper. Layered, with the classifier's Mahalanobis++ and Energy added at a "
    "quarter of its weight each.",
}
_FILTER = (
    "The paper's domain filter in front of a detector: an image that PT KNN places beyond a percentile of the training "
    "images (the 99th by default) is flagged first, and the detector ranks the rest."
)
_SPACE = (
    "The same detector on other features: the frozen network's, its layers', INSURE's z (all of them) and z′ (those "
    "discarded), or the head by which a student predicts its teacher."
)


def caveat(detectors: Collection[str], datasets: Iterable[str]) -> str:
    """A sentence for a study that has one of dfc's own detectors on a dataset that shaped it."""
    seen = ", ".join(label("dataset", name) for name in sorted(_CHOSEN_ON.intersection(datasets)))
    if not seen or not set(OURS) & set(detectors):
        return ""
    return f"dfc's own detectors were designed using images of {seen}, so their results there may be optimistic."


def base_of(detector: str) -> str:
    """Its name without a filter in front or a space behind."""
    parts = FILTERED.fullmatch(detector)
    return (parts["inner"] if parts else detector).partition("@")[0]


def is_frozen(detector: str) -> bool:
    """Whether a built-in detector reads nothing but the frozen network."""
    parts = FILTERED.fullmatch(detector)
    name = parts["inner"] if parts else detector
    return name in ("pt_knn", "layered") or name.partition("@")[2] in FROZEN_SPACES


def glossary(detectors: Iterable[str], custom: Collection[str]) -> dict[str, str]:
    """Meanings by printed name. `custom` are the users' own, which may take a built-in name."""
    detectors = set(detectors)
    meanings = _MEANINGS | dict.fromkeys(custom, "A detector of your own, from --ood.custom.")
    bases = sorted(set(map(base_of, detectors)) & meanings.keys(), key=lambda name: rank("detector", name))
    entries = {label("detector", name): meanings[name] for name in bases}
    if any(map(FILTERED.fullmatch, detectors)):
        entries["DF + …"] = _FILTER
    if any("@" in name for name in detectors):
        entries["… on …"] = _SPACE
    return entries
