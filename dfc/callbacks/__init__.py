"""OOD evaluation, and the plumbing of a run."""

from dfc.callbacks.ood import OODEvaluation

__all__ = ["OODEvaluation"]
