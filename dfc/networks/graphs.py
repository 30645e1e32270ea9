"""From torch modules to ONNX graphs, and from those to int8."""

import logging
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn


def trace(
    module: nn.Module, examples: dict[str, Tensor], outputs: Sequence[str], free_axes: Mapping[str, Sequence[str]] = {}
) -> Any:
    """The ModelProto of a module. `free_axes` names the leading axes of those inputs that may have any size."""
    shapes = tuple(dict(enumerate(free_axes.get(name, ()))) or None for name in examples)
    with _quietly(), torch.no_grad():
        program = torch.onnx.export(
            module.eval(),
            tuple(examples.values()),
            input_names=list(examples),
            output_names=list(outputs),
            dynamic_shapes=shapes if free_axes else None,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with the exporting machine's paths
    return program.model_proto


def make_constant(model: Any, name: str, value: Tensor) -> None:
    """Turn an input into an initializer."""
    import onnx

    (declared,) = (one for one in model.graph.input if one.name == name)
    model.graph.input.remove(declared)
    model.graph.initializer.append(onnx.numpy_helper.from_array(value.numpy(), name))


def quantised(model: Any) -> Any:
    """With its products with weights in 8-bit integers, scaled for each output and for each call's activations.

    Weights keep 7 bits. A CPU without VNNI adds pairs of products in 16 bits, which 8-bit weights would overflow.
    """
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    with _quietly(), tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "int8.onnx")
        quantize_dynamic(model, file, op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=True)
        return onnx.load(file)


def replace_with_loop(model: Any, placeholder: str, one_image: bytes) -> None:
    """In the place of the operator `domain::name`, run another model on each image of its batch."""
    import onnx

    (node,) = (node for node in model.graph.node if f"{node.domain}::{node.op_type}" == placeholder)
    body = onnx.compose.add_prefix_graph(onnx.load_from_string(one_image).graph, "one_image/")
    del body.output[len(node.output) :]
    (own_opset,) = (opset for opset in model.opset_import if opset.domain == node.domain)
    model.opset_import.remove(own_opset)
    node.CopyFrom(onnx.helper.make_node("Scan", node.input, node.output, body=body, num_scan_inputs=1))


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter and the quantiser advise their own users, not ours."""
    earlier, root = logging.root.manager.disable, logging.getLogger()
    handlers = list(root.handlers)  # the quantiser's first message gives the root logger one
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(earlier)
        root.handlers = handlers
