"""One picture gives the same pixels however a file declares it, and a model that ignored tags goes on doing so."""

import zlib
from pathlib import Path

import av
import imagecodecs
import numpy as np
import pillow_heif
import pydicom
import pytest
from PIL import Image, ImageCms

from dfc.data.changed import ChangedImages
from dfc.data.pixels.decoding import read_image, to_rgb
from dfc.data.pixels.mapping import UNMAPPED_WITHOUT_TAGS, PixelMapping, without_tags
from dfc.data.pixels.preprocessing import Preprocessing
from dfc.data.pixels.raster import UnreadableImage
from dfc.data.pixels.store import StoredPixels
from dfc.data.readers.user_data import read_user_data
from dfc.errors import DfcError
from dfc.features.inputs import each_image, open_image
from tests.data.files import dicom, geotiff, in_adobe_rgb, linear, tiff, video, with_adobe_profile
from tests.support import save

RGB = np.random.default_rng(0).integers(0, 256, (32, 48, 3), dtype=np.uint8)
GREY = RGB[..., 0]
MUTED = RGB // 2 + 60
DEEP = RGB * np.uint16(12)
NAMES = ["Red", "Green", "Blue"]


def mapped(**settings):
    found = read_user_data("x")
    return found.mapped(found.choose_mapping(**settings))


def mapping_of(**settings):
    return mapped(**settings).images.mapping


def error(image, expected):
    return np.abs(np.asarray(image, float) - np.atleast_3d(np.asarray(expected))).max()


def at_depth(bits, pixels=GREY):
    return np.rint(pixels / 255 * (2**bits - 1)).astype(np.uint16)


def packed_tiff(bits, name, photometric=1):
    """tifffile cannot pack values, so the header of a 16-bit file is corrected."""
    values = at_depth(bits, GREY if photometric else 255 - GREY).astype(">u2")
    packed = np.packbits(np.unpackbits(values.view(np.uint8).reshape(-1, 2), axis=1)[:, 16 - bits :]).tobytes()
    path = tiff(values, name, photometric=photometric, byteorder=">", metadata=None)
    content = path.read_bytes().replace(values.tobytes(), packed.ljust(values.nbytes, b"\0"))
    entry = b"\x01\x02\0\x03\0\0\0\x01\0"
    path.write_bytes(content.replace(entry + b"\x10", entry + bytes([bits])))
    return path


RADIOGRAPHS = {
    "DICOM": lambda bits, name: dicom(at_depth(bits), bits=bits, name=name, Modality="DX"),
    "with a slope of 1": lambda bits, name: dicom(at_depth(bits), bits=bits, name=name, RescaleSlope=1),
    "MONOCHROME1": lambda bits, name: dicom(at_depth(bits, 255 - GREY), "MONOCHROME1", bits, name),
    "TIFF": packed_tiff,
    "white is zero": lambda bits, name: packed_tiff(bits, name, 0),
    "OME": lambda bits, name: tiff(at_depth(bits), name, ome=True, metadata={"SignificantBits": bits}),
}


@pytest.mark.parametrize("trained_bits", [10, 12, 16])
@pytest.mark.parametrize("trained", RADIOGRAPHS)
def test_a_radiograph_looks_the_same_at_every_depth_and_polarity(trained, trained_bits):
    RADIOGRAPHS[trained](trained_bits, "x/a/0.tif")
    for mapping in (None, mapping_of(), mapping_of(value_range=[0, 0.75 * 2**trained_bits])):
        expected = read_image(Path("x/a/0.tif"), mapping=mapping)
        assert error(expected, GREY) <= 1 or mapping.white == 0.75 * 2**trained_bits
        for write in RADIOGRAPHS.values():
            assert max(error(read_image(write(bits, "b"), mapping=mapping), expected) for bits in (12, 14, 16)) <= 1


def test_several_depths_are_learnt_together():
    for number, bits in enumerate([12, 12, 16, 10]):
        RADIOGRAPHS["DICOM"](bits, f"x/a/{number}.dcm")
    images = mapped().images
    assert str(images.mapping).startswith("12-bit values from 0 (black) to 4095 (white)")
    assert [error(images.open(row), GREY) for row in range(4)] == [0] * 4
    assert error(to_rgb(at_depth(12), mapping=images.mapping), GREY) == 0


