"""One self-contained page of the flagged images, each beside its nearest training images."""

import base64
import contextlib
import io
from pathlib import Path

import jinja2
import torch
from PIL import Image

from dfc.data.pixels.decoding import UnreadableImage, read_image
from dfc.data.readers.listing import as_text
from dfc.errors import DfcError
from dfc.files import refuse_foreign, write_file
from dfc.guard.gallery import Gallery
from dfc.guard.screening import Screening

_MARK = b"<title>Flagged images</title>"  # in every version of page.html
_NEIGHBOURS = 4
_PICTURE_SIDE = 160


def check_page_path(out: Path) -> None:
    """Refuse a name that is no page's, and a page that is the user's own."""
    if out.suffix.lower() not in (".html", ".htm"):
        raise DfcError(f"--html takes the name of the page to write, ending in .html, not {out}.")
    refuse_foreign(out, _MARK, "a page of alarms")


def write_page(screening: Screening, gallery: Gallery, out: Path) -> None:
    """The strongest alarms first."""
    alarms, cards = screening.strongest_alarms, []
    nearest = gallery.nearest(torch.stack([features for _, features in alarms]), _NEIGHBOURS) if alarms else []
    for (verdict, _), rows in zip(alarms, nearest, strict=True):
        picture = None
        with contextlib.suppress(UnreadableImage):  # moved since it was scored
            picture = read_image(Path(verdict.path or ""))
        neighbours = [(gallery.names[row], gallery.labels[row], _embedded(gallery.picture(row))) for row in rows]
        cards.append((verdict, as_text(verdict.path or ""), _embedded(picture), neighbours))
    templates = jinja2.Environment(loader=jinja2.PackageLoader("dfc.guard", "."), autoescape=True)
    write_file(out, templates.get_template("page.html").render(screening=screening, cards=cards))


def _embedded(picture: Image.Image | None) -> str | None:
    if picture is None:
        return None
    picture.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
    content = io.BytesIO()
    picture.save(content, "JPEG", quality=88)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"
