"""The baseline method."""

from dfc.models.base import ClassifierModule


class CrossEntropyModule(ClassifierModule):
    """A backbone and a linear head, trained with cross-entropy.

    It takes the arguments of `ClassifierModule`. The optimiser's defaults are those of appendix F.2 in Yang et al.,
    Domain Feature Collapse (arXiv 2512.04034).

    Example:
        module = CrossEntropyModule(backbone="resnet18.a1_in1k", optimizer="adamw", lr=1e-3)
    """
