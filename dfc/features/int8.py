"""The frozen network in 8-bit integers, run by ONNX Runtime on the CPU, whatever the device."""

import copy
import math
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from dfc.common.extras import require
from dfc.data.images import content_hash
from dfc.data.pixels.preprocessing import Preprocessing
from dfc.errors import DfcError
from dfc.features.cache import FeatureCache
from dfc.features.encoder import DomainEncoder, Encoder
from dfc.features.onnx_session import open_session
from dfc.networks import graphs
from dfc.networks.layers import Readout
from dfc.ood.features import Spaces

SPACES = ("domain", "layers")
PLACEHOLDER = "dfc::Int8Network"  # stands for the graph in a larger one that torch exports
_LATEST_GRAPH: dict[tuple[str, int], bytes] = {}  # tracing takes seconds, which a second fit need not spend


def check_installed(purpose: str) -> None:
    """Making one needs these packages. Running it needs ONNX Runtime alone."""
    require(purpose, "onnx", "onnxruntime", "onnxscript")


class Int8Network(nn.Module):
    """An ONNX graph from one image, uint8 [3, size, size], to the fields of a `Readout`.

    Images go through it one at a time: activations are scaled for each call, so a batch would mix them.
    """

    def __init__(self, graph: bytes, name: str, blocks: int) -> None:
        super().__init__()
        self.graph, self.name, self.blocks = graph, name, blocks

    @classmethod
    def from_state(cls, state: dict[str, Tensor], name: str, blocks: int) -> Self:
        """Opened now, so that a missing runtime is reported before any image is read."""
        network = cls(state["_extra_state"].numpy().tobytes(), name, blocks)
        _ = network.session
        return network

    def get_extra_state(self) -> Tensor:
        return torch.frombuffer(bytearray(self.graph), dtype=torch.uint8)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "session"}

    @cached_property
    def session(self) -> Any:
        """One thread for each image: more of its own would contend with torch's, which spin after the detectors."""
        return open_session(self.graph, threads=1)

    def forward(self, images: Tensor, outputs: tuple[str, ...]) -> list[Tensor]:
        pixels, session = (images * 255).round().to(torch.uint8), self.session
        if torch.compiler.is_exporting():
            shapes = [[pixels.shape[0], *output.shape] for output in session.get_outputs() if output.name in outputs]
            types = [torch.float32] * len(shapes)
            return list(torch.onnx.ops.symbolic_multi_out(PLACEHOLDER, [pixels], dtypes=types, shapes=shapes))

        def run(image: np.ndarray) -> list[np.ndarray]:
            return session.run(list(outputs), {"images": np.ascontiguousarray(image)})

        with ThreadPoolExecutor(threads := min(torch.get_num_threads(), len(pixels))) as pool:
            results = list((pool.map if threads > 1 else map)(run, pixels.cpu().numpy()))
        return [torch.from_numpy(np.stack(column)).to(images.device) for column in zip(*results, strict=True)]


class Int8Encoder(Encoder):
    """Gives the spaces that a `DomainEncoder` gives, with other values."""

    network: Int8Network

    @classmethod
    def of(cls, exact: DomainEncoder, depth: float, preprocessing: Preprocessing) -> Self:
        """From the first blocks of that encoder; `depth` is their share."""
        if "layers" not in exact.offers:
            raise DfcError(f"{exact.network.name} can only run at the speed 'exact'; the others need a timm ViT.")
        blocks = math.ceil(depth * len(exact.network.model.blocks))  # type: ignore[arg-type]
        graph = _graph_of(exact, blocks)
        encoder = cls(Int8Network(graph, exact.network.name, blocks), preprocessing)
        encoder.cache = FeatureCache(
            content_hash(graph + f"{preprocessing} {preprocessing.draft_side}".encode()).hexdigest()
        )
        return encoder

    @property
    def offers(self) -> set[str]:
        return set(SPACES)

    def forward(self, images: Tensor) -> Spaces:
        return dict(zip(SPACES, self.network(images, SPACES), strict=True))

    def patches(self, images: Tensor) -> Tensor:
        return self.network(images, ("patches",))[0]


class _OneImage(nn.Module):
    def __init__(self, exact: DomainEncoder, blocks: int) -> None:
        super().__init__()
        self.encoder = copy.deepcopy(exact).cpu()
        model: Any = self.encoder.network.model
        model.blocks = model.blocks[:blocks]

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        return tuple(values[0] for values in self.encoder.readout(image[None].float() / 255))


def _graph_of(exact: DomainEncoder, blocks: int) -> bytes:
    if (key := (exact.fingerprint(), blocks)) not in _LATEST_GRAPH:
        size = exact.preprocessing.size
        traced = graphs.trace(
            _OneImage(exact, blocks), {"images": torch.zeros(3, size, size, dtype=torch.uint8)}, Readout._fields
        )
        _LATEST_GRAPH.clear()
        _LATEST_GRAPH[key] = graphs.quantised(traced).SerializeToString()
    return _LATEST_GRAPH[key]