@pytest.mark.parametrize("held_bits", [12, 16])
def test_a_16_bit_file_may_hold_a_shallower_cameras_values(held_bits):
    save(Path("x/a/0.png"), at_depth(held_bits))
    assert error(read_image(packed_tiff(12, "b.tif"), mapping=mapping_of()), GREY) == 0


def test_deep_grey_video_has_its_depth():
    (frame,) = each_image(video([at_depth(10)], given="gray10le", stored="gray10le"))
    assert error(open_image(frame), GREY) == 0


@pytest.mark.parametrize("modality", ["CT", "MR"])
def test_measurements_keep_their_units(modality):
    values = GREY * np.uint16(8)
    dicom(values, name="x/a/0.dcm", Modality=modality)
    mapping = mapping_of(value_range=[0, 2040])
    for path in (
        dicom(values, bits=16, name="b", Modality=modality),
        dicom(values.astype(np.int16), bits=16, name="c", Modality=modality),
        dicom(values + 1024, bits=14, name="d", RescaleSlope=1, RescaleIntercept=-1024),
        dicom(values * 2, bits=16, name="e", RescaleSlope=0.5, RescaleIntercept=0),
    ):
        assert error(read_image(path, mapping=mapping), GREY) == 0
    assert error(to_rgb(values.astype(np.int16), mapping=mapping), GREY) == 0


@pytest.mark.parametrize("slopes", [(1, 1, 0.25), (0.25, 0.5, 2)])
def test_a_whole_number_slope_makes_no_other_kind_of_image(slopes):
    for number, slope in enumerate(slopes):
        stored = GREY * np.uint16(16 / slope)
        dicom(stored, bits=16, name=f"x/a/{number}.dcm", RescaleSlope=slope, RescaleIntercept=0)
    images = mapped().images
    assert len(images) == 3 and max(error(images.open(row), GREY) for row in range(3)) <= 1


@pytest.mark.parametrize(("slope", "intercept"), [(1, 0), (2, -500), (0.5, 3)])
def test_monochrome1_is_inverted_last(slope, intercept):
    stored = 1000 + GREY * np.uint16(4)
    dicom(stored, "MONOCHROME1", 14, "x/a/0.dcm", RescaleSlope=slope, RescaleIntercept=intercept)
    images = mapped(value_range=[1000 * slope + intercept, 2020 * slope + intercept]).images
    assert error(images.open(0), 255 - GREY) == 0


@pytest.mark.parametrize(
    ("entries", "first", "bits", "encode"),
    [
        (256, 0, 8, lambda table: table.astype(np.uint8)),
        (256, 0, 8, lambda table: table),
        (256, 0, 16, lambda table: table * np.uint16(257)),
        (1024, 100, 8, lambda table: table.astype(np.uint8)),
        (99, 50, 16, lambda table: table << 8),
    ],
)
def test_a_dicom_palette_follows_its_descriptor(entries, first, bits, encode):
    table, indices = np.random.default_rng(1).integers(0, 256, (entries, 3), np.uint16), GREY * np.uint16(5)
    scan = pydicom.dcmread(dicom(indices, "PALETTE COLOR"))
    for band in range(3):
        scan.add_new(0x00281101 + band, "US", [entries, first, bits])
        scan.add_new(0x00281201 + band, "OW", encode(table[:, band]).tobytes())
    scan.save_as("a.dcm")
    assert error(read_image(Path("a.dcm")), table[(indices.astype(int) - first).clip(0, entries - 1)]) == 0


@pytest.mark.parametrize("factor", [1, 257])
def test_a_tiff_palette_at_either_scale(factor):
    table = np.random.default_rng(1).integers(0, 256, (3, 256), np.uint16)
    assert error(read_image(tiff(GREY, photometric="palette", colormap=table * factor)), table.T[GREY]) == 0


