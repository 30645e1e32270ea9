"""What is wrong in a set of labelled images. No file of theirs is changed."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from dfc.data.collection import Collection, positions_by_key
from dfc.guard.blank import BlankRule
from dfc.guard.inputs import Batch
from dfc.ood import suspects
from dfc.ood.precision import full_precision

COLUMNS = ("path", "label", "issue", "score", "detail")
ISSUES = {  # in the order of the table
    "wrong_label": "Images that look like another class than their label",
    "foreign": "Images that are unlike all the others",
    "blank": "Blank frames and masks",
    "near_duplicate": "Repeats of another image's scene",
    "conflicting_labels": "Copies under different labels",
    "unreadable": "Files that could not be used",
}
_MANY_FOREIGN = 0.1  # a share of the images


class Finding(NamedTuple):
    """One row of the audit."""

    issue: str
    score: float  # higher is worse
    detail: str
    row: int | None  # of the image; None for a file that was not read
    related: tuple[int, ...] = ()  # its copies
    likelier: str | None = None
    skipped: str | None = None  # the name of a file that was not read


@dataclass(frozen=True)
class Audit:
    """Findings, worst first within each issue."""

    found: Collection
    findings: list[Finding]
    domain_features: Tensor
    scenes: np.ndarray
    notes: list[str]

    def table(self) -> pd.DataFrame:
        """The rows of audit.csv."""
        rows = []
        for one in self.findings:
            names, labels = self.found.images.names, self.found.labels
            path, label = (one.skipped, "") if one.row is None else (names[one.row], labels[one.row])
            rows.append((path, label, one.issue, round(one.score, 4), one.detail))
        return pd.DataFrame(rows, columns=list(COLUMNS))

    def summary(self) -> list[str]:
        """What is wrong, in plain words."""
        counts, images = Counter(one.issue for one in self.findings), f"{len(self.found.images):,} readable image(s)"
        lines = [f"  {meaning}: {counts[issue]:,}" for issue, meaning in ISSUES.items() if counts[issue]]
        heading = (
            f"{len(self.findings):,} finding(s) among {images}:" if lines else f"Nothing was found among {images}."
        )
        return [heading, *lines, *self.notes]


def audit_batch(batch: Batch, *, groups_scenes: bool) -> Audit:
    """A user's own groups play no part: only what the images show does."""
    found, blanks = batch.found, _blanks(batch)
    scenes = replace(batch, found=replace(found, groups=None)).grouped(groups_scenes).scenes
    findings, notes = _copies(found, scenes), []
    if len(set(scenes)) < suspects.FEWEST_IMAGES:
        notes.append(
            f"Wrong labels and foreign images can be told only among {suspects.FEWEST_IMAGES} distinct images."
        )
    else:
        findings += _suspects(batch, scenes)
        sizes = Counter(found.labels[np.unique(scenes)])
        if small := [name for name in found.classes if sizes[name] < suspects.FEWEST_OF_A_CLASS]:
            named = ", ".join(small[:5]) + (", ..." if len(small) > 5 else "")
            notes.append(f"{len(small):,} class(es) are too small for their labels to be checked: {named}.")
    findings = [*blanks.values(), *(one for one in findings if one.row not in blanks)]
    if sum(one.issue == "foreign" for one in findings) > _MANY_FOREIGN * len(batch):
        notes.append("So many images are foreign that the others may be the odd ones. Check what this set should hold.")
    findings += [Finding("unreadable", 1, reason, None, skipped=name) for name, reason in found.skipped.items()]
    findings.sort(key=lambda one: (list(ISSUES).index(one.issue), -one.score))
    return Audit(found, findings, batch.features.space("domain"), scenes, notes)


def _blanks(batch: Batch) -> dict[int, Finding]:
    assert batch.measures is not None
    reasons = map(BlankRule.fit(batch.measures, batch.found.labels).reason, batch.measures)
    return {row: Finding("blank", 1, reason, row) for row, reason in enumerate(reasons) if reason}


def _suspects(batch: Batch, scenes: np.ndarray) -> list[Finding]:
    classes, labels = np.unique(batch.found.labels, return_inverse=True)
    richest, last = batch.frozen, batch.features.space("domain")
    with full_precision(last.device):
        measured = suspects.find_suspects(richest, last, torch.from_numpy(labels), torch.from_numpy(scenes))
    findings = []
    for row in measured.foreign.tolist():
        times = measured.remoteness[row].item()
        findings.append(Finding("foreign", times, f"{times:.1f} times as remote as a typical image", row))
    for row in measured.mislabelled.tolist():
        likelier = classes[int(measured.likelier[row])]
        findings.append(Finding("wrong_label", measured.margins[row].item(), likelier, row, likelier=likelier))
    return findings


def _copies(found: Collection, scenes: np.ndarray) -> list[Finding]:
    """The score is the number of images in the set. Of a set with one label, the first image is not listed."""
    findings, names, digests = [], found.images.names, found.images.digests
    for rows in positions_by_key(scenes.tolist()).values():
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
