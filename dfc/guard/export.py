"""A guard as one ONNX graph, from raw pixels of any size to verdicts."""

import copy
import hashlib
import json
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor, nn

from dfc.common.extras import require
from dfc.common.files import refuse_foreign, write_file
from dfc.data.pixels.preprocessing import Preprocessing
from dfc.errors import DfcError
from dfc.features.encoder import Encoders
from dfc.features.int8 import PLACEHOLDER, Int8Network
from dfc.guard.exported import FORMAT_VERSION, VIEWS
from dfc.guard.state import GuardState
from dfc.guard.verdicts import DECISIONS
from dfc.networks import graphs

_OUTPUTS = ["verdict", "label", "confidence", "p_value", "score"]
_MARK = b"\x0a\x10false_alarm_rate\x12"  # that key as ONNX stores it; the bare word is in users' configs too


def resize_like_pillow(images: Tensor, view: Preprocessing) -> Tensor:
    """[N, 3, H, W] in 0..255 to [N, 3, size, size]. ONNX's own Resize rounds and treats the crop differently."""
    # Pixel centres, counted with tensors so that the height and the width stay free in the graph.
    ys, xs = (torch.ones_like(line).cumsum(0) - 0.5 for line in (images[0, 0, :, 0], images[0, 0, 0]))
    height, width = ys[-1] + 0.5, xs[-1] + 0.5
    side = torch.minimum(height, width) * view.crop_fraction

    def weights(centres: Tensor, length: Tensor) -> Tensor:
        extent = side if view.fit == "crop" else length
        step = extent / view.size
        targets = (length - extent) / 2 + step * (torch.arange(view.size) + 0.5)
        distance = (centres - targets[:, None]).abs() / step.clamp(min=1)
        if view.interpolation == "bilinear":
            kernel = (1 - distance).clamp(min=0)
        else:  # Keys's cubic with a = −0.5
            far = distance.clamp(max=2)
            kernel = torch.where(far < 1, (1.5 * far - 2.5) * far * far + 1, ((-0.5 * far + 2.5) * far - 4) * far + 2)
        return kernel / kernel.sum(dim=1, keepdim=True)  # [size, length]

    def to_bytes(values: Tensor) -> Tensor:  # Pillow rounds after each of its two passes
        return (values + 0.5).floor().clamp(0, 255)

    return to_bytes(weights(ys, height) @ to_bytes(images @ weights(xs, width).T))


class _Graph(nn.Module):
    def __init__(self, state: GuardState, rate: float) -> None:
        super().__init__()
        self.encoders, self.scorer, self.rate = copy.deepcopy(state.image_encoders()).cpu(), state.scorer, rate
        self.min_confidence = state.min_confidence

    def forward(self, images: Tensor, given_views: Tensor) -> tuple[Tensor, ...]:
        channels_first, views = images.float().permute(0, 3, 1, 2), {}
        roles = self.encoders.roles
        for (role, encoder), given in zip(roles.items(), given_views.split(_view_lengths(self.encoders)), strict=True):
            resized = resize_like_pillow(channels_first, encoder.preprocessing)
            views[role] = (resized + given.float().view(resized.shape[1:])) / 255
        return tuple(self.scorer(self.encoders(views), self.rate, self.min_confidence))


def _view_lengths(encoders: Encoders) -> list[int]:
    return [3 * encoder.preprocessing.size**2 for encoder in encoders.roles.values()]


def export_onnx(state: GuardState, path: Path, rate: float) -> None:
    """Write the graph, with its verdicts, classes and rate as metadata."""
    require("Exporting", "onnx", "onnxscript")
    refuse_foreign(path, _MARK, "an exported guard")
    encoders = state.image_encoders()
    interpolations = {encoder.preprocessing.interpolation for encoder in encoders.roles.values()}
    if others := interpolations - {"bilinear", "bicubic"}:
        raise DfcError(f"Only bilinear and bicubic preprocessing can be exported, not {others.pop()}.")
    no_views = torch.zeros(sum(_view_lengths(encoders)), dtype=torch.uint8)
    examples = {"images": torch.zeros(2, 80, 96, 3, dtype=torch.uint8), VIEWS: no_views}
    model = graphs.trace(_Graph(state, rate), examples, _OUTPUTS, {"images": ("batch", "height", "width")})
    graphs.make_constant(model, VIEWS, no_views)
    if isinstance(frozen := encoders.roles["domain"].network, Int8Network):
        graphs.replace_with_loop(model, PLACEHOLDER, frozen.graph)
    described = {"verdicts": DECISIONS, "classes": state.classes, "false_alarm_rate": rate}
    views = [encoder.preprocessing.as_dict() for encoder in encoders.roles.values()]
    described |= {"views": views, "format_version": FORMAT_VERSION, "min_confidence": state.min_confidence}
    described |= {"blank_rule": asdict(state.blank_rule), "lowest_rate": state.scorer.lowest_rate}
    for key, value in described.items():
        model.metadata_props.add(key=key, value=json.dumps(value))
    content = model.SerializeToString()
    # Protocol buffers that are joined are merged, so the checksum can follow the bytes that it covers.
    seal = type(model)(metadata_props=[{"key": "sha256", "value": json.dumps(hashlib.sha256(content).hexdigest())}])
    write_file(path, content + seal.SerializeToString())
