from dfc.models.base import ClassifierModule


class CrossEntropyModule(ClassifierModule):
    """A backbone and a linear head, trained with cross-entropy. The optimiser's defaults are the paper's F.2."""
