import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from torchvision import transforms
from torchvision.transforms import functional

from dfc.data.pixels import colour
from dfc.data.pixels.augmentation import AUGMENTATIONS, resized_crop
from dfc.data.sources.demo import OOD_SETS

SIZE = 32
PAPERS = {
    "flip_crop": [
        *(transforms.Resize(SIZE), transforms.CenterCrop(SIZE)),
        *(transforms.RandomHorizontalFlip(), transforms.RandomCrop(SIZE, padding=4)),
    ],
    "supcon": [
        *(transforms.RandomResizedCrop(SIZE, scale=(0.2, 1)), transforms.RandomHorizontalFlip()),
        transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)], p=0.8),
        transforms.RandomGrayscale(0.2),
    ],
    "domainbed": [
        *(transforms.RandomResizedCrop(SIZE, scale=(0.7, 1)), transforms.RandomHorizontalFlip()),
        *(transforms.ColorJitter(0.3, 0.3, 0.3, 0.3), transforms.RandomGrayscale()),
    ],
}


def summaries(images):
    """Colour, contrast, and where the light falls."""
    half = SIZE // 2
    red, green, blue = images.mean(dim=(2, 3)).T
    grey = images.mean(dim=1)
    sideways, downwards = grey[:, :, :half] - grey[:, :, half:], grey[:, :half] - grey[:, half:]
    values = [red, red - green, green - blue, grey.std(dim=(1, 2)), sideways.mean((1, 2)), downwards.mean((1, 2))]
    return torch.stack(values).numpy()


@pytest.mark.parametrize("width", [96, 120])
@pytest.mark.parametrize("name", PAPERS)
def test_one_batch_has_the_distribution_of_torchvision_on_single_images(name, width):
    from sklearn.datasets import load_sample_image

    torch.manual_seed(0)
    photo, count = Image.fromarray(load_sample_image("china.jpg")).resize((width, 96)), 600
    if name == "flip_crop":
        photo = photo.resize((SIZE + (width - 96), SIZE))  # whole pixels, so that both crop the same ones
    augmentation = AUGMENTATIONS[name]
    stored = torch.from_numpy(augmentation.stored_as(SIZE, width)(photo).copy()).expand(count, -1, -1, -1)
    ours = augmentation(stored, torch.full((count,), photo.width / photo.height), SIZE)
    transform = transforms.Compose([*PAPERS[name], transforms.ToTensor()])
    theirs = torch.stack([transform(photo) for _ in range(count)])
    for own, reference in zip(summaries(ours), summaries(theirs), strict=True):
        # Pillow rounds down after every step, which is worth about one grey level.
        assert stats.wasserstein_distance(own, reference) < 0.15 * reference.std() + 1 / 255


def test_colour_operations_equal_torchvisions():
    torch.manual_seed(0)
    images = torch.rand(16, 3, 8, 8)
    order = torch.rand(16, 4).argsort(dim=1)
    amounts = torch.tensor([1, 1, 1, 0]) + torch.rand(16, 4) - 0.5
    operations = [getattr(functional, f"adjust_{name}") for name in ("brightness", "contrast", "saturation", "hue")]
    expected = []
    for image, steps, factors in zip(images, order.tolist(), amounts.tolist(), strict=True):
        for step in steps:
            image = operations[step](image, factors[step])
        expected.append(image)
    colour.jitter_(images, order, amounts)
    torch.testing.assert_close(images, torch.stack(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize("size", [12, 48])
def test_the_crop_equals_pillows(size):
    tile = OOD_SETS["sklearn_china"]()[70]
    expected = Image.fromarray(tile).resize((size, size), Image.Resampling.BILINEAR, box=(4, 8, 34, 36))
    box = torch.tensor([[4, 8, 30, 28]]) / 40
    ours = resized_crop(torch.tensor(tile).permute(2, 0, 1)[None], box, torch.tensor([False]), size)
    assert np.abs(255 * ours[0].permute(1, 2, 0).numpy() - np.asarray(expected)).max() <= 1.01


@pytest.mark.parametrize("name", ["flip_crop", "supcon", "domainbed"])
def test_a_device_other_than_cuda_is_waited_for(name, monkeypatch):
    """Apple's GPUs would read the draws after they were freed. `meta` stands for them."""
    waits, to = [], torch.Tensor.to

    def recording(tensor, *arguments, non_blocking=False, **options):
        waits.append(not non_blocking)
        return to(tensor, *arguments, **options)

    monkeypatch.setattr(torch.Tensor, "to", recording)
    AUGMENTATIONS[name](torch.empty(8, 3, 16, 16, dtype=torch.uint8, device="meta"), torch.ones(8), 16)
    assert len(waits) >= 3 and all(waits)
