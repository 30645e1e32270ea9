"""A guard's alarms and discoveries, as review pages."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from shlex import quote
from typing import Any

from PIL import Image

from dfc.common.files import refuse_foreign, write_file
from dfc.data.collection import positions_by_key
from dfc.data.pixels.raster import UnreadableImage
from dfc.data.readers.listing import as_text, is_video_name
from dfc.errors import DfcError
from dfc.features.inputs import Source, each_image, open_image, path_of
from dfc.guard import discover
from dfc.guard.guard import Guard
from dfc.guard.score import Judged, stacked, with_progress
from dfc.guard.state import GuardState
from dfc.guard.verdicts import KINDS, UNREADABLE, UNSURE, Verdict, write_verdicts
from dfc.ood.discovery import NO_GROUP
from dfc.review import page
from dfc.review.page import Card, ImageRoots, Picture, Section

_MOST_LISTED = 200  # images of one scene


@dataclass
class _Alarm:
    """The alarming images of one scene."""

    worst: Judged
    listed: list[Verdict]
    images: int = 0
    group: int = NO_GROUP


class _Alarms:
    """Collects the worst scenes of a stream, up to `most`."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._by_scene: dict[object, _Alarm] = {}

    def note(self, one: Judged, group: int = NO_GROUP) -> Verdict:
        if one.verdict.is_alarm:
            # Copied, since a row keeps its whole batch alive.
            one = one._replace(spaces={name: row.clone() for name, row in one.spaces.items()})
            alarm = self._by_scene.setdefault(object() if one.scene is None else one.scene, _Alarm(one, [], 0, group))
            alarm.worst, alarm.images = max(alarm.worst, one, key=_severity), alarm.images + 1
            if alarm.images <= _MOST_LISTED:
                alarm.listed.append(one.verdict)
            if len(self._by_scene) > self._most:
                del self._by_scene[min(self._by_scene, key=lambda scene: _severity(self._by_scene[scene].worst))]
        return one.verdict

    def worst_first(self) -> list[_Alarm]:
        return sorted(self._by_scene.values(), key=lambda alarm: _severity(alarm.worst), reverse=True)


def _severity(one: Judged) -> tuple[float, ...]:
    """Blank frames rank highest, and then the lowest p-values. Unreadable files show nothing, and rank lowest."""
    verdict = one.verdict
    if verdict.p_value is None or verdict.score is None:
        return (-1,)
    return verdict.reason is not None, -verdict.p_value, verdict.score


def score_images(
    guard: Guard,
    place: Path,
    images: Sequence[Path],
    out: Path,
    html: Path | None,
    rate: float | None,
    min_confidence: float | None = None,
) -> list[str]:
    """Write the verdicts and any page of the worst alarms, and return the summary. `place` is the guard's folder."""
    state = guard.state
    state.image_encoders()
    if html is not None:
        _check_page_path(html, out)
    monitor, collected = (
        guard.monitor(false_alarm_rate=rate, min_confidence=min_confidence),
        _Alarms(page.MOST_CARDS if html else 0),
    )
    write_verdicts(map(collected.note, with_progress(monitor.watch(images))), out)
    if html is not None:
        alarms = collected.worst_first()
        if readable := [alarm for alarm in alarms if alarm.worst.verdict.verdict in KINDS]:
            features = state.scorer.frozen(stacked([alarm.worst.spaces for alarm in readable]))
            for alarm, group in zip(readable, discover.groups_among(state, features).tolist(), strict=True):
                alarm.group = group
        values = {"monitor": monitor, "table_name": as_text(out.name)}
        content = _AlarmsPage(state, place, images, alarms, monitor.named_path)
        write_file(html, content.render("alarms.html", monitor.findings(), **values))
    return [monitor.summary, f"Wrote {out}" + (f" and {html}" if html else "")]


def _check_page_path(html: Path, table: Path) -> None:
    if html.resolve() == table.resolve():
        raise DfcError(f"The table and the page would both be {table}. Give --out a name that ends in .csv.")
    if html.suffix.lower() not in (".html", ".htm"):
        raise DfcError(f"--html takes the name of the page to write, ending in .html, not {html}.")
    refuse_foreign(html, b"<title>Flagged images</title>", "a page of flagged images")


def discover_to_folder(guard: Guard, place: Path, images: Sequence[Path], out: Path, rate: float) -> list[str]:
    """Write the table and the page, and return the summary. `place` is the guard's folder."""
    guard.state.image_encoders()
    folder = page.PageFolder(out, "Candidate classes", "discover.csv", discover.COLUMNS)
    found = discover.discover(guard.state, images, rate)
    found.tally.check_any_read()
    collected = _Alarms(most=len(found.judged))
    for one, group in zip(found.judged, found.groups, strict=True):
        collected.note(one, group)
    lines = [line for line in found.summary if line not in found.tally.faults()]  # those files have cards
    html = _AlarmsPage(guard.state, place, images, collected.worst_first()).render("discovery.html", lines)
    return [*found.summary, folder.write(found.table(), html)]


