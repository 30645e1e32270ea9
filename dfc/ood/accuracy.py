"""Classifying by nearest neighbours, for models that have no class head."""

import torch
from torch import Tensor
from torch.nn import functional

from dfc.ood.neighbours import nearest

_VOTERS = 20  # as in SSD
_FOLDS = 5


def knn_vote(bank: Tensor, bank_labels: Tensor, queries: Tensor) -> Tensor:
    """An unweighted vote among cosine neighbours; the lowest label wins a tie."""
    _, rows = nearest(bank, queries, min(_VOTERS, len(bank)))
    return bank_labels[rows].cpu().mode(dim=1).values.to(queries.device)


def cross_validated_accuracy(vectors: Tensor, labels: Tensor) -> float:
    """Each of five stratified folds is classified by the others."""
    folds = torch.empty_like(labels)
    folds[labels.argsort(stable=True)] = torch.arange(len(labels), device=labels.device) % _FOLDS
    hits = [
        knn_vote(vectors[~inside], labels[~inside], vectors[inside]) == labels[inside]
        for inside in functional.one_hot(folds).bool().T
        if not inside.all()
    ]
    return torch.cat(hits).float().mean().item() if hits else 0.0
