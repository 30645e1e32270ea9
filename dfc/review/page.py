"""The review page: one self-contained file of images in sections, which a person marks with classes."""

import base64
import io
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from PIL import Image

from dfc.common.outputs import check_folder, csv_text, digest_of, render, write_folder
from dfc.common.progress import progress_bar
from dfc.data.readers.listing import as_text
from dfc.data.readers.table_files import FOLDER_ID, remember_folder
from dfc.features.encoder import Encoder
from dfc.guard.rejects import REJECT
from dfc.review.explain import HeatMaps, visible_fault

MOST_CARDS = 200
NEIGHBOURS = 4
LARGEST_SIDE = 384

_PAGE = "index.html"
_MOST_FOR_HEAT = 48  # known images


class Picture(NamedTuple):
    """An image that is opened only if it is shown."""

    name: str
    label: str = ""
    open: Callable[[], Image.Image | None] = lambda: None  # None if it is gone
    folder_id: str = ""  # of the folder that `name` starts from; empty for what is no file, and so takes no mark


@dataclass(eq=False)
class Card:
    """One image under review."""

    picture: Picture
    finding: str  # a few words
    reason: str
    neighbours: list[Picture] = field(default_factory=list)
    is_unusual: bool = False  # whether a heat map and a look at its exposure mean something
    scene: list[Picture] = field(default_factory=list)  # all the images that it stands for, if they are several


class Section(NamedTuple):
    """Images that belong together."""

    title: str
    about: str
    cards: list[Card]
    others: list[Picture]  # those for which the page has no room for a card
    is_markable: bool  # as a whole


class ImageRoots:
    """The folders that a page's file names start from. A page is passed on, so it holds only an ID for each."""

    def __init__(self, given: Iterable[Path]) -> None:
        parents = sorted({path.absolute().parent for path in given}, reverse=True)  # a folder before its own parent
        candidates = [parents[0], *parents[0].parents[:-1]] if parents else []
        common = [folder for folder in candidates if all(parent.is_relative_to(folder) for parent in parents)]
        self._roots, self._id_of = common[:1] or parents, cache(remember_folder)

    def picture(self, path: Path, label: str = "", open: Callable[[], Image.Image | None] = lambda: None) -> Picture:
        """For a path that was given, or that lies below one."""
        root = next(root for root in self._roots if path.absolute().is_relative_to(root))
        name = as_text(path.absolute().relative_to(root).as_posix())
        return Picture(name, label, open, self._id_of(root) if path.is_file() else "")

    def shorten(self, message: str) -> str:
        """The message with its absolute paths cut: after one of these folders, or else before the file's name."""
        starts = [*(re.escape(as_text(str(root))) for root in self._roots), "/.*"]
        return re.sub(rf"(?<![^ ('\"])(?:{'|'.join(starts)})[/\\]", "", message)


@dataclass(frozen=True)
class PageFolder:
    """An output folder, for a page and its table. Making one refuses a place where a user's file would be replaced."""

    out: Path
    title: str
    table: str  # the file's name
    first_columns: Sequence[str]
    other_tables: Sequence[str] = ()  # the names of those that it may hold too

    def __post_init__(self) -> None:
        check_folder(self.out, self.title.lower(), [self.table, *self.other_tables, _PAGE], self._unlisted())

    def write(self, table: pd.DataFrame, page: str, others: Sequence[pd.DataFrame] = ()) -> str:
        """Write them all, and return a line that says so."""
        tables = dict(zip([self.table, *self.other_tables], map(csv_text, [table, *others]), strict=False))
        write_folder(self.out, self.title.lower(), tables | {_PAGE: page}, self._unlisted())
        return f"Wrote {', '.join(str(self.out / name) for name in tables)} and {self.out / _PAGE}"

    def _unlisted(self) -> list[str]:
        """The files of a release that wrote no manifest."""
        marks = {self.table: ",".join(self.first_columns), _PAGE: f"<title>{self.title}</title>"}
        present = {name: (self.out / name).read_bytes() for name in marks if (self.out / name).is_file()}
        return [name for name, content in present.items() if marks[name].encode() in content]


def public_name(path: Path) -> str:
    """What a page calls a guard or a set of images: the path as it was typed, or the last part of an absolute one."""
    return as_text(path.absolute().name if path.is_absolute() or not path.parts else str(path))


def cards_per_section(sizes: Sequence[int]) -> int:
    """The most cards that one section may show, so that a large one hides no other."""
    return next((most for most in range(MOST_CARDS, 1, -1) if sum(min(size, most) for size in sizes) <= MOST_CARDS), 1)


def render_page(template: str, sections: list[Section], encoder: Encoder, device: torch.device, **values: Any) -> str:
    """Fill a template that extends page.html. `encoder` draws the heat maps."""
    cards = [card for section in sections for card in section.cards]
    heat = _heat_maps([card for card in cards if card.is_unusual], encoder, device)
    drawings = {}
    with progress_bar("Drawing the page", len(cards)) as bar:
        for card in cards:
            drawings[card] = _draw(card, heat)
            bar.update()
    # The browser keeps marks under this key, so they come back only on a page that shows the same.
    shown = [(card.picture.name, card.picture.folder_id, drawing["own"]) for card, drawing in drawings.items()]
    values["storage_key"] = digest_of(repr([template, [section.title for section in sections], shown]).encode())
    values |= {"date": f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}", "folder_column": FOLDER_ID}
    values["reject_label"] = REJECT
    values |= {"has_heat": heat is not None, "offers_heat": "layers" in encoder.offers}
    return render("dfc.review", template, sections=sections, cards=cards, drawings=drawings, embed=_embed, **values)


def _heat_maps(cards: list[Card], encoder: Encoder, device: torch.device) -> HeatMaps | None:
    if "layers" not in encoder.offers:
        return None
    nearest_first = chain.from_iterable(zip_longest(*(card.neighbours for card in cards)))
    distinct = list({picture.name + picture.label: picture for picture in nearest_first if picture}.values())
    known = [image for picture in distinct[:_MOST_FOR_HEAT] if (image := shrunk(picture.open()))]
    return HeatMaps(encoder, known, device) if known else None


def _draw(card: Card, heat: HeatMaps | None) -> dict[str, Any]:
    own, neighbours = card.picture.open(), [shrunk(picture.open()) for picture in card.neighbours]
    heat_map = fault = None
    if own is not None and card.is_unusual:
        fault = visible_fault(own, [image for image in neighbours if image is not None])
        heat_map = None if heat is None else heat.drawn(own, LARGEST_SIDE)
    small = [_embed(image, side=160) for image in neighbours]
    return {"own": _embed(own), "heat": _embed(heat_map, kind="webp"), "neighbours": small, "fault": fault}


def shrunk(image: Image.Image | None, side: int = LARGEST_SIDE) -> Image.Image | None:
    """The same image, reduced in place."""
    if image is not None:
        image.thumbnail((side, side))
    return image


def _embed(image: Image.Image | None, side: int = LARGEST_SIDE, kind: str = "jpeg") -> str | None:
    if (image := shrunk(image, side)) is None:
        return None
    content = io.BytesIO()
    image.save(content, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
