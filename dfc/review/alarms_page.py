"""A guard's alarms and discoveries, as review pages."""

import contextlib
import heapq
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from PIL import Image

from dfc.data.collection import positions_by_key
from dfc.data.pixels.raster import UnreadableImage
from dfc.data.readers.listing import as_text
from dfc.errors import DfcError
from dfc.features.inputs import open_image
from dfc.files import write_file
from dfc.guard import discover
from dfc.guard.guard import Guard
from dfc.guard.monitor import Monitor
from dfc.guard.score import Judged, stacked, with_progress
from dfc.guard.state import GuardState
from dfc.guard.verdicts import KINDS, Verdict, write_verdicts
from dfc.ood.discovery import NO_GROUP
from dfc.review import page as pages
from dfc.review.page import MOST_SHOWN, NEIGHBOURS, Card, Page, PageFolder, Picture, Section

_ALARMS_TITLE, _DISCOVERIES_TITLE = "Flagged images", "Candidate classes"
_MOST_FRAMES = 1000  # of one scene, that a mark applies to
_MOST_GROUPS = 40
_TERMS = {
    "Unknown class": "The right kind of image, but unlike each class that the guard knows.",
    "Out of domain": "Far from everything that the guard knows: another kind of image, or a fault of the camera.",
    "Nearest known": "The training images that are most like it, with their classes.",
}


@dataclass
class _Alarm:
    """The first alarming frame of a scene, and the files of all of them."""

    first: Judged
    files: list[str] = field(default_factory=list)
    frames: int = 0

    def add(self, verdict: Verdict) -> None:
        self.frames += 1
        if verdict.path is not None and len(self.files) < _MOST_FRAMES:
            self.files.append(as_text(str(Path(verdict.path).absolute())))


class _Strongest:
    """The scenes with the highest scores among a stream's alarms."""

    def __init__(self) -> None:
        self.by_scene: dict[int, _Alarm] = {}
        self._scores: list[tuple[float, int]] = []  # a heap

    def note(self, one: Judged) -> Verdict:
        if one.scene is not None and one.verdict.score is not None and one.verdict.is_alarm:
            self._add(one, one.scene, one.verdict.score)
        return one.verdict

    def _add(self, one: Judged, scene: int, score: float) -> None:
        if scene not in self.by_scene:  # copied, since a row keeps its whole batch alive
            self.by_scene[scene] = _Alarm(one._replace(spaces={name: row.clone() for name, row in one.spaces.items()}))
            heapq.heappush(self._scores, (score, scene))
        self.by_scene[scene].add(one.verdict)
        if len(self._scores) > MOST_SHOWN:
            del self.by_scene[heapq.heappop(self._scores)[1]]


def score_images(
    guard: Guard, place: Path, images: Sequence[Path], out: Path, html: Path | None, rate: float | None
) -> list[str]:
    """Write the table of verdicts and any page of the strongest alarms, and return the summary.

    `place` is the guard's folder.
    """
    guard.state.image_encoders()
    if html is not None and html.resolve() == out.resolve():
        raise DfcError(f"The table and the page would both be {out}. Give --out a name that ends in .csv.")
    if html is not None:
        pages.check_page_path(html, _ALARMS_TITLE)
    monitor, strongest = guard.monitor(false_alarm_rate=rate), _Strongest()
    write_verdicts(map(strongest.note, with_progress(monitor.watch(images))), out)
    if html is not None:
        write_file(html, _alarms_page(monitor, list(strongest.by_scene.values()), place, images, out))
    return [monitor.summary, f"Wrote {out}" + (f" and {html}" if html else "")]


def _alarms_page(monitor: Monitor, alarms: list[_Alarm], place: Path, images: Sequence[Path], out: Path) -> str:
    state, groups = monitor.state, []
    if alarms:
        groups = discover.groups_among(
            state, state.scorer.frozen(stacked([one.first.spaces for one in alarms]))
        ).tolist()
    shown, rate = sum(alarm.frames for alarm in alarms), f"{100 * monitor.rate:g}%"
    headline = f"{monitor.alarms:,} of {monitor.scored:,} images raised an alarm." if shown else "There are no alarms."
    if shown:
        headline += f" Images of known classes alone would raise about {monitor.rate * monitor.scored:,.0f}."
    if shown < monitor.alarms:
        headline += f" The strongest {shown:,} are shown, and {out.name} lists all."
    terms = {"False-alarm rate": f"The guard flags about {rate} of the images of known classes too, by design."}
    terms["p"] = "The probability that images of known classes alone would raise so many alarms."
    lead, sections = [headline, *monitor.summary.splitlines()], _sections(state, alarms, groups, is_batch=False)
    return _render(state, place, images, title=_ALARMS_TITLE, lead=lead, sections=sections, terms=terms)


def discover_to_folder(guard: Guard, place: Path, images: Sequence[Path], out: Path, rate: float) -> list[str]:
    """Write the table and the page, and return the summary. `place` is the guard's folder."""
    guard.state.image_encoders()
    folder = PageFolder(out, _DISCOVERIES_TITLE, "discover.csv", discover.COLUMNS)
    found = discover.discover(guard.state, images, rate)
    found.tally.check_any_read()

    alarms, groups = [], []
    for rows in positions_by_key(one.scene for one in found.judged).values():
        if found.judged[rows[0]].spaces and found.judged[rows[0]].verdict.is_alarm:
            alarms.append(_Alarm(found.judged[rows[0]]))
            groups.append(found.groups[rows[0]])
            for row in rows:
                alarms[-1].add(found.judged[row].verdict)
    terms = {"False discovery rate": "The share of the images found that are of known classes after all."}
    sections = _sections(guard.state, alarms, groups, is_batch=True)
    page = _render(
        guard.state, place, images, title=_DISCOVERIES_TITLE, lead=found.summary, sections=sections, terms=terms
    )
    return [*found.summary, folder.write(found.table(), page)]


