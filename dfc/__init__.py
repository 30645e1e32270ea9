"""Train single-domain image classifiers, measure what they wrongly accept, and guard them."""

__version__ = "0.1.0"
