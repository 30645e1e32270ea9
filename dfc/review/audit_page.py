"""`dfc.audit`: from a path to a table of findings and a page, which saves the whole set with the user's corrections."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from torch import Tensor

from dfc.data.collection import positions_by_key
from dfc.data.images import FileImages
from dfc.data.pixels.preprocessing import shows_whole
from dfc.data.readers.user_data import read_user_data
from dfc.features.encoder import Device, DomainEncoder, Encoders, choose_device
from dfc.features.indexed import read_features
from dfc.features.sets import ImageSet
from dfc.guard.state import NO_CLASS
from dfc.networks import dinov2
from dfc.ood.neighbours import unit
from dfc.prepare.checks.labels import spelt_alike
from dfc.prepare.mapping import chosen_mapping
from dfc.review import page
from dfc.review.audit import COLUMNS, ISSUES, Audit, Finding, audit_images
from dfc.review.page import Card, ImageRoots, Picture, Section
from dfc.runs.weights import resolve_network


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
    """Find wrong labels, foreign and blank images, copies and unreadable files. No image is changed.

    Args:
        path: A folder for each class, a flat folder, a table, an image list or an .npz.
        out: A folder for audit.csv, and for a page on which to correct the set. By default nothing is written.
        image_root: Where the paths in a table or list start. By default that file's folder.
        group_column: The table's column that names the patient, slide or scene. It passes into the corrected table.
        group_pattern: The same, as a regular expression on each image's path.
        group_near_duplicates: Find near-copies and related images, and not only exact copies.
        whole_images: Squash the whole image rather than crop its centre. By default, unless all are square.
        bands: The red, green and blue bands of multi-band images, counted from 1; or one band for grey.
        value_range: The pixel values that are black and white. By default the images' own, unless they are 8-bit.
        filter_model: The frozen network: any timm or Hugging Face image model, or a finished run.
        filter_weights: A local weights file for it.
        filter_image_size: Its input side in pixels.
        device: Where it runs. By default a GPU if there is one.

    Returns:
        A row for each finding, worst first within each `issue`. `attrs["summary"]` says what was found in words.

    Raises:
        DfcError: If the images cannot be read, or if `out` holds files of your own by those names.

    Example:
        findings = dfc.audit("my_images", "audit")
        print(findings.query("issue == 'wrong_label'")[["path", "label", "detail"]])
    """
    folder = None if out is None else page.PageFolder(Path(out).expanduser(), "Audit findings", "audit.csv", COLUMNS)
    chosen = choose_device(device)
    name, weights = resolve_network(str(filter_model), filter_weights, named=filter_model != dinov2.NAME)
    found = read_user_data(
        path, image_root=image_root, group_column=group_column, group_pattern=group_pattern, flat_label=NO_CLASS
    )
    found = spelt_alike(found).mapped(chosen_mapping(found, bands, value_range))
    whole = shows_whole(found.images.sizes, whole_images)
    encoder = DomainEncoder.pretrained(name, filter_image_size, weights, whole=whole).to(chosen)
    features = read_features(Encoders(domain=encoder), ImageSet.of("the images", found.images), chosen)
    result = audit_images(found, features, groups_scenes=group_near_duplicates)
    table, lines = result.table(), result.summary()
    if folder is not None:
        content = _AuditPage(result, features.space("domain"))
        values = {"lines": lines, "images": [page.public_name(Path(path))], "table": content.labels_table()}
        classes = [name for name in found.classes if name != NO_CLASS]
        html = page.render_page("audit.html", content.sections(), encoder, chosen, classes=classes, **values)
        lines.append(folder.write(table, html))
    table.attrs["summary"] = "\n".join(lines)
    return table


class _AuditPage:
    """Turns findings into sections and cards."""

    def __init__(self, audit: Audit, features: Tensor) -> None:
        self._audit, self._directions, images = audit, unit(features), audit.found.images
        root = [images.root] if isinstance(images, FileImages) else []
        listed_in_full = [Path(name) for name in images.locations if root and Path(name).is_absolute()]
        self._roots = ImageRoots(listed_in_full + (root if len(listed_in_full) < len(images) else []))
        self._pictures = [self._picture(row) for row in range(len(images))]

    def labels_table(self) -> list[list[str]]:
        """The whole set, which the marks amend. The header comes first, and each row ends with its folder's ID."""
        found = self._audit.found
        given = {"label": found.labels, "split": found.given_splits, "group": found.groups}
        columns = {name: values for name, values in given.items() if values is not None}
        cells = zip(self._pictures, *columns.values(), strict=True)
        return [["path", *columns], *([one.name, *rest, one.folder_id] for one, *rest in cells if one.folder_id)]

    def sections(self) -> list[Section]:
        findings, sections = self._audit.findings, []
        rows_by_issue = positions_by_key(one.issue for one in findings)
        most = page.cards_per_section([len(rows) for rows in rows_by_issue.values()])
        for issue, rows in rows_by_issue.items():
            title, about = ISSUES[str(issue)]
            cards = [self._card(findings[row]) for row in rows[:most]]
            others = [self._picture_of(findings[row]) for row in rows[most:]]
            is_markable = issue in ("foreign", "blank", "near_duplicate")
            sections.append(Section(f"{title}: {len(rows):,}", about, cards, others, is_markable))
        return sections

    def _picture(self, row: int) -> Picture:
        images = self._audit.found.images
        path, label, opener = images.path(row), self._audit.found.labels[row], partial(images.open, row)
        return Picture(images.names[row], label, opener) if path is None else self._roots.picture(path, label, opener)

    def _picture_of(self, finding: Finding) -> Picture:
        return Picture(self._roots.shorten(finding.skipped)) if finding.row is None else self._pictures[finding.row]

    def _card(self, finding: Finding) -> Card:
        picture, detail = self._picture_of(finding), self._roots.shorten(finding.detail)
        words = {
            "other_source": ("Another source", f"{detail[:1].upper()}{detail[1:]}. This image is one of them."),
            "foreign": ("Foreign", f"It is {detail}. If it does not belong here, leave it out."),
            "blank": ("Blank", f"{detail.capitalize()}."),
            "wrong_label": ("Doubtful label", f"It is labelled “{picture.label}”, but looks like “{finding.detail}”."),
            "conflicting_labels": ("Conflicting labels", f"It is labelled “{picture.label}”, and is {detail}."),
            "near_duplicate": ("Copy", f"It is {detail}."),
            "unreadable": ("Not used", f"It was skipped: {detail}."),
        }[finding.issue]
        rows = [row for row in dict.fromkeys(finding.copies) if row != finding.row] or self._nearest(finding)
        neighbours = [self._pictures[row] for row in rows[: page.NEIGHBOURS]]
        return Card(picture, *words, neighbours, is_unusual=finding.issue == "foreign")

    def _nearest(self, finding: Finding) -> list[int]:
        """Among other scenes that are not foreign or blank themselves, and of the likelier class if there is one."""
        if finding.row is None:
            return []
        audit = self._audit
        is_eligible = audit.scenes != audit.scenes[finding.row]
        is_eligible[[one.row for one in audit.findings if one.issue in ("foreign", "blank")]] = False
        if finding.issue == "wrong_label":
            is_eligible &= audit.found.labels == finding.detail
        rows = np.flatnonzero(is_eligible)
        return rows[np.argsort(-(self._directions @ self._directions[finding.row]).numpy()[rows])].tolist()
