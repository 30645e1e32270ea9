"""What the `gpu` tests count on. On a real device these check that the fake is true to it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional

from dfc.ood.precision import full_precision

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "mistake",
    [
        lambda there, here: there + here,
        lambda there, here: torch.cat([there, here]),
        lambda there, here: here[there.long()],
        lambda there, here: there.index_select(0, here.long()),
        lambda there, here: (2 * there)[:1].numpy(),
        lambda there, here: torch.rand(2, device=there.device, generator=torch.Generator()),
    ],
)
def test_mixing_devices_is_an_error_in_any_thread(mistake):
    there, here = torch.ones(2).to("cuda"), torch.ones(2)
    with ThreadPoolExecutor(1) as pool:
        for attempt in (mistake, lambda *both: pool.submit(mistake, *both).result()):
            with pytest.raises((RuntimeError, TypeError), match=r"device|cuda"):
                attempt(there, here)


def test_numbers_and_indices_may_come_from_the_host():
    there = torch.arange(3.0, device="cuda")
    result = there[torch.tensor([2, 0])] * torch.tensor(2.0)
    assert result.is_cuda and result.cpu().is_cpu and result.tolist() == [4, 0]


def test_convolutions_are_coarse_except_in_full_precision():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this device has no TF32")
    images, kernel = torch.randn(8, 64, 16, 16), torch.randn(64, 64, 3, 3)

    def error():
        return (functional.conv2d(images.cuda(), kernel.cuda()).cpu() - functional.conv2d(images, kernel)).abs().max()

    assert error() > 5e-3
    with full_precision(torch.device("cuda")):
        assert error() < 1e-3


def test_autocast_acts_on_the_device_alone():
    square = torch.eye(2)
    with torch.autocast("cuda", torch.float16):
        assert (square.cuda() @ square.cuda()).dtype == torch.float16 and (square @ square).dtype == torch.float32
