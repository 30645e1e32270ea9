"""What is wrong in a set of labelled images. No file of theirs is changed."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from dfc.data.collection import Collection, positions_by_key
from dfc.data.manifest import BLANK, FOREIGN, JUNK, Manifest
from dfc.data.splits.scenes import near_duplicate_scenes
from dfc.ood import suspects
from dfc.ood.detectors.fused import frozen_space
from dfc.ood.features import Features
from dfc.ood.precision import full_precision
from dfc.ood.remoteness import FEWEST_OF_A_CLASS, FEWEST_SCENES
from dfc.prepare.steps import prepare
from dfc.review.sources import classes_from_other_sources

COLUMNS = ("path", "label", "issue", "score", "detail")
ISSUES = {  # in the order of the table and the page: a heading, and what to do about such images
    "other_source": (
        "Classes from another source",
        "A model may learn to tell such a class by its camera, and then fail on it at work. Photograph all alike.",
    ),
    "foreign": ("Foreign images", "These are unlike all the others. A model would learn to accept images like them."),
    "blank": ("Blank frames", "A guard never learns these. Leave them out before you train a classifier."),
    "wrong_label": ("Doubtful labels", "Each image is shown beside images of the class that it resembles."),
    "conflicting_labels": ("Copies with different labels", "At most one label of each set of copies can be right."),
    "near_duplicate": ("Copies and near-copies", "dfc keeps copies on one side of a split, so they do no harm here."),
    "unreadable": ("Files that could not be used", "dfc skips these files whenever it reads this set."),
}
_MANY_FOREIGN = 0.1  # a share of the images


class Finding(NamedTuple):
    """One row of the audit."""

    issue: str
    score: float  # higher is worse
    detail: str  # for a wrong label, the likelier class
    row: int | None  # of the image; None for a file that was not read
    copies: tuple[int, ...] = ()  # rows; `detail` names the first
    skipped: str = ""  # the name of a file that was not read


class Audit(NamedTuple):
    """Findings, worst first within each issue."""

    found: Collection
    findings: list[Finding]
    scenes: np.ndarray

    def table(self) -> pd.DataFrame:
        """The rows of audit.csv."""
        rows, names, labels = [], self.found.images.names, self.found.labels
        for one in self.findings:
            path, label = (one.skipped, "") if one.row is None else (names[one.row], labels[one.row])
            rows.append((path, label, one.issue, round(one.score, 4), one.detail))
        return pd.DataFrame(rows, columns=list(COLUMNS))

    def summary(self) -> list[str]:
        """What is wrong, in plain words. The count of each issue is indented."""
        counts, images = Counter(one.issue for one in self.findings), len(self.scenes)
        lines = [f"The audit has {len(self.findings) or 'no'} finding(s) among {images:,} readable image(s)."]
        lines += [f"  {ISSUES[issue][0]}: {count:,}" for issue, count in counts.items()]
        if (odd := counts["foreign"] + counts["blank"]) > _MANY_FOREIGN * images:
            lines.append(
                f"{odd / images:.0%} of the images are foreign or blank. That is so many that the majority is suspect "
                "too: the set may mix several kinds of image. Check what it should hold before you leave any out."
            )
        if (scenes := len(set(self.scenes))) < images:
            lines.append(
                f"The images show {scenes:,} scenes. A scene is a set of related images, such as several views of one "
                "part. No image can vouch for another of its own scene."
            )
        if scenes < FEWEST_SCENES:
            lacking = "wrong labels and foreign images" if images < FEWEST_SCENES else "foreign images"
            lines.append(f"Finding {lacking} takes at least {FEWEST_SCENES} scenes.")
        sizes = Counter(self.found.labels)
        small = [name for name in self.found.classes if sizes[name] < FEWEST_OF_A_CLASS]
        if small and images >= FEWEST_SCENES:
            named = ", ".join(small[:5]) + (", ..." if len(small) > 5 else "")
            lines.append(f"{len(small):,} class(es) have too few images for their labels to be checked: {named}.")
        return lines


def audit_images(found: Collection, features: Features, *, groups_scenes: bool) -> Audit:
    """A user's own groups play no part: only what the images show does."""
    ungrouped = replace(found, groups=None)
    richest = features.space(frozen_space(features.offers))
    manifest = prepare(ungrouped, richest, groups_scenes=groups_scenes, checks_labels=False)
    # Scenes are generous, since they only keep related images together. A person is asked about copies alone.
    copies = _copies(found, near_duplicate_scenes(ungrouped) if groups_scenes else manifest.scenes)
    is_blank = manifest.flags == BLANK
    findings = [Finding("blank", 1, "it is blank", row) for row in np.flatnonzero(is_blank).tolist()]
    findings += [one for one in copies + _suspects(manifest, features) if not is_blank[one.row]]
    findings += [
        Finding("other_source", share, detail, row) for row, share, detail in classes_from_other_sources(found)
    ]
    findings += [Finding("unreadable", 1, reason, None, skipped=name) for name, reason in found.skipped.items()]
    findings.sort(key=lambda one: (list(ISSUES).index(one.issue), -one.score))
    return Audit(found, findings, manifest.scenes)


def _suspects(manifest: Manifest, features: Features) -> list[Finding]:
    """A person can judge more than is flagged, so images that are merely far from their neighbours are listed too."""
    classes, labels = np.unique(manifest.collection.labels, return_inverse=True)
    richest, last = features.space(frozen_space(features.offers)), features.space("domain")
    with full_precision(last.device):
        measured = suspects.find_suspects(richest, last, torch.from_numpy(labels), torch.from_numpy(manifest.scenes))
    foreign = {*measured.foreign.tolist(), *np.flatnonzero(np.isin(manifest.flags, (JUNK, FOREIGN))).tolist()}
    findings = []
    for row in sorted(foreign):
        times = measured.remoteness[row].item()
        findings.append(Finding("foreign", times, f"{times:.1f} times as remote as a typical image", row))
    for row in measured.mislabelled.tolist():
        if row not in foreign:
            findings.append(
                Finding("wrong_label", measured.margins[row].item(), classes[int(measured.likelier[row])], row)
            )
    return findings


def _copies(found: Collection, sets: np.ndarray) -> list[Finding]:
    """The score is the number of images in the set. Of a set with one label, the first image is not listed."""
    findings, names, digests = [], found.images.names, found.images.digests
    for rows in positions_by_key(sets.tolist()).values():
        first, related = rows[0], tuple(rows[:8].tolist())
        unlike_first = next((row for row in rows if found.labels[row] != found.labels[first]), None)
        for row in rows[1:] if unlike_first is None else rows:
            other = first if unlike_first is None or found.labels[row] != found.labels[first] else unlike_first
            detail = f"{'a copy' if digests[row] == digests[other] else 'a near-duplicate'} of {names[other]}"
            issue = "near_duplicate" if unlike_first is None else "conflicting_labels"
            if unlike_first is not None:
                detail += f", which is labelled {found.labels[other]}"
            findings.append(Finding(issue, len(rows), detail, int(row), (int(other), *related)))
    return findings
