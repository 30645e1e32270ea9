"""Train single-domain image classifiers, measure what they wrongly accept, and guard them."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from dfc.errors import DfcError

if TYPE_CHECKING:
    from dfc import ood
    from dfc.experiments.run import Run
    from dfc.guard.exported import ExportedGuard
    from dfc.guard.guard import Guard
    from dfc.guard.verdicts import Verdict
    from dfc.review.audit_page import audit

__version__ = "0.3.0"
__all__ = ["DfcError", "ExportedGuard", "Guard", "Run", "Verdict", "audit", "ood"]

# Otherwise ONNX Runtime reports its use to Microsoft, from a thread that makes forked processes hang when they exit.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Imported on first use, so that `dfc --help` need not wait for torch.
_LAZY = {
    "ExportedGuard": "dfc.guard.exported",
    "Guard": "dfc.guard.guard",
    "Run": "dfc.experiments.run",
    "Verdict": "dfc.guard.verdicts",
    "audit": "dfc.review.audit_page",
}


def __getattr__(name: str) -> Any:
    if name == "ood":
        return importlib.import_module("dfc.ood")
    if name not in _LAZY:
        raise AttributeError(f"module 'dfc' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
