"""The one callback that users add to a Trainer of their own."""

from dfc.callbacks.ood import OODEvaluation

__all__ = ["OODEvaluation"]
