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
from dfc.files import write_file
from dfc.guard.gallery import Gallery
from dfc.guard.screening import Screening

_NEIGHBOURS = 4
_PICTURE_SIDE = 160


def write_page(screening: Screening, gallery: Gallery, out: Path) -> None:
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
