"""`dfc.audit`: from a path to findings, a table and a page."""

from pathlib import Path

import pandas as pd

from dfc.data.pixels.preprocessing import shows_whole
from dfc.data.readers.user_data import read_user_data
from dfc.features.encoder import Device, DomainEncoder, choose_device
from dfc.files import write_file
from dfc.guard.parts import NO_CLASS
from dfc.networks import dinov2
from dfc.review import audit_page
from dfc.review.findings import COLUMNS, audit_collection
from dfc.review.page import PAGE, check_folder, write_page
from dfc.runs.weights import resolve_network
from dfc.sheets import as_cell

TABLE = "audit.csv"


def audit(
    path: str | Path,
    out: str | Path | None = None,
    *,
    image_root: str | Path | None = None,
    group_column: str | None = None,
    group_pattern: str | None = None,
    whole_images: bool | None = None,
    filter_model: str = dinov2.NAME,
    filter_weights: str | None = None,
    filter_image_size: int = 224,
    device: Device = None,
) -> pd.DataFrame:
    """Wrong labels, foreign images, copies and unreadable files, in any form of images that `Guard.fit` takes.

    There is a row for each finding, worst first within each `issue`. The folder `out` gets them too, and a page.
    `attrs["summary"]` says what was found in words. Groups only pass into the table that the page saves.

        findings = dfc.audit("my_images", "audit")
        print(findings.query("issue == 'wrong_label'")[["path", "label", "detail"]])
    """
    folder = None if out is None else Path(out).expanduser()
    if folder is not None:
        check_folder(folder, audit_page.TITLE, TABLE, COLUMNS)
    chosen = choose_device(device)
    name, weights = resolve_network(str(filter_model), filter_weights, named=filter_model != dinov2.NAME)
    found = read_user_data(
        path, image_root=image_root, group_column=group_column, group_pattern=group_pattern, flat_label=NO_CLASS
    )
    whole = shows_whole(found.images.sizes, whole_images)
    encoder = DomainEncoder.pretrained(name, filter_image_size, weights, whole=whole).to(chosen)
    result = audit_collection(found, encoder, chosen)
    table = result.table()
    if folder is not None:
        write_file(folder / TABLE, table.map(as_cell).to_csv(index=False, lineterminator="\n"))
        write_page(audit_page.page_of(result, Path(path).expanduser()), folder / PAGE, encoder, chosen)
    table.attrs["summary"] = "\n".join(result.summary())
    return table
