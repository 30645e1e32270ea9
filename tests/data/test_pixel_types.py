import os
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from dfc.data.images import ArrayImages
from dfc.data.pixels.decoding import UnreadableImage, read_image, to_rgb
from dfc.features.inputs import each_image, open_image
from tests.support import save

RGB = np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype=np.uint8)
GREY = RGB[..., 0]


def write_planes(planes, photometric, order="<"):
    tifffile.imwrite("a.tif", planes, photometric=photometric, planarconfig="separate", byteorder=order)
    return Path("a.tif")


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(("kind", "scale"), [(np.uint8, 1), (np.uint16, 256)])
def test_a_tiff_in_separate_planes(kind, scale, order):
    path = write_planes(RGB.transpose(2, 0, 1).astype(kind) * scale, photometric=2, order=order)
    assert (np.asarray(read_image(path)) == RGB).all()
    assert np.array_equal([open_image(one) for one in each_image([Image.open(path)])], [RGB])


def test_a_deep_tiff_in_which_white_is_zero():
    path = save(Path("a.tif"), GREY.astype(np.uint16) * 257, tiffinfo={262: 0})
    assert (np.asarray(read_image(path))[..., 0] == 255 - GREY).all()
    assert (np.asarray(to_rgb(Image.open(path)))[..., 0] == 255 - GREY).all()


@pytest.mark.parametrize("kind", ["int8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "float32"])
def test_8_bit_values_in_another_type_are_refused(kind):
    with pytest.raises(UnreadableImage, match=kind):
        to_rgb((RGB // 2).astype(kind))


@pytest.mark.parametrize("kind", ["uint16", ">u2", "int32", "uint32"])
def test_16_bit_values_are_scaled(kind):
    assert (np.asarray(to_rgb((RGB.astype(int) * 257).astype(kind))) == RGB).all()


def test_masks_and_floats():
    assert (np.asarray(to_rgb(RGB > 99)) == 255 * (RGB > 99)).all()
    assert (np.asarray(to_rgb(RGB / 255)) == RGB).all()


def test_a_dark_image_is_read_where_its_depth_is_known():
    dark = (GREY // 2).astype(np.uint16)
    for name in ("a.png", "a.tif", "a.pgm"):
        assert np.asarray(read_image(save(Path(name), dark))).max() == 0
    assert np.asarray(ArrayImages.of(np.stack([dark, dark * 257])).open(0)).max() == 0


@pytest.mark.parametrize(
    ("read", "cause"),
    [
        (lambda: to_rgb(RGB.transpose(2, 0, 1)), "channels first"),
        (lambda: to_rgb(RGB.astype(complex)), "not pixels"),
        (lambda: to_rgb(np.full((4, 4), np.nan)), "outside 0 to 1"),
        (lambda: read_image(save(Path("a.tif"), GREY.astype(np.int32))), "int32"),
        (lambda: read_image(save(Path("a.tif"), GREY, tiffinfo={339: 2})), "int8"),
        (lambda: read_image(save(Path("a.tif"), Image.fromarray(RGB).convert("RGBX"), big_tiff=True)), "4 bands"),
        (lambda: read_image(write_planes(np.zeros((4, 6, 8), np.uint16), "separated")), "separate planes"),
        (lambda: to_rgb(np.dstack([RGB, GREY])), "4 bands"),
        (lambda: to_rgb(np.dstack([RGB, 0 * GREY])), "4 bands"),
        (lambda: to_rgb(np.dstack([GREY / 255, GREY > 99])), "2 bands"),
        (lambda: to_rgb(np.zeros((40, 50, 200), np.uint8)), "200 bands"),
        (lambda: os.mkfifo("a.png") or read_image(Path("a.png")), "pipe"),
    ],
)
def test_each_refusal_names_its_cause(read, cause):
    with pytest.raises(UnreadableImage, match=cause):
        read()
