"""The pixel mapping: how it is chosen, and that it treats files and arrays alike."""

from pathlib import Path

import numpy as np
import pytest
import tifffile

from dfc.data.images import ArrayImages
from dfc.data.pixels.decoding import read_image, to_rgb
from dfc.data.pixels.mapping import PixelMapping
from dfc.data.pixels.preprocessing import Preprocessing
from dfc.data.pixels.raster import UnreadableImage
from dfc.data.pixels.store import StoredPixels
from dfc.data.readers.user_data import read_user_data
from dfc.errors import DfcError
from tests.support import dfc, save

PICTURES = np.random.default_rng(0).random((60, 40, 40, 3))
RGB = np.rint(PICTURES * 255).astype(np.uint8)
TWELVE_BITS = np.rint(PICTURES * 4095).astype(np.uint16)
WITH_INFRARED = np.concatenate([TWELVE_BITS[..., ::-1], TWELVE_BITS[:, ::-1, :, :1]], axis=3)


def write(images, folder="x/a"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number, image in enumerate(images):
        tifffile.imwrite(f"{folder}/{number:02}.tif", image, photometric="minisblack", planarconfig="contig")


def read(**settings):
    found = read_user_data("x")
    return found.mapped(found.choose_mapping(**settings))


def range_of(images):
    mapping = ArrayImages.of(images).choose_mapping()
    return mapping.black, mapping.white


@pytest.mark.parametrize(
    ("kind", "black", "white"),
    [
        *[("uint16", 0, 2**bits - 1) for bits in (8, 10, 12, 14, 16)],
        *[("int16", -1024, 3071), ("int8", -128, 127), ("int64", 0, 255), ("uint16", 28672, 30719)],
        *[("float32", 0, 1), ("float32", -1, 1), ("float64", 0, 2**-20), ("float16", -32, 0)],
    ],
)
def test_every_depth_gives_the_8_bit_picture_as_a_file_and_as_an_array(kind, black, white):
    values = black + RGB[:5] / 255 * (white - black)
    values = (values if "float" in kind else np.rint(values)).astype(kind)
    write(values)
    images = read().images
    assert (images.mapping.black, images.mapping.white) == (black, white) == range_of(values)
    assert np.array_equal(images.open(0), RGB[0])
    assert np.array_equal(to_rgb(values[0], mapping=images.mapping), RGB[0])


def test_a_dark_image_is_not_stretched_by_its_own_range():
    mapping = ArrayImages.of(TWELVE_BITS).choose_mapping()
    assert np.asarray(to_rgb(TWELVE_BITS[0] // 16, mapping=mapping)).max() == 16
    assert np.asarray(to_rgb(np.full((4, 4), 60000, np.uint16), mapping=mapping)).min() == 255


@pytest.mark.parametrize(
    ("kind", "where", "value"),
    [
        *[("uint16", np.s_[:, 3, 4], 40000), ("uint16", np.s_[7], 30000), ("uint16", np.s_[:, :9], 65535)],
        *[("int16", np.s_[:, :9], -9999), ("float32", np.s_[:, :9], -3.4e38), ("float32", np.s_[:, :9], np.nan)],
    ],
    ids=["hot pixel", "one bright image", "65535", "-9999", "lowest float", "NaN"],
)
def test_outliers_and_missing_data_do_not_widen_the_range(kind, where, value):
    images = TWELVE_BITS.astype(kind)
    images[where] = value
    assert range_of(images) == (0, 4096 if kind == "float32" else 4095)


def test_a_geotiffs_own_mark_of_missing_data_does_not_widen_the_range():
    Path("x/a").mkdir(parents=True)
    values = TWELVE_BITS[0, ..., 0] + 28672
    values[:9] = 0
    tifffile.imwrite("x/a/0.tif", values, extratags=[(42113, "s", 0, "0")])
    assert read().images.mapping == PixelMapping("integer", 28672, 32767, bits=16, file_bits=16)


def test_missing_data_is_black_and_an_image_of_nothing_else_is_unreadable():
    mapping = PixelMapping("float", 0, 1)
    assert np.asarray(to_rgb(np.array([[np.nan, 1]]), mapping=mapping))[..., 0].tolist() == [[0, 255]]
    with pytest.raises(UnreadableImage, match="finite"):
        to_rgb(np.full((4, 4), np.nan), mapping=mapping)


def test_given_test_images_have_no_say():
    write(TWELVE_BITS[:3] // 4, "x/train/a")
    write(TWELVE_BITS[:9], "x/test/a")
    assert read().images.mapping.white == 1023


def test_bands_are_asked_for_and_then_chosen():
    write(WITH_INFRARED[:3])
    with pytest.raises(DfcError, match=r"a/00.tif is a multi-band image \(4 bands.*`bands`"):
        read()
    images = read(bands=[3, 2, 1]).images
    assert np.abs(np.asarray(images.open(0), int) - RGB[0]).max() <= 1
    assert "0 (black) to 4095 (white), with bands 3, 2, 1 of 4 as red, green and blue" in str(images.mapping)
    grey = read(bands=[3], value_range=[0, 255]).images.open(0)
    assert np.array_equal(grey, TWELVE_BITS[0, ..., [0, 0, 0]].clip(0, 255).transpose(1, 2, 0))


def test_data_check_shows_the_mapping(capsys, refused):
    write(WITH_INFRARED[:30], "x/a")
    write(WITH_INFRARED[30:], "x/b")
    assert "--bands" in refused("data", "check", "x")
    dfc("data", "check", "x", "--k=5", "--bands", 3, 2, 1, "--value-range", -100, 3000)
    assert "from -100 (black) to 3000 (white), with bands 3, 2, 1 of 4" in capsys.readouterr().out


def test_stored_pixels_are_kept_apart_by_their_mapping():
    write(TWELVE_BITS[:2])
    for white in (4095, 8190):
        stored = StoredPixels(read(value_range=[0, white]).images, Preprocessing(40))[np.arange(2)]
        assert stored.max() == round(255 * 4095 / white)


def test_8_bit_images_are_mapped_only_on_request():
    save(Path("x/a/0.png"), RGB[0] // 2)
    assert read().images.mapping is None
    assert np.array_equal(read(bands=(3, 2, 1)).images.open(0), RGB[0, ..., ::-1] // 2)
    assert np.array_equal(read(value_range=(0, 127.5)).images.open(0), RGB[0] // 2 * 2)


@pytest.mark.parametrize("image", [RGB[0], PICTURES[0], WITH_INFRARED[0]], ids=["8-bit", "float", "4 bands"])
def test_an_image_of_another_type_is_unreadable(image):
    write([*TWELVE_BITS[:3], image])
    found = read()
    assert "does not fit the pixel mapping" in found.skipped["a/03.tif"] and len(found.images) == 3
    with pytest.raises(UnreadableImage, match="does not fit the pixel mapping"):
        read_image(Path("x/a/03.tif"), mapping=found.images.mapping)


def test_out_of_domain_photographs_need_not_fit_the_mapping():
    write([RGB[0], TWELVE_BITS[0], WITH_INFRARED[0]])
    images, _, misfits = read_user_data("x").images.mapped(PixelMapping("integer", 0, 4095), are_foreign=True)
    assert list(misfits) == ["a/02.tif"]
    assert all(np.abs(np.asarray(images.open(row), int) - RGB[0]).max() <= 1 for row in range(2))


@pytest.mark.parametrize(
    ("first", "second", "cause"), [(TWELVE_BITS, RGB, r"classes \['b'\]"), (RGB, TWELVE_BITS, "up to 4095")]
)
def test_classes_of_two_depths_are_refused(first, second, cause):
    write(first[:3], "x/a")
    write(second[:2], "x/b")
    with pytest.raises(DfcError, match=cause):
        read()


@pytest.mark.parametrize(
    "settings",
    [
        *[{"bands": bands} for bands in ([0, 1, 2], [1, 2], [1, 2, 4], "321", ["red"], [1.5], 3, [])],
        *[{"value_range": ends} for ends in ([5, 5], [9, 0], [0], [0, np.inf], [np.nan, 1], "auto", 4095)],
    ],
    ids=str,
)
def test_an_impossible_setting_is_refused_by_name(settings):
    with pytest.raises(DfcError, match=f"`{next(iter(settings))}`"):
        ArrayImages.of(TWELVE_BITS[:2]).choose_mapping(**settings)


def thermal(count=60):
    """Hundredths of a kelvin: a warm patch, in frames whose level varies."""
    random = np.random.default_rng(0)
    frames = random.normal(29300, 10, (count, 40, 40)) + random.uniform(-100, 100, (count, 1, 1))
    frames[:, 10:20, 10:30] += 60
    return frames.astype(np.uint16)


SPECKS = np.random.default_rng(1).random((60, 40, 40)) < 0.01


@pytest.mark.parametrize(
    ("where", "value"),
    [
        *[(np.s_[::10, :4, :4], 0), (np.s_[:, :, :25], 0), (np.s_[:, :9], 60000), (np.s_[:, :, 7], 0)],
        (SPECKS, np.random.default_rng(2).integers(0, 60000, SPECKS.sum())),
    ],
    ids=["a gap in some", "mostly fill", "a high fill", "a dead column", "hot and cold pixels"],
)
def test_fill_values_and_hot_pixels_leave_the_contrast(where, value):
    frames = thermal()
    clean = range_of(frames)
    frames[where] = value
    assert range_of(frames) == clean and clean[1] - clean[0] < 500


def test_a_rare_bright_class_that_would_flatten_the_others_is_refused():
    frames = TWELVE_BITS // 16
    frames[:6] = TWELVE_BITS[:6] * 16
    with pytest.raises(DfcError, match=r"0 to 65535, but a typical image holds only 0 to 255.*--value-range"):
        range_of(frames)
    assert ArrayImages.of(frames).choose_mapping(value_range=[0, 65535]).white == 65535


def test_small_bright_spots_and_masks_are_content():
    frames = np.random.default_rng(0).normal(100, 3, (60, 40, 40))
    frames[:, 20:22, 20:22] += np.random.default_rng(1).uniform(3000, 3900, (60, 2, 2))
    assert range_of(frames.astype(np.uint16)) == range_of((frames > 999) * np.uint16(4095)) == (0, 4095)
