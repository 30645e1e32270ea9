"""An audit as a review page, whose saved table is the whole set with the user's corrections."""

from functools import partial
from pathlib import Path

import numpy as np
import torch

from dfc.data.readers.listing import as_text
from dfc.ood.neighbours import unit
from dfc.review.findings import Audit, Finding
from dfc.review.page import NEIGHBOURS, Card, Page, Picture, Section, shares_of_page

TITLE = "Audit findings"

_HEADINGS = {  # in the order of the page
    "foreign": ("Foreign images", "A guard or a classifier would learn to accept their like. Leave them out."),
    "wrong_label": ("Doubtful labels", "Each is shown beside images of the class that it looks like."),
    "conflicting_labels": ("Copies with different labels", "At most one label of each set can be right."),
    "near_duplicate": ("Near-duplicates", "dfc keeps each set in one part, so they do no harm here, and add little."),
    "unreadable": ("Files that could not be used", "They are left out wherever dfc reads these images."),
}
_TERMS = {
    "Remote": "Far from every class and from its nearest images, as the frozen network sees them.",
    "Nearest known": "The other images that are most like it, or its copies, with their labels.",
}


def page_of(audit: Audit, source: Path) -> Page:
    """`source` is what was audited."""
    by_issue = {issue: own for issue in _HEADINGS if (own := [one for one in audit.findings if one.issue == issue])}
    directions, sections = unit(audit.domain_features), []
    for (issue, own), shown in zip(by_issue.items(), shares_of_page(list(map(len, by_issue.values()))), strict=True):
        title, about = _HEADINGS[issue]
        cards = [_card(audit, one, directions) for one in own[:shown]]
        more = [file for one in own[shown:] for file in _files(audit, one.row)]
        is_markable = issue in ("foreign", "near_duplicate") and bool(cards[0].files)
        sections.append(Section(f"{title}: {len(own):,}", about, cards, more, is_markable))
    facts = {"Images": as_text(str(source.absolute()))}
    classes = [name for name in audit.found.classes if name]
    command = "dfc guard fit labels.csv --out new_guard"
    return Page(TITLE, audit.summary(), facts, sections, classes, _TERMS, command, _table(audit))


def _table(audit: Audit) -> list[list[str]]:
    found = audit.found
    given = {"label": found.labels, "split": found.given_splits, "group": found.groups}
    columns = {name: values for name, values in given.items() if values is not None}
    rows = [["path", *columns]]
    for row in range(len(found.images)):
        rows += [[file, *(values[row] for values in columns.values())] for file in _files(audit, row)]
    return rows


def _files(audit: Audit, row: int | None) -> list[str]:
    """None for a row of an array, and none in a folder without classes, of which no table can be made."""
    path = None if row is None or not audit.found.labels[row] else audit.found.images.path(row)
    return [] if path is None else [as_text(str(path))]


def _card(audit: Audit, finding: Finding, directions: torch.Tensor) -> Card:
    found, row = audit.found, finding.row
    if row is None:
        return Card(Picture(finding.skipped or "", "", lambda: None), [], "Not used", f"{finding.detail}.")

    def picture(row: int) -> Picture:
        return Picture(found.images.names[row], found.labels[row], partial(found.images.open, row))

    label = found.labels[row]
    others = [other for other in dict.fromkeys(finding.related) if other != row] or _nearest(audit, finding, directions)
    if finding.issue == "wrong_label":
        words = (
            "Doubtful label",
            f"It is labelled “{label}”, but looks like “{finding.likelier}”. Mark the right class.",
        )
    elif finding.issue == "foreign":
        words = "Foreign", f"It is {finding.detail}. If it does not belong here, leave it out."
    elif finding.issue == "conflicting_labels":
        words = "Conflicting labels", f"It is labelled “{label}”, and is {finding.detail}. Mark the right class."
    else:
        words = "Near-duplicate", f"It is {finding.detail}."
    neighbours = [picture(other) for other in others[:NEIGHBOURS]]
    return Card(picture(row), _files(audit, row), *words, neighbours, is_unusual=finding.issue == "foreign")


def _nearest(audit: Audit, finding: Finding, directions: torch.Tensor) -> list[int]:
    """Among other scenes that are not foreign themselves, and of the likelier class if there is one."""
    is_eligible = audit.scenes != audit.scenes[finding.row]
    is_eligible[[one.row for one in audit.findings if one.issue == "foreign"]] = False
    if finding.likelier is not None:
        is_eligible &= audit.found.labels == finding.likelier
    rows = np.flatnonzero(is_eligible)
    cosines = (directions @ directions[finding.row]).numpy()[rows]
    return rows[np.argsort(-cosines)[:NEIGHBOURS]].tolist()