@pytest.mark.parametrize("padding", [-2000, 3000])
def test_dicom_padding_is_black(padding):
    scan = pydicom.dcmread(dicom(np.where(GREY < 30, padding, GREY.astype(np.int16) * 4), bits=16, name="x/a/0.dcm"))
    scan.add_new("PixelPaddingValue", "SS", padding)
    scan.save_as("x/a/0.dcm")
    assert error(mapped().images.open(0), np.where(GREY < 30, 0, GREY)) <= 1


@pytest.mark.parametrize(
    "names",
    [{"colorinterp": NAMES[::-1]}, {"description": ["B2 (blue)", "Green band", "R"], "colorinterp": ["Gray", "", ""]}],
)
@pytest.mark.parametrize(("values", "compression"), [(RGB, None), (RGB, "lzw"), (at_depth(16, RGB), None)])
def test_bands_are_ordered_by_their_names(names, values, compression):
    path = geotiff(values[..., ::-1], "x/a/0.tif", compression=compression, **names)
    assert error(read_image(path), RGB) == error(mapped().images.open(0), RGB) == 0
    assert error(mapped(bands=[3, 2, 1]).images.open(0), RGB) == 0


@pytest.mark.parametrize(
    ("names", "bands"), [(["Blue", "Green", "Red", "Red edge"], None), (["B2", "B3", "B4", "B5"], [3, 2, 1])]
)
def test_chosen_bands_are_found_by_name_in_any_order(names, bands):
    values = np.dstack([DEEP[..., ::-1], DEEP[::-1, :, 0]])
    geotiff(values, "x/a/0.tif", description=names)
    mapping = mapping_of(bands=bands, value_range=[0, 3060])
    for path in (geotiff(values[..., ::-1], "b", description=names[::-1]), geotiff(values, "c")):
        assert error(read_image(path, mapping=mapping), RGB) == 0
    with pytest.raises(UnreadableImage, match="bands are named nir, "):
        read_image(geotiff(values, description=["NIR", *names[1:]]), mapping=mapping)


def test_a_geotiffs_scale_and_offset_are_applied():
    geotiff(DEEP, "x/a/0.tif", scale=[1e-4] * 3)
    mapping = mapping_of(value_range=[0, 0.306])
    for path in (
        geotiff(DEEP + 1000, "b", scale=[1e-4] * 3, offset=[-0.1] * 3),
        geotiff(DEEP * np.uint16([1, 2, 4]), "c", scale=[1e-4, 5e-5, 2.5e-5]),
        geotiff(np.float32(DEEP / 1e4), "d"),
    ):
        assert error(read_image(path, mapping=mapping), RGB) == 0
    with pytest.raises(UnreadableImage, match=r"an integer image does not fit .* scale and offset"):
        read_image(geotiff(DEEP), mapping=mapping)
    with pytest.raises(UnreadableImage, match="declared scale and offset does not fit"):
        read_image(Path("b"), mapping=PixelMapping("integer", 0, 3060))
    with pytest.raises(DfcError, match=r"every image blank: their values run from 0 to 0\.306"):
        mapping_of(value_range=[0, 3060])


@pytest.mark.parametrize(
    ("kind", "mark", "written"),
    [
        *[("uint8", 255, 255), ("uint16", 65535, 65535), ("uint16", 5000, "5000.0"), ("int16", -9999, -9999)],
        *[("float32", np.nan, "nan"), ("float32", np.nan, None), ("float32", np.finfo("float32").max, "3.40282e+38")],
    ],
)
@pytest.mark.parametrize("offset", [0, 100])
def test_no_data_is_black_whatever_its_value(kind, mark, written, offset):
    values, expected = RGB.astype(kind), RGB.copy()
    values[:9], expected[:9] = mark, 0
    geotiff(values, "x/a/0.tif", no_data=written, offset=[offset] * 3)
    assert error(mapped(value_range=[offset, offset + 255]).images.open(0), expected) == 0
    assert offset or error(mapped().images.open(0), expected) <= 1


