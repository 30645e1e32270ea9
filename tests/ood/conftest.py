import pytest
import torch

from dfc.ood.features import Features, Head


@pytest.fixture
def draw():
    """Records from one made-up classifier; `shift` moves them out of distribution."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(*shape, generator=generator)

    means, domain_mean, head = 2 * normal(4, 24), 2 * normal(12), Head(normal(4, 24) / 3, normal(4))

    def record(count, shift=0.0):
        labels = torch.arange(count) % 4
        features = (means[labels] + (1 + shift) * normal(count, 24) + 2).relu()
        domain = domain_mean + (1 + 3 * shift) * normal(count, 12)
        return Features(features, features @ head.weight.T + head.bias, domain, labels, head)

    return record