class _AlarmsPage:
    """Turns alarms, the worst first, into sections and cards."""

    def __init__(
        self, state: GuardState, place: Path, images: Sequence[Path], alarms: list[_Alarm], named: str | None = None
    ) -> None:
        """`named` is the path of an image that the diagnosis speaks of."""
        self._named = named
        self._state, self._alarms, self._roots = state, alarms, ImageRoots(images)
        self._guard, self._images = page.public_name(place), [page.public_name(path) for path in images]
        wanted = {str(alarm.worst.verdict.path) for alarm in alarms[: page.MOST_CARDS]} | {named or ""}
        videos = filter(is_video_name, {path.rpartition("#")[0] for path in wanted})
        frames = each_image(list(videos))  # one pass over each video, since seeking is not exact
        self._frames = {path_of(one): page.shrunk(self._read(one)) for one in frames if path_of(one) in wanted}

    def render(self, template: str, lines: list[str], **values: Any) -> str:
        keys = [alarm.group or alarm.worst.verdict.verdict for alarm in self._alarms]
        members = {key: [self._alarms[row] for row in rows] for key, rows in positions_by_key(keys).items()}
        most = page.cards_per_section([len(alarms) for alarms in members.values()])
        sections = [self._section(alarms, most) for alarms in members.values()]
        values |= {"guard": self._guard, "quote": quote, "images": self._images, "classes": self._state.classes}
        values |= {"lines": list(map(self._roots.shorten, lines)), "shown": sum(one.images for one in self._alarms)}
        if self._named is not None:
            values["named_picture"] = self._picture(Verdict("where_the_change_was_noticed", path=self._named))
        encoder = self._state.image_encoders().roles["domain"]
        return page.render_page(template, sections, encoder, self._state.device, **values)

    def _section(self, alarms: list[_Alarm], most: int) -> Section:
        # Evenly spaced, so that the cards are a fair sample of what a mark on the whole group applies to.
        rows = {len(alarms) * step // most for step in range(most)}
        cards = [self._card(alarms[row]) for row in sorted(rows)]
        others = [self._picture(one) for row, alarm in enumerate(alarms) if row not in rows for one in alarm.listed]
        title, about = _heading(alarms)
        images = sum(alarm.images for alarm in alarms)
        return Section(f"{title}: {images:,} image{'s' * (images > 1)}", about, cards, others, bool(alarms[0].group))

    def _card(self, alarm: _Alarm) -> Card:
        verdict, gallery = alarm.worst.verdict, self._state.gallery
        picture = self._picture(verdict)
        if verdict.verdict == UNREADABLE:
            return Card(picture, picture.label, self._roots.shorten(f"It cannot be read: {verdict.reason}."))
        neighbours = list(map(self._training_picture, gallery.nearest(alarm.worst.spaces["domain"], page.NEIGHBOURS)))
        reason = _reason(verdict, len(self._state.scorer.calibration))
        if unlisted := alarm.images - len(alarm.listed):
            reason += f" The scene has {unlisted:,} more images, which are not listed here and take no mark."
        is_unusual = verdict.reason is None and verdict.verdict != UNSURE
        scene = list(map(self._picture, alarm.listed)) if alarm.images > 1 else []
        return Card(picture._replace(label=""), picture.label, reason, neighbours, is_unusual, scene)

    def _picture(self, verdict: Verdict) -> Picture:
        path, kind = Path(verdict.path or ""), verdict.verdict.replace("_", " ").capitalize()
        frame = self._frames.get(verdict.path)
        picture = self._roots.picture(path, kind, partial(self._read, path) if frame is None else frame.copy)
        return Picture(picture.name, kind) if verdict.verdict == UNREADABLE else picture

    def _training_picture(self, row: int) -> Picture:
        gallery = self._state.gallery

        def file_or_thumbnail() -> Image.Image | None:
            if (image := self._read(gallery.file(row))) is None and gallery.thumbnails is not None:
                return Image.fromarray(gallery.thumbnails[row].permute(1, 2, 0).numpy())
            return image

        name = as_text(Path(gallery.paths[row]).name) or f"training image {row + 1:,}"
        return Picture(name, gallery.labels[row], file_or_thumbnail)

    def _read(self, source: Source) -> Image.Image | None:
        with contextlib.suppress(UnreadableImage):  # moved since it was scored
            return open_image(source, mapping=self._state.image_encoders().mapping)
        return None


def _heading(alarms: list[_Alarm]) -> tuple[str, str]:
    group, kind = alarms[0].group, alarms[0].worst.verdict.verdict
    if group:
        is_foreign = 2 * sum(alarm.worst.is_foreign for alarm in alarms) > len(alarms)
        guess = "They may share a fault, or come from a wrong source." if is_foreign else "They may be one new class."
        return f"Group {group}", f"These images resemble each other. {guess}"
    return {
        KINDS[1]: ("Unknown class, in no group", "These may be rare objects, or unusual images of known classes."),
        KINDS[2]: ("Out of domain, in no group", "Check the camera, and find out where these files came from."),
        UNSURE: ("Unsure", "These look like known images, but the guard has too little confidence in their labels."),
        UNREADABLE: ("Unreadable", "The guard could not judge these files, so they count as alarms."),
    }[kind]


def _reason(verdict: Verdict, calibration_images: int) -> str:
    if verdict.reason is not None:
        return f"{verdict.reason.capitalize()}. Check that the camera works and is not covered."
    if verdict.verdict == KINDS[2]:
        return "It is unlike everything that the guard knows."
    if verdict.verdict == UNSURE:
        return f"Its likeliest class is “{verdict.label}”, with a confidence of only {verdict.confidence:.2f}."
    assert verdict.p_value is not None
    rarity = f"only about 1 in {1 / verdict.p_value:,.0f} known images is this unusual"
    if verdict.p_value * (calibration_images + 1) < 1.5:
        rarity = f"it is more unusual than all {calibration_images:,} calibration images"
    return f"Its likeliest class is “{verdict.label}”, but {rarity}."