def test_a_tile_with_no_data_at_all_is_blank():
    geotiff(np.float32(RGB), "x/a/0.tif")
    geotiff(np.full(RGB.shape, np.nan, np.float32), "x/a/1.tif")
    assert not np.any(mapped().images.open(1))


def test_a_mark_that_the_type_cannot_hold_marks_nothing():
    path = geotiff(DEEP, no_data=-9999, offset=[1000] * 3)
    assert error(read_image(path, mapping=PixelMapping("integer", 0, 8160)), (DEEP + 1000) / 32) <= 0.5


ADOBE = np.rint(255 * in_adobe_rgb(MUTED / 255)).astype(np.uint8)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_a_colour_profile_is_applied_once(name):
    path = with_adobe_profile(ADOBE, name)
    assert error(ADOBE, MUTED) > 20
    for image in (read_image(path), to_rgb(Image.open(path).convert("RGB")), to_rgb(read_image(path))):
        assert error(image, MUTED) <= 3
    assert error(read_image(path, mapping=UNMAPPED_WITHOUT_TAGS), ADOBE) == 0


def test_a_profile_keeps_transparency():
    path = with_adobe_profile(np.dstack([ADOBE, (GREY > 99) * np.uint8(255)]), "a.png")
    assert error(read_image(path), np.where(GREY[..., None] > 99, MUTED, 255)) <= 3


def test_profiles_of_deep_grey_and_dicom_images():
    adobe, grey = imagecodecs.cms_profile("adobergb"), imagecodecs.cms_profile("gray", gamma=1.0)
    deep = tiff(at_depth(16, 255 * in_adobe_rgb(MUTED / 255)), "deep.tif", iccprofile=adobe)
    deep_grey = tiff(at_depth(16, 255 * linear(GREY / 255)), "grey.tif", iccprofile=grey)
    for mapping in (None, PixelMapping("integer", 0, 65535)):
        assert error(read_image(deep, mapping=mapping), MUTED) <= 1
        assert error(read_image(deep_grey, mapping=mapping), GREY) <= 1
    assert error(read_image(dicom(ADOBE, "RGB", 8, ICCProfile=adobe)), MUTED) <= 3
    light = np.rint(255 * linear(MUTED[..., 0] / 255)).astype(np.uint8)
    assert error(read_image(save(Path("a.png"), light, icc_profile=grey)), MUTED[..., 0]) <= 2


@pytest.mark.parametrize(
    "profile",
    [ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), b"damaged", imagecodecs.cms_profile("gray")],
    ids=["sRGB", "damaged", "for other bands"],
)
def test_a_profile_that_changes_nothing(profile):
    assert error(read_image(save(Path("x/a/0.png"), RGB, icc_profile=profile)), RGB) == 0
    images = mapped().images
    assert images.cache_keys[0] == images.digests[0]


def as_hdr(pixels, transfer):
    """By ITU-R BT.2087 and BT.2100, with white at 203 nits."""
    to_2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
    nits = 203 * linear(pixels / 255) @ np.transpose(to_2020)
    if transfer == 16:
        power = (nits / 10000) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    scene = nits / 1000 * (nits @ [0.2627, 0.678, 0.0593] / 1000)[..., None] ** (-1 / 6)
    logarithmic = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), logarithmic)


def mean_error(image):
    return np.abs(np.asarray(image, float) - MUTED).mean()


@pytest.mark.parametrize("transfer", [16, 18], ids=["PQ", "HLG"])
def test_hdr_video_has_ordinary_colours(transfer):
    signal = as_hdr(MUTED, transfer)
    luma = signal @ [0.2627, 0.678, 0.0593]
    planes = [
        64 + 876 * luma,
        512 + 896 * (signal[..., 2] - luma) / 1.8814,
        512 + 896 * (signal[..., 0] - luma) / 1.4746,
    ]
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": transfer, "color_range": 1}
    values = np.rint(np.dstack(planes)).astype(np.uint16)
    with av.open("a.mkv", "w") as file:
        stream = file.add_stream("ffv1", rate=10, width=48, height=32, pix_fmt="yuv444p10le")
        frame = av.VideoFrame(48, 32, "yuv444p10le")
        for band, plane in enumerate(frame.planes):
            np.frombuffer(plane, np.uint16).reshape(32, -1)[:, :48] = values[..., band]
        for key, value in tags.items():
            setattr(stream.codec_context, key, value)
            setattr(frame, key, value)
        file.mux([*stream.encode(frame), *stream.encode()])
    (frame,) = each_image("a.mkv")
    assert mean_error(open_image(frame)) < 2.5 and mean_error(open_image(frame, mapping=UNMAPPED_WITHOUT_TAGS)) > 10


