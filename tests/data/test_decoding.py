import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFile

from dfc.data.pixels.decoding import UnreadableImage, read_image
from tests.support import save

ramp = np.linspace(0, 255, 48)
RGB = np.stack([np.tile(ramp, (32, 1)), np.tile(ramp[:32, None], (1, 48)), np.full((32, 48), 90)], 2).astype(np.uint8)
GREY = RGB[..., 0]


def difference(path, expected):
    expected = np.dstack([expected] * 3) if expected.ndim == 2 else expected
    return np.abs(np.asarray(read_image(path)).astype(int) - expected).mean()


@pytest.mark.parametrize(
    ("name", "kind", "mode", "tolerance"),
    [
        *[("a.jpg", "PNG", "RGB", 0), ("a.jpg", "WEBP", "RGB", 3), ("a.jpg", "GIF", "RGB", 5)],
        *[("a.png", "JPEG", "RGB", 2), ("a.bmp", "JPEG", "CMYK", 2), ("a.jfif", "MPO", "RGB", 2)],
        *[("a.PNG", "PNG", "RGBA", 0), ("a.tif", "TIFF", "CMYK", 0)],
    ],
)
def test_the_content_decides_not_the_name(tmp_path, name, kind, mode, tolerance):
    assert difference(save(tmp_path / name, Image.fromarray(RGB).convert(mode), format=kind), RGB) <= tolerance


@pytest.mark.parametrize("name", ["deep.png", "deep.tif"])
def test_16_bit_images_are_scaled_not_clipped(tmp_path, name):
    assert difference(save(tmp_path / name, GREY.astype(np.uint16) * 257), GREY) == 0


@pytest.mark.parametrize(("orientation", "turns"), [(0, 0), (1, 0), (3, 2), (6, 1), (8, 3)])
def test_exif_rotation(tmp_path, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert difference(save(tmp_path / "a.jpg", np.rot90(RGB, turns).copy(), exif=exif, quality=95), RGB) < 2


def test_transparency_lies_over_white(tmp_path):
    palette = Image.fromarray(np.array([[0, 1]], np.uint8), "P")
    palette.putpalette([0, 0, 0, 10, 20, 30])
    assert np.asarray(read_image(save(tmp_path / "a.png", palette, transparency=0))).tolist() == [
        [[255, 255, 255], [10, 20, 30]]
    ]


def test_a_jpeg_may_lack_its_last_bytes_but_not_its_half(tmp_path):
    texture = np.random.default_rng(0).integers(0, 256, (160, 160, 3), dtype=np.uint8)
    path = save(tmp_path / "a.jpg", texture)
    whole, content = np.asarray(read_image(path)), path.read_bytes()
    path.write_bytes(content[:-5])
    assert difference(path, whole) < 1
    path.write_bytes(content[: len(content) // 2])
    with pytest.raises(UnreadableImage, match="truncated"):
        read_image(path)


def test_a_huge_image_is_refused_before_it_is_decoded(tmp_path, monkeypatch):
    path = save(tmp_path / "a.png", Image.new("1", (9000, 9000)))
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
    with pytest.raises(UnreadableImage, match="80,000,000 pixels"):
        read_image(path)


def test_multi_band_files(tmp_path):
    pages = [Image.fromarray(GREY)] * 5
    with pytest.raises(UnreadableImage, match="multi-band"):
        read_image(save(tmp_path / "stack.tif", pages[0], save_all=True, append_images=pages[1:]))
    content = io.BytesIO()
    Image.fromarray(RGB).convert("RGBX").save(content, "TIFF")  # a fourth band that is not alpha
    (tmp_path / "bands.tif").write_bytes(content.getvalue())
    with pytest.raises(UnreadableImage, match="4 bands"):
        read_image(tmp_path / "bands.tif")


@pytest.mark.parametrize("name", ["photo.jpg", "photo.png"])
def test_a_draft_is_the_same_picture_halved(name):
    ys, xs = np.mgrid[:1100, :1500]
    pixels = np.stack([xs / 6, ys / 5, 127 + 100 * np.sin(xs / 90)], axis=2).astype(np.uint8)
    file = save(Path(name), pixels)
    for side, expected in {60: (94, 69), 200: (375, 275), 600: (1500, 1100), 2000: (1500, 1100)}.items():
        draft = read_image(file, side)
        assert draft.size == expected
        assert np.abs(np.asarray(draft, float) - read_image(file).resize(expected)).mean() < 1.5


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("draft_side", [None, 50])
def test_half_a_jpeg_is_unreadable(mode, draft_side):
    pixels = np.random.default_rng(0).integers(0, 256, (400, 400, 3), dtype=np.uint8)
    file = save(Path("half.jpg"), Image.fromarray(pixels).convert(mode))
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    with pytest.raises(UnreadableImage, match="truncated"):
        read_image(file, draft_side)
