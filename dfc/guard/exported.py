"""Scoring with an exported guard. This module and all that it imports need ONNX Runtime, NumPy and Pillow alone."""

import hashlib
import json
import math
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dfc.data.pixels.mapping import without_tags
from dfc.data.pixels.preprocessing import Preprocessing
from dfc.data.pixels.raster import UnreadableImage
from dfc.data.pixels.threads import CORES, map_in_threads
from dfc.errors import DfcError
from dfc.features import inputs
from dfc.features.onnx_session import open_session
from dfc.guard.blank import stored_rule
from dfc.guard.verdicts import DECISIONS, UNREADABLE, Verdict

FORMAT_VERSION = 3  # earlier readers know neither its rule for blank frames nor its pixel mapping
# The graph adds this constant, all zeros, to the images that it has resized. Declared as an input, and given with a
# black image, it carries Pillow's resizing instead: faster, and the very pixels that the guard was calibrated on.
VIEWS = "views"
_VIEWS_AS_INPUT = b"\x3a\x0f\x5a\x0d\x0a\x05views\x12\x04\x0a\x02\x08\x02"  # graph { input { uint8 views } }, to append
_BLACK = np.zeros((1, 1, 1, 3), np.uint8)
_SEAL_BYTES = 78  # the last metadata entry: `sha256`, with its 64 digits in quotes


class ExportedGuard:
    """Scores images with the ONNX file that `dfc guard export` wrote, without PyTorch.

    It gives the verdicts of the guard that was exported, at the rate that it was exported with. Several threads may
    call it at once. It also works after a fork, and can be pickled, in which case the file is opened again.

    Attributes:
        classes: The labels that it can give. A domain filter has none.
        false_alarm_rate: The share of known images that may raise an alarm.

    Example:
        guard = ExportedGuard("guard.onnx")
        if guard("frame.jpg").is_alarm:
            print("Have a look at this one.")
    """

    def __init__(self, path: str | Path, *, threads: int | None = None) -> None:
        """Open an exported guard.

        Args:
            path: The ONNX file.
            threads: How many CPU threads to use. By default one for each core, up to eight.

        Raises:
            DfcError: If the file is missing, damaged, of a newer format or not a guard, or if `threads` is below 1.
        """
        threads = CORES if threads is None else threads
        if threads < 1:
            raise DfcError(f"`threads` must be at least 1, not {threads}.")
        self._path = Path(path).expanduser().absolute()
        self._sessions: dict[int, Any] = {}  # by process
        try:
            content = self._path.read_bytes()
            self._graph, self._threads = content + _VIEWS_AS_INPUT, threads
            described = _described(self._session.get_modelmeta().custom_metadata_map, content)
        except (OSError, DfcError) as error:
            reason = f"{error.strerror}." if isinstance(error, OSError) else error
            raise DfcError(f"Cannot use {path} as an exported guard. {reason}") from error
        self.classes: list[str] = described["classes"]
        self.false_alarm_rate: float = described["false_alarm_rate"]
        self._views = [Preprocessing(**view) for view in described.get("views", [])]
        self._blank_rule = stored_rule(described.get("blank_rule", {}))
        self._lowest_rate = described.get("lowest_rate", self.false_alarm_rate)
        self._draft_side = self._views[0].draft_side if self._views else None
        self._mapping = next((view.mapping for view in self._views if view.mapping), None)
        if described.get("format_version", 1) < 3:
            self._mapping = without_tags(self._mapping)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process opens the file again."""
        return partial(type(self), threads=self._threads), (self._path,)

    def __call__(self, images: Any) -> Any:
        """Score one image or several.

        Args:
            images: An image file, a folder, a video file, encoded bytes, a binary file object, a PIL image, an array
                of height × width × channels, or an iterable of those. Colour arrays must be RGB, not OpenCV's BGR.

        Returns:
            A `Verdict` for one image, and a list of them for a folder, a video or a batch. An image that cannot be
            read gets the verdict `unreadable`, with the reason.

        Raises:
            DfcError: If an input is of another type, or a folder cannot be listed.

        Example:
            alarms = [verdict.path for verdict in guard("new_images") if verdict.is_alarm]
        """
        verdicts = list(self.stream(images))
        return verdicts[0] if inputs.is_single(images) else verdicts

    def stream(self, images: Any) -> Iterator[Verdict]:
        """Score any number of images in bounded memory.

        Args:
            images: Anything that the guard can be called on, including an endless iterator of frames.

        Returns:
            An iterator of verdicts, in the order of the images.

        Raises:
            DfcError: During iteration, if an input is of another type, or a folder cannot be listed.

        Example:
            for verdict in guard.stream("shift.mp4"):
                print(verdict.path, verdict.verdict)
        """
        each = inputs.each_image(images)
        if self._threads == 1 or inputs.is_single(images):
            return map(self._score, each)
        return map_in_threads(self._score, each, chunk=1, threads=self._threads)

    @property
    def _session(self) -> Any:
        """A forked process opens its own, since the inherited one has lost its threads."""
        if os.getpid() not in self._sessions:
            self._sessions[os.getpid()] = open_session(self._graph, self._threads)
        return self._sessions[os.getpid()]

    def _feed(self, image: Image.Image) -> dict[str, np.ndarray]:
        if not self._views:  # one of the first exports
            return {"images": np.asarray(image)[None], VIEWS: _BLACK}
        return {"images": _BLACK, VIEWS: np.concatenate([view(image).ravel() for view in self._views])}

    def _score(self, image: Any) -> Verdict:
        path = inputs.path_of(image)
        try:
            opened = inputs.open_image(image, self._draft_side, self._mapping)
            reason = self._blank_rule(opened, partial(inputs.open_image, image, None, self._mapping))
        except UnreadableImage as error:
            return Verdict(UNREADABLE, path=path, reason=str(error))
        outputs = self._session.run(None, self._feed(opened))
        kind, label, confidence, p_value, score = (column.item() for column in outputs)
        if not math.isfinite(score + confidence):
            return Verdict(UNREADABLE, path=path, reason=inputs.NOT_FINITE)
        name, confidence = (self.classes[label], confidence) if self.classes else (None, None)
        verdict = Verdict(DECISIONS[kind], name, confidence, p_value, score, path)
        return verdict if reason is None else verdict.as_blank(reason, self._lowest_rate)


def _described(metadata: dict[str, str], content: bytes) -> dict[str, Any]:
    if "false_alarm_rate" not in metadata:
        raise DfcError("It is some other ONNX model. Make one with `dfc guard export`.")
    digest = hashlib.sha256(memoryview(content)[:-_SEAL_BYTES]).hexdigest()
    if "format_version" in metadata and metadata.get("sha256") != json.dumps(digest):  # the first exports have neither
        raise DfcError("It is damaged, or was changed after its export. Copy it again.")
    if int(metadata.get("format_version", 1)) > FORMAT_VERSION:
        raise DfcError(f"Its format version, {metadata['format_version']}, is newer than this dfc reads. Upgrade dfc.")
    return {key: json.loads(text) for key, text in metadata.items()}