def test_an_hdr_heic_has_ordinary_colours():
    stored = Image.fromarray(np.rint(255 * as_hdr(MUTED, 18)).astype(np.uint8))
    codes = {"color_primaries": 9, "transfer_characteristics": 18, "matrix_coefficients": 0}
    pillow_heif.from_pillow(stored).save("a.heic", quality=-1, chroma=444, **codes)
    assert mean_error(read_image(Path("a.heic"))) < 2


@pytest.mark.parametrize("transfer", [16, 18], ids=["PQ", "HLG"])
@pytest.mark.parametrize("name", ["8.png", "16.png", "10.avif"])
def test_an_hdr_png_or_avif_has_ordinary_colours(name, transfer):
    bits = int(Path(name).stem)
    stored = np.rint((2**bits - 1) * as_hdr(MUTED, transfer)).astype(np.uint8 if bits == 8 else np.uint16)
    if name.endswith("avif"):
        content = imagecodecs.avif_encode(stored, 100, bitspersample=bits, primaries=9, transfer=transfer)
    else:
        plain, chunk = imagecodecs.png_encode(stored), b"cICP" + bytes([9, transfer, 0, 1])
        content = plain[:33] + (4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) + plain[33:]  # after IHDR
    Path(name).write_bytes(content)
    assert mean_error(read_image(Path(name))) < 2.5
    assert mean_error(read_image(Path(name), mapping=UNMAPPED_WITHOUT_TAGS)) > 10


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
def test_a_video_follows_its_whole_display_matrix(rotation, mirror):
    (frame,) = each_image(video([RGB], "a.mov", "png", stored="rgb24", rotation=rotation, mirror=mirror))
    turned = np.rot90(RGB, rotation // 90)
    assert np.array_equal(open_image(frame), turned[:, ::-1] if mirror else turned)


def test_a_mapping_without_tags_reads_the_stored_values():
    mapping = without_tags(PixelMapping("integer", 0, 3060))
    geotiff(DEEP, "x/a/0.tif", no_data=DEEP[0, 0, 0], scale=[1e-4] * 3, description=NAMES[::-1])
    dicom(4095 - DEEP[..., 0], "MONOCHROME1", name="x/a/1.dcm")
    dicom(DEEP[..., 0], bits=16, name="x/a/2.dcm")
    dicom(DEEP[..., 0], name="x/a/3.dcm", RescaleSlope=0.5, RescaleIntercept=0)
    found = read_user_data("x").mapped(mapping)
    assert [error(found.images.open(row), pixels) for row, pixels in enumerate([RGB, GREY, GREY])] == [0] * 3
    assert list(found.skipped) == ["a/3.dcm"]


def test_caches_keep_the_two_readings_of_a_file_apart():
    with_adobe_profile(ADOBE, "x/a/0.png")
    save(Path("x/a/1.png"), RGB)
    earlier, now = (read_user_data("x").mapped(mapping).images for mapping in (UNMAPPED_WITHOUT_TAGS, None))
    assert earlier.mapping_key == now.mapping_key == ""
    assert list(earlier.cache_keys) == list(now.digests) and list(now.cache_keys == now.digests) == [False, True]
    before, after = (ChangedImages.shifted(images, "blur").cache_keys for images in (earlier, now))
    assert list(before == after) == [False, True]
    view = Preprocessing(32, "squash")
    for images in (earlier, now):
        assert np.array_equal(StoredPixels(images, view)[np.arange(2)][0], view(images.open(0)))
