"""`dfc.audit`: from a path to a table of findings and a page, which saves the whole set with the user's corrections."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from dfc.data.pixels.preprocessing import shows_whole
from dfc.data.readers.listing import as_text
from dfc.data.readers.user_data import read_user_data
from dfc.features.encoder import Device, DomainEncoder, Encoders, choose_device
from dfc.guard.inputs import Batch, chosen_mapping
from dfc.guard.state import NO_CLASS
from dfc.networks import dinov2
from dfc.ood.neighbours import unit
from dfc.review.audit import COLUMNS, Audit, Finding, audit_batch
from dfc.review.page import NEIGHBOURS, Card, Page, PageFolder, Picture, Section, render_page, shares_of_page
from dfc.runs.weights import resolve_network

TITLE, TABLE = "Audit findings", "audit.csv"

_HEADINGS = {  # in the order of the page
    "foreign": ("Foreign images", "A guard or a classifier would learn to accept images like these. Leave them out."),
    "blank": ("Blank frames and masks", "A guard never learns these. For training, leave them out."),
    "wrong_label": ("Doubtful labels", "Each is shown beside images of the class that it looks like."),
    "conflicting_labels": ("Copies with different labels", "At most one label of each set can be right."),
    "near_duplicate": ("Near-duplicates", "dfc keeps each set in one part, so they do no harm here, and add little."),
    "unreadable": ("Files that could not be used", "They are left out wherever dfc reads these images."),
}
_TERMS = {
    "Remote": "Far from every class and from its nearest images, as the frozen network sees them.",
    "Nearest known": "The other images that are most like it, or its copies, with their labels.",
}


def audit(
    path: str | Path,
    out: str | Path | None = None,
    *,
    image_root: str | Path | None = None,
    group_column: str | None = None,
    group_pattern: str | None = None,
    group_near_duplicates: bool = True,
    whole_images: bool | None = None,
    bands: Sequence[int] | None = None,
    value_range: Sequence[float] | None = None,
    filter_model: str = dinov2.NAME,
    filter_weights: str | None = None,
    filter_image_size: int = 224,
    device: Device = None,
) -> pd.DataFrame:
    """Find wrong labels, foreign and blank images, repeats and unreadable files. No image is changed.

    Args:
        path: Images in any form that `Guard.fit` takes.
        out: A folder for audit.csv and a page on which to correct the set.
        image_root: As in `Guard.fit`.
        group_column: As in `Guard.fit`. Groups only pass into the table that the page saves.
        group_pattern: Likewise.
        group_near_duplicates: Find related images, and not only exact copies.
        whole_images: As in `Guard.fit`.
        bands: As in `Guard.fit`.
        value_range: As in `Guard.fit`.
        filter_model: As in `Guard.fit`.
        filter_weights: As in `Guard.fit`.
        filter_image_size: The frozen network's input side in pixels.
        device: Where that network runs. By default a GPU if there is one.

    Returns:
        A row for each finding, worst first within each `issue`. `attrs["summary"]` says what was found in words.

    Raises:
        DfcError: If the images cannot be read, or if `out` holds files of your own by those names.

    Example:
        findings = dfc.audit("my_images", "audit")
        print(findings.query("issue == 'wrong_label'")[["path", "label", "detail"]])
    """
    folder = None if out is None else PageFolder(Path(out).expanduser(), TITLE, TABLE, COLUMNS)
    chosen = choose_device(device)
    name, weights = resolve_network(str(filter_model), filter_weights, named=filter_model != dinov2.NAME)
    found = read_user_data(
        path, image_root=image_root, group_column=group_column, group_pattern=group_pattern, flat_label=NO_CLASS
    )
    found = found.mapped(chosen_mapping(found, bands, value_range))
    whole = shows_whole(found.images.sizes, whole_images)
    encoder = DomainEncoder.pretrained(name, filter_image_size, weights, whole=whole).to(chosen)
    result = audit_batch(Batch.of_images(found, Encoders(domain=encoder), chosen), groups_scenes=group_near_duplicates)
    table, lines = result.table(), result.summary()
    if folder is not None:
        lines.append(folder.write(table, render_page(_page_of(result, Path(path).expanduser()), encoder, chosen)))
    table.attrs["summary"] = "\n".join(lines)
    return table


def _page_of(audit: Audit, source: Path) -> Page:
    """`source` is what was audited."""
    by_issue = {issue: own for issue in _HEADINGS if (own := [one for one in audit.findings if one.issue == issue])}
    directions, sections = unit(audit.domain_features), []
    for (issue, own), shown in zip(by_issue.items(), shares_of_page(list(map(len, by_issue.values()))), strict=True):
        title, about = _HEADINGS[issue]
        cards = [_card(audit, one, directions) for one in own[:shown]]
        more = [file for one in own[shown:] for file in _files(audit, one.row)]
        is_markable = issue in ("foreign", "blank", "near_duplicate") and bool(cards[0].files)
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
    elif finding.issue == "blank":
        words = "Blank", f"{finding.detail.capitalize()}."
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
