"""Detectors, the domain filter, fusion and metrics: tensors in, tensors out."""

from dfc.ood.arrays import evaluate
from dfc.ood.detector import Detector
from dfc.ood.detectors.pytorch_ood import PytorchOOD
from dfc.ood.features import Features

__all__ = ["Detector", "Features", "PytorchOOD", "evaluate"]
