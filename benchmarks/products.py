"""The large products on one thread, as shares of the peak: the most that any library here gets from square matrices."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from onnx import TensorProto, helper, numpy_helper

from benchmarks.measure import Line, in_turns, threads
from benchmarks.speeds import plain_network
from dfc.features.encoder import DomainEncoder
from dfc.features.onnx_session import open_session
from dfc.guard.speeds import SPEEDS, at_speed
from dfc.networks import dinov2
from dfc.ood import kernel, neighbours
from dfc.ood.matmul import gram, product

_SIDE, _WIDTH, _BLOCKS, _IMAGES = 2048, 384, 12, 5
Work = Callable[[], object]


def network_operations(size: int, blocks: int = _BLOCKS) -> float:
    """Of ViT-S/14 on one image, counting a multiplication and an addition as two."""
    tokens = (size // dinov2.PATCH) ** 2 + 1
    return 2 * (blocks * (12 * tokens * _WIDTH**2 + 2 * tokens**2 * _WIDTH) + 3 * size**2 * _WIDTH)


def _in_onnx_runtime(square: torch.Tensor) -> Work:
    left = helper.make_tensor_value_info("left", TensorProto.UINT8, square.shape)
    out = helper.make_tensor_value_info("out", TensorProto.INT32, square.shape)
    node = helper.make_node("MatMulInteger", ["left", "right"], ["out"])
    graph = helper.make_graph([node], "square", [left], [out], [numpy_helper.from_array(square.numpy(), "right")])
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
    return partial(open_session(model.SerializeToString(), 1).run, None, {"left": square.byte().numpy()})


def _square_products(dtype: torch.dtype) -> list[Work]:
    square = torch.randint(-60, 60, (_SIDE, _SIDE)).to(dtype)
    if dtype == torch.int8:
        return [_in_onnx_runtime(square), partial(torch._int_mm, square, square.T)]  # torch's crawls without VNNI
    other = square.clone()  # NumPy would halve the work of a matrix with itself
    return [lambda: square @ other.T, lambda: square.numpy() @ other.numpy().T, partial(product, square, other.T)]


def share_of_peak(what: str, work: Work, operations: float, dtype: torch.dtype, target: str = "≥ 0.7") -> Line:
    own, *squares = in_turns(work, *_square_products(dtype), rounds=5, clock=time.process_time)
    rate, peak = operations / own / 1e9, 2 * _SIDE**3 / min(squares) / 1e9
    detail = f"{rate:.0f} of {peak:.0f} billion {str(dtype).removeprefix('torch.')} operations a second"
    return Line(f"Share of the peak: {what}", rate / peak, target, detail)


def products() -> Iterator[Line]:
    with threads(1), torch.no_grad():
        bank, queries = torch.rand(15_000, 2048), torch.rand(2000, 2048)
        search = partial(neighbours.nearest, bank, queries, 200)
        yield share_of_peak("neighbour search", search, 2 * len(queries) * bank.numel(), torch.float32)
        landmarks, points = torch.rand(4096, 3072), torch.rand(2048, 3072)
        distances = partial(kernel.distances_between, points, landmarks)
        yield share_of_peak("a kernel's distances", distances, 2 * len(points) * landmarks.numel(), torch.float32)
        rows = torch.rand(2048, 4096, dtype=torch.float64)
        yield share_of_peak("its normal equations", partial(gram, rows), rows.numel() * 4096, torch.float64)

        images, operations = torch.rand(_IMAGES, 3, 224, 224), _IMAGES * network_operations(224)
        yield share_of_peak("DINOv2 in plain PyTorch", partial(plain_network(), images), operations, torch.float32, "")
        encoder = DomainEncoder.pretrained(dinov2.NAME, 224)
        yield share_of_peak("DINOv2 as dfc runs it", partial(encoder, images), operations, torch.float32)
        for name in ("balanced", "fast"):
            size, depth, _ = speed = SPEEDS[name]
            int8 = at_speed(DomainEncoder.pretrained(dinov2.NAME, size), speed, is_alone=True)
            work = partial(int8, torch.rand(4 * _IMAGES, 3, size, size))
            operations = 4 * _IMAGES * network_operations(size, round(depth * _BLOCKS))
            yield share_of_peak(f"the network of `{name}`", work, operations, torch.int8)
