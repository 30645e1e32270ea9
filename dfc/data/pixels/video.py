"""The frames of a video file, through PyAV."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dfc.data.pixels.formats import library
from dfc.data.pixels.raster import MAX_PIXELS, ColourCodes, Raster, Tags, UnreadableImage, check_size

_SLACK_SECONDS = 0.25  # by which a whole video may end before its stated length
_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,asf,flv"  # no playlists, which name other files and addresses


class Frame(NamedTuple):
    """Two views of the same pixels: RGB, or grey at their own depth."""

    pixels: np.ndarray  # turned, but never mirrored; for a mapping that does not follow tags
    raster: Raster  # as it is displayed, with its depth and its colour space


def read_video(path: Path) -> Iterator[Frame]:
    """From the first keyframe on. A fault raises `UnreadableImage` after the frames before it."""
    av, options = library("av", "Video"), {"format_whitelist": _CONTAINERS}
    try:
        with path.open("rb") as file, av.open(file, container_options=options, metadata_errors="replace") as video:
            streams = [one for one in video.streams.video if not one.disposition & av.stream.Disposition.attached_pic]
            if not streams:
                raise UnreadableImage("a video file with no picture in it")
            yield from map(_frame, _decoded(video, streams[0], (video.duration or 0) / av.time_base))
    except (av.FFmpegError, OSError, ValueError) as error:
        raise UnreadableImage(f"a damaged video, or in another format ({getattr(error, 'strerror', error)})") from error


def _decoded(video: Any, stream: Any, length: float) -> Iterator[Any]:
    check_size(stream.width or 1, stream.height or 1)
    # Strictly decoded, H.264 fails on any mention of a frame from before the cut. It marks damaged frames anyway.
    is_strict = stream.codec_context.name != "h264"
    stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)} | ({"err_detect": "explode"} if is_strict else {})
    has_begun, count, end = False, 0, 0.0
    for packet in video.demux():  # sound too, which counts towards the file's length
        end = max(end, ((packet.pts or packet.dts or 0) + (packet.duration or 0)) * (packet.time_base or 0))
        has_begun |= packet.stream is stream and packet.is_keyframe
        for frame in packet.decode() if has_begun and packet.stream is stream else ():
            if frame.is_corrupt and not is_strict:
                raise UnreadableImage("a damaged video, in which part of this frame is lost")
            yield frame
            count += 1
    if not count or end + max(_SLACK_SECONDS, 2 / (stream.average_rate or 1)) < length:
        raise UnreadableImage(f"the video is cut short: it has {count:,} frames for its {length:.1f} seconds")


def _frame(frame: Any) -> Frame:
    is_deep_grey = frame.format.name.startswith("gray1")
    pixels = frame.to_ndarray(format=None if is_deep_grey else "rgb24")
    values = np.atleast_3d(_as_displayed(pixels, frame.side_data.get("DISPLAYMATRIX")))
    if is_deep_grey:
        bits = frame.format.components[0].bits
        raster = Raster(values, 2**bits - 1, tags=Tags(bits, is_inverted=False))
    else:
        raster = Raster(values, colour_space=ColourCodes(frame.color_primaries, frame.color_trc))
    return Frame(np.rot90(pixels, frame.rotation // 90), raster)


def _as_displayed(pixels: np.ndarray, matrix: Any) -> np.ndarray:
    """Mirrored, and turned to the nearest right angle. The matrix takes (x, y) to (ax + cy, bx + dy)."""
    if matrix is None:
        return pixels
    (a, b, _), (c, d, _), _ = np.frombuffer(matrix, np.int32).reshape(3, 3).tolist()
    if abs(b) + abs(c) > abs(a) + abs(d):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
