"""The driver for images as they come: no cache, no collective, and bounded memory."""

import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

import numpy as np
import torch
from PIL import Image

from dfc.data.pixels.augmentation import to_float
from dfc.data.pixels.preprocessing import Preprocessing
from dfc.data.pixels.raster import UnreadableImage
from dfc.data.pixels.threads import map_in_threads
from dfc.features import inputs
from dfc.features.encoder import Encoders, batch_size_for
from dfc.networks.modes import evaluating
from dfc.ood.features import Features, Spaces
from dfc.ood.precision import full_precision

Check = Callable[[Image.Image, Callable[[], Image.Image]], str | None]  # of an image as decoded, and then in full

_BATCH = 128
_ONE_THREAD = threading.Lock()  # a pass switches the layers' modes and back, which another pass must not see


@dataclass
class Frame:
    """One image of a stream: its pixels for each view, or the reason why it has no features."""

    path: str | None
    views: dict[str, np.ndarray] = field(default_factory=dict)
    fault: str | None = None
    finding: str | None = None  # of the stream's check


def stream_features(
    encoders: Encoders,
    images: inputs.Input,
    device: torch.device,
    more_views: Mapping[str, Preprocessing] = {},
    check: Check | None = None,
) -> Iterator[tuple[list[Frame], Features | None]]:
    """Batches of frames, each with the features, on the CPU, of those that have no fault."""
    views = {role: encoder.preprocessing for role, encoder in encoders.roles.items()} | dict(more_views)
    loaded = map_in_threads(partial(_load, views, check, encoders), inputs.each_image(images))
    while frames := list(islice(loaded, _BATCH)):
        readable = [frame for frame in frames if frame.fault is None]
        if not readable:
            yield frames, None
            continue
        features = _encode(encoders, readable, device)
        finite = features.finite_rows()
        for row in torch.nonzero(~finite)[:, 0]:
            readable[row].fault = inputs.NOT_FINITE
        yield frames, features[finite] if finite.any() else None


def _load(views: Mapping[str, Preprocessing], check: Check | None, encoders: Encoders, image: inputs.Source) -> Frame:
    path = inputs.path_of(image)
    try:
        opened = inputs.open_image(image, encoders.draft_side, encoders.mapping)
        finding = check and check(opened, partial(inputs.open_image, image, None, encoders.mapping))
    except UnreadableImage as error:
        return Frame(path, fault=str(error))
    return Frame(path, {name: view(opened) for name, view in views.items()}, finding=finding or None)


def _encode(encoders: Encoders, frames: list[Frame], device: torch.device) -> Features:
    spaces: Spaces = {}
    with _ONE_THREAD, full_precision(device), evaluating(encoders):
        for role, encoder in encoders.roles.items():
            pixels = torch.from_numpy(np.stack([frame.views[role] for frame in frames])).to(device)
            step = batch_size_for(encoder.preprocessing.size, device)
            parts = [encoder(to_float(batch)) for batch in pixels.split(step)]
            spaces |= {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        return Features.of(spaces, head=encoders.head).to("cpu")
