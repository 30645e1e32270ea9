"""A guard as one ONNX graph, from raw pixels of any size to verdicts."""

import copy
import json
import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from dfc.data.pixels.preprocessing import Preprocessing
from dfc.errors import DfcError
from dfc.extras import require
from dfc.files import refuse_foreign, write_file
from dfc.guard.contents import Contents
from dfc.guard.verdicts import KINDS

_OUTPUTS = ["verdict", "label", "confidence", "p_value", "score"]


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
    def __init__(self, contents: Contents, rate: float) -> None:
        super().__init__()
        self.encoders, self.judge, self.rate = copy.deepcopy(contents.image_encoders()).cpu(), contents.judge, rate

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        channels_first = images.float().permute(0, 3, 1, 2)
        views = {
            role: resize_like_pillow(channels_first, encoder.preprocessing) / 255
            for role, encoder in self.encoders.roles.items()
        }
        return tuple(self.judge(self.encoders(views), self.rate))


def export_onnx(contents: Contents, path: Path, rate: float) -> None:
    """Write the graph, with its verdicts, classes and rate as metadata."""
    require("Exporting", "onnx", "onnxscript")
    refuse_foreign(path, b"false_alarm_rate", "an exported guard")
    interpolations = {encoder.preprocessing.interpolation for encoder in contents.image_encoders().roles.values()}
    if others := interpolations - {"bilinear", "bicubic"}:
        raise DfcError(f"Only bilinear and bicubic preprocessing can be exported, not {others.pop()}.")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            _Graph(contents, rate).eval(),
            (torch.zeros(2, 80, 96, 3, dtype=torch.uint8),),
            input_names=["images"],
            output_names=_OUTPUTS,
            dynamic_shapes=({0: "batch", 1: "height", 2: "width"},),
            verbose=False,
        )
    assert program is not None
    described = {"verdicts": KINDS, "classes": contents.classes, "false_alarm_rate": rate}
    program.model.metadata_props.update({key: json.dumps(value) for key, value in described.items()})
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with the exporting machine's paths
    write_file(path, program.model_proto.SerializeToString())
