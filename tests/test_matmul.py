"""The faster kernels give the plain ones' results."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from dfc.data.images import ArrayImages
from dfc.data.pixels import ahead
from dfc.data.pixels.preprocessing import Preprocessing
from dfc.data.pixels.store import Pixels
from dfc.features.encoder import DomainEncoder
from dfc.features.indexed import encode
from dfc.features.sets import ImageSet
from dfc.ood.matmul import gram, product, use_fast_products


@pytest.fixture(autouse=True)
def onednn_on_any_cpu(monkeypatch):
    monkeypatch.setattr("dfc.ood.matmul._HAS_ONEDNN", torch.backends.mkldnn.is_available())


@pytest.fixture
def images():
    return ArrayImages.of(np.random.default_rng(0).integers(0, 256, (40, 20, 24, 3), dtype=np.uint8))


@pytest.mark.parametrize("rows", [0, 1, 17, 300])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_products_are_numpys(rows, dtype):
    random = np.random.default_rng(rows)
    left, right = random.normal(size=(rows, 600))[:, ::2], random.normal(size=(300, 200))
    tensors = torch.tensor(left.repeat(2, axis=1), dtype=dtype)[:, ::2], torch.tensor(right, dtype=dtype)
    np.testing.assert_allclose(product(*tensors), left @ right, atol=1e-4)
    np.testing.assert_allclose(gram(tensors[0]), np.einsum("ni,nj->ij", left, left), atol=1e-3)


def test_a_frozen_layer_keeps_its_results_and_its_gradients():
    torch.manual_seed(0)
    plain, inputs = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256, bias=False)), torch.randn(3, 20, 256)
    use_fast_products(fast := copy.deepcopy(plain))
    with torch.no_grad():
        torch.testing.assert_close(fast(inputs), plain(inputs))
    for network in (plain, fast):
        network(inputs).sum().backward()
    torch.testing.assert_close(fast[0].weight.grad, plain[0].weight.grad)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_half_precision_has_a_cache_of_its_own(device, images, shared):
    def layers(precision):
        encoder = DomainEncoder.pretrained("test_vit", 32, str(shared / "filter.safetensors"), precision=precision)
        return encode(encoder, ImageSet.of("noise", images), torch.device(device))["layers"], encoder.images_forwarded

    (full, _), (half, forwarded), (again, forwarded_again) = map(layers, ["float32", "float16", "float16"])
    assert (forwarded, forwarded_again) == (len(images), 0) and half.dtype == torch.float32 and half.equal(again)
    assert 0 < (half - full).norm() < 0.01 * full.norm()


@pytest.mark.gpu
def test_a_gpu_is_fed_by_processes_that_draw_no_random_numbers(images):
    pixels, batches = Pixels(images, Preprocessing(16)), np.split(np.arange(40)[::-1], 10)
    before, loaded = torch.get_rng_state(), ahead.read_ahead(pixels, batches, torch.device("cuda"))
    assert loaded.num_workers > 0
    assert all(batch.equal(pixels[rows]) for batch, rows in zip(loaded, batches, strict=True))
    assert torch.get_rng_state().equal(before)
