"""The review page: one self-contained file of images in groups, which the user can mark with classes."""

import base64
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import chain, zip_longest
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import torch
from PIL import Image

from dfc.errors import DfcError
from dfc.features.encoder import Encoder
from dfc.files import refuse_foreign
from dfc.outputs import check_folder, csv_text, render, write_folder
from dfc.progress import progress_bar
from dfc.review.explain import HeatMaps, visible_fault

MOST_SHOWN = 200
NEIGHBOURS = 4
PAGE = "index.html"

_OWN_SIDE, _NEIGHBOUR_SIDE = 384, 160
_MOST_FOR_HEAT = 48  # known images


class Picture(NamedTuple):
    """An image that is opened only if it is shown."""

    name: str
    label: str
    open: Callable[[], Image.Image | None]  # None if it is gone


@dataclass
class Card:
    """One image under review."""

    picture: Picture
    files: list[str]  # absolute; what a mark applies to: the image, and any other frames of its scene
    finding: str  # a few words
    reason: str
    neighbours: list[Picture] = field(default_factory=list)
    is_unusual: bool = False  # whether a heat map and a look at its exposure mean something


@dataclass
class Section:
    """Images that belong together."""

    title: str
    about: str
    cards: list[Card]
    more_files: list[str] = field(default_factory=list)  # of members that are not shown
    is_markable: bool = True  # as a whole


@dataclass
class Page:
    """All that a page says."""

    title: str
    lead: list[str]
    facts: dict[str, str]
    sections: list[Section]
    classes: list[str]
    terms: dict[str, str]
    next_step: str  # the command that reads the saved table
    table: list[list[str]] = field(default_factory=lambda: [["path", "label"]])  # what the marks amend


def check_page_path(out: Path, title: str) -> None:
    """Refuse a name that is no page's, and a page that is the user's own."""
    if out.suffix.lower() not in (".html", ".htm"):
        raise DfcError(f"--html takes the name of the page to write, ending in .html, not {out}.")
    refuse_foreign(out, f"<title>{title}</title>".encode(), f"a page of {title.lower()}")


@dataclass(frozen=True)
class PageFolder:
    """An output folder, for a page and its table. Making one refuses a place where a user's file would be replaced."""

    out: Path
    title: str
    table: str  # the file's name
    first_columns: Sequence[str]

    def __post_init__(self) -> None:
        check_folder(self.out, self.title.lower(), [self.table, PAGE], self._unlisted())

    def write(self, table: pd.DataFrame, page: str) -> str:
        """Write both, and return a line that says so."""
        write_folder(self.out, self.title.lower(), {self.table: csv_text(table), PAGE: page}, self._unlisted())
        return f"Wrote {self.out / self.table} and {self.out / PAGE}"

    def _unlisted(self) -> list[str]:
        """The files of a release that wrote no manifest."""
        marks = {self.table: ",".join(self.first_columns), PAGE: f"<title>{self.title}</title>"}
        present = {name: (self.out / name).read_bytes() for name in marks if (self.out / name).is_file()}
        return [name for name, content in present.items() if marks[name].encode() in content]


def shares_of_page(sizes: Sequence[int]) -> list[int]:
    """How many cards each section shows. They take turns, so that a large one hides no other."""
    most = MOST_SHOWN
    while most > 1 and sum(min(size, most) for size in sizes) > MOST_SHOWN:
        most -= 1
    return [min(size, most) for size in sizes]


def render_page(page: Page, encoder: Encoder, device: torch.device) -> str:
    """`encoder` draws the heat maps."""
    cards = [card for section in page.sections for card in section.cards]
    heat, no_heat = _heat_maps([card for card in cards if card.is_unusual], encoder, device)
    with progress_bar("Drawing the page", len(cards)) as bar:
        drawings = {}
        for card in cards:
            drawings[id(card)] = _draw(card, heat)
            bar.update()
    return render(
        "dfc.review",
        "page.html",
        page=page,
        drawing_of=lambda card: drawings[id(card)],
        date=f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
        has_heat=heat is not None,
        no_heat=no_heat,
    )


class _Drawing(NamedTuple):
    own: str | None
    heat: str | None
    neighbours: list[str | None]
    fault: str | None


def _heat_maps(cards: list[Card], encoder: Encoder, device: torch.device) -> tuple[HeatMaps | None, str | None]:
    """Or why there are none, where some are missed."""
    if not cards:
        return None, None
    if "layers" not in encoder.offers:
        return None, "There are no heat maps, since the frozen network is no vision transformer of timm's."
    nearest_first = chain.from_iterable(zip_longest(*(card.neighbours for card in cards)))
    chosen = list({picture.name + picture.label: picture for picture in nearest_first if picture}.values())[
        :_MOST_FOR_HEAT
    ]
    if known := [image for picture in chosen if (image := _opened(picture, _OWN_SIDE))]:
        return HeatMaps(encoder, known, device), None
    return (
        None,
        "This machine does not know where the training images are, so there are no heat maps. Give --training-images.",
    )


def _draw(card: Card, heat: HeatMaps | None) -> _Drawing:
    own, neighbours = card.picture.open(), [_opened(picture, _OWN_SIDE) for picture in card.neighbours]
    drawn = fault = None
    if own is not None and card.is_unusual:
        fault = visible_fault(own, [picture for picture in neighbours if picture is not None])
        drawn = None if heat is None else heat.drawn(own, _OWN_SIDE)
    small = [_embedded(picture, _NEIGHBOUR_SIDE, "jpeg") for picture in neighbours]
    return _Drawing(_embedded(own, _OWN_SIDE, "jpeg"), _embedded(drawn, _OWN_SIDE, "webp"), small, fault)


def _opened(picture: Picture, side: int) -> Image.Image | None:
    if (image := picture.open()) is not None:
        image.thumbnail((side, side))
    return image


def _embedded(picture: Image.Image | None, side: int, kind: str) -> str | None:
    if picture is None:
        return None
    picture.thumbnail((side, side))
    content = io.BytesIO()
    picture.save(content, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