def _render(
    state: GuardState,
    place: Path,
    images: Sequence[Path],
    *,
    title: str,
    lead: list[str],
    sections: list[Section],
    terms: dict[str, str],
) -> str:
    folders = [as_text(str(path.absolute())) for path in images]
    where = ", ".join(folders[:3]) + (f" and {len(folders) - 3:,} more" if len(folders) > 3 else "")
    name = as_text(str(place.absolute()))
    command = f"dfc guard update {shlex.quote(name)} labels.csv --out new_guard"
    page = Page(title, lead, {"Guard": name, "Images": where}, sections, state.classes, _TERMS | terms, command)
    return pages.render_page(page, state.image_encoders().roles["domain"], state.device)


def _sections(state: GuardState, alarms: list[_Alarm], groups: list[int], *, is_batch: bool) -> list[Section]:
    """The groups, largest first; then the images that are in none, by kind."""
    members: dict[int | str, list[_Alarm]] = {}
    strongest_first = sorted(zip(alarms, groups, strict=True), key=lambda pair: -(pair[0].first.verdict.score or 0))
    for alarm, group in strongest_first:
        members.setdefault(group if NO_GROUP < group <= _MOST_GROUPS else alarm.first.verdict.verdict, []).append(alarm)
    keys = sorted(members, key=lambda key: (isinstance(key, str), key))
    sections = []
    for key, shown in zip(keys, pages.shares_of_page([len(members[key]) for key in keys]), strict=True):
        own = members[key]
        # Evenly spaced, so that what is shown stands for what a mark on the group applies to.
        places = {len(own) * step // shown for step in range(shown)}
        cards = [_card(state, own[place], is_batch=is_batch) for place in sorted(places)]
        more = [file for place, alarm in enumerate(own) if place not in places for file in alarm.files]
        sections.append(Section(*_heading(key, own), cards, more, is_markable=isinstance(key, int)))
    return sections


def _heading(key: int | str, alarms: list[_Alarm]) -> tuple[str, str]:
    images = f"{sum(alarm.frames for alarm in alarms):,} image(s)"
    if isinstance(key, int):
        is_foreign = 2 * sum(alarm.first.is_foreign for alarm in alarms) > len(alarms)
        guess = "They may share a fault, or a wrong source." if is_foreign else "They may be one new class."
        return f"Group {key}: {images}", f"These resemble each other. {guess}"
    if key == KINDS[2]:
        return f"Out of domain, in no group: {images}", "Look for what let them in."
    return f"Unknown class, in no group: {images}", "Rare things, or odd images of known classes."


def _card(state: GuardState, alarm: _Alarm, *, is_batch: bool) -> Card:
    verdict, gallery = alarm.first.verdict, state.gallery
    neighbours = [
        Picture(
            as_text(Path(gallery.paths[row]).name) or f"training image {row + 1:,}",
            gallery.labels[row],
            partial(_training_image, state, row),
        )
        for row in gallery.nearest(alarm.first.spaces["domain"], NEIGHBOURS)
    ]
    reason = _reason(verdict, len(state.scorer.calibration), is_batch=is_batch)
    if alarm.frames > 1:
        reason += f" {alarm.frames - 1:,} more frame(s) show the same scene, and take the same mark."
    picture = Picture(as_text(verdict.path or ""), "", partial(_read, state, verdict.path))
    finding = verdict.verdict.replace("_", " ").capitalize()
    return Card(picture, alarm.files, finding, reason, neighbours, is_unusual=True)


def _reason(verdict: Verdict, calibration_images: int, *, is_batch: bool) -> str:
    if verdict.reason is not None:
        return f"{verdict.reason.capitalize()}. Check the camera, or where the file came from."
    if verdict.verdict == KINDS[2]:
        return "It is unlike everything that the guard knows. Check the camera, or where the file came from."
    likeness = f"Its likeliest class is “{verdict.label}”, but"
    if is_batch:
        return f"{likeness} it stands apart from the known images. If you can name it, mark it."
    assert verdict.p_value is not None
    if verdict.p_value * (calibration_images + 1) < 1.5:
        rarity = f"it is more unusual than all {calibration_images:,} calibration images"
        return f"{likeness} {rarity}. If you can name it, mark it."
    return (
        f"{likeness} only about 1 in {1 / verdict.p_value:,.0f} known images is so unusual. If it is “{verdict.label}” "
        "after all, this is a false alarm; if not, mark it with its class."
    )


def _read(state: GuardState, path: str | Path | None) -> Image.Image | None:
    with contextlib.suppress(UnreadableImage):  # moved since it was scored
        return open_image(Path(path or ""), mapping=state.image_encoders().mapping)
    return None


def _training_image(state: GuardState, row: int) -> Image.Image | None:
    """The image itself if it is still there, or else its thumbnail if one was stored."""
    image, thumbnails = _read(state, state.gallery.file(row)), state.gallery.thumbnails
    return (
        Image.fromarray(thumbnails[row].permute(1, 2, 0).numpy()) if image is None and thumbnails is not None else image
    )
