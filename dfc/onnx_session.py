"""Opening an ONNX graph, the same way in the whole product and in the runtime without torch."""

from typing import Any

from dfc.errors import DfcError


def open_session(graph: bytes, threads: int) -> Any:
    """An ONNX Runtime session on the CPU, which several threads may call at once."""
    try:
        import onnxruntime
    except ImportError as error:
        raise DfcError("This guard needs one more package: pip install 'onnxruntime'") from error
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3  # errors alone
    options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads leave the cores to decoding
    try:
        return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors share no other base
        raise DfcError(
            f"ONNX Runtime {onnxruntime.__version__} cannot open it ({str(error)[:200]}). If the file is complete, "
            "upgrade onnxruntime; if not, copy it again."
        ) from error
