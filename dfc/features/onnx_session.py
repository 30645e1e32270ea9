"""Opening an ONNX graph, the same way in the whole product and in the runtime without torch."""

import ctypes
import os
import weakref
from typing import Any

from dfc.errors import DfcError

_sessions: weakref.WeakSet[Any] = weakref.WeakSet()


def _keep_inherited_sessions() -> None:
    """A forked process must never free one, even on exit: that would wait for threads which only its parent has."""
    for session in _sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_inherited_sessions)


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
        session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors share no other base
        raise DfcError(
            f"ONNX Runtime {onnxruntime.__version__} cannot open it ({str(error)[:200]}). If the file is complete, "
            "upgrade onnxruntime; if not, copy it again."
        ) from error
    _sessions.add(session)
    return session
