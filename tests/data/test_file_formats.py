"""TIFF, DICOM, HEIC, clips and video, written by their own libraries."""

import struct
import sys
import tracemalloc
from pathlib import Path

import av
import imagecodecs
import numpy as np
import pillow_heif
import pydicom
import pytest
import tifffile
from PIL import Image

from dfc.data.pixels import raster
from dfc.data.pixels.decoding import decode, read_image
from dfc.data.pixels.mapping import PixelMapping
from dfc.data.pixels.raster import UnreadableImage
from dfc.data.readers.user_data import read_user_data
from dfc.features.inputs import each_image, is_single, open_image, path_of
from tests.data.files import dicom, tiff, video
from tests.support import save

RGB = np.random.default_rng(0).integers(0, 256, (32, 48, 3), dtype=np.uint8)
GREY = RGB[..., 0]
BANDS = np.random.default_rng(1).integers(0, 4096, (32, 48, 13), dtype=np.uint16)
PLANES = BANDS.transpose(2, 0, 1)
SAMPLES = Path(pydicom.__file__).parent / "data/test_files"


def heic():
    pillow_heif.from_pillow(Image.fromarray(RGB)).save("a.heic", quality=-1, chroma=444, matrix_coefficients=0)
    return Path("a.heic")


def deep_png(values):
    Path("a.png").write_bytes(imagecodecs.png_encode(np.ascontiguousarray(values)))
    return Path("a.png")


@pytest.mark.parametrize(
    "write",
    [
        lambda: tiff(BANDS, photometric="minisblack", planarconfig="contig", compression="lzw", predictor=True),
        lambda: tiff(PLANES, photometric="minisblack", planarconfig="separate", compression="zlib", byteorder=">"),
        lambda: tiff(BANDS, photometric="minisblack", planarconfig="contig", tile=(16, 16), bigtiff=True),
        lambda: tiff(PLANES, imagej=True, metadata={"axes": "CYX"}),
        lambda: tiff(PLANES, ome=True, metadata={"axes": "CYX"}),
        lambda: tiff(PLANES, metadata=None),
        lambda: tiff(BANDS),
    ],
    ids=["interleaved", "planes", "tiles", "ImageJ", "OME", "pages", "no tags"],
)
def test_every_layout_of_a_multi_band_tiff_gives_its_bands(write):
    assert np.array_equal(decode(write()).values, BANDS)
    with pytest.raises(UnreadableImage, match="multi-band"):
        read_image(Path("a.tif"))


@pytest.mark.parametrize("layout", ["contig", "separate"])
def test_three_bands_with_gdals_default_tags_are_rgb(layout):
    values = (RGB if layout == "contig" else RGB.transpose(2, 0, 1)).astype(np.uint16) * 257
    assert np.array_equal(read_image(tiff(values, photometric="minisblack", planarconfig=layout)), RGB)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_tiff_is_turned_as_pillow_turns_it(orientation):
    path = save(Path("a.tif"), RGB, tiffinfo={274: orientation}, compression="tiff_deflate")
    assert np.array_equal(read_image(path), Image.open(path))


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "CMYK", "YCbCr"])
@pytest.mark.parametrize("compression", ["tiff_lzw", "packbits"])
def test_an_8_bit_tiff_is_read_as_pillow_reads_it_with_no_more_codecs(mode, compression, monkeypatch):
    path = save(Path("a.tif"), Image.fromarray(RGB).convert(mode), compression=compression)
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    assert np.array_equal(read_image(path), Image.open(path).convert("RGB"))


def test_a_band_tagged_as_transparency_is_that_only_if_it_looks_so():
    mask = np.where(GREY > 99, 255, 0).astype(np.uint8)
    cut_out = np.where(mask[..., None], RGB, 255)
    assert np.array_equal(read_image(tiff(np.dstack([RGB, mask]), extrasamples=["unassalpha"])), cut_out)
    for band, tag in [(GREY, "unassalpha"), (GREY, "assocalpha"), (mask, "unspecified")]:
        with pytest.raises(UnreadableImage, match="4 bands"):
            read_image(tiff(np.dstack([RGB, band]), photometric="rgb", extrasamples=[tag]))


def test_overviews_and_masks_are_not_pages():
    with tifffile.TiffWriter("a.tif") as file:
        file.write(RGB, metadata=None)
        file.write(GREY > 9, subfiletype=4, photometric="mask", metadata=None)
        file.write(RGB[::2, ::2], subfiletype=1, metadata=None)
    assert np.array_equal(read_image(Path("a.tif")), RGB)


def test_a_transparent_value_in_a_16_bit_png_lies_over_white():
    path = save(Path("a.png"), GREY.astype(np.uint16) * 257, transparency=int(GREY[0, 0]) * 257)
    assert np.array_equal(np.asarray(read_image(path))[..., 0], np.where(GREY[0, 0] == GREY, 255, GREY))


@pytest.mark.parametrize(
    "encode",
    [
        imagecodecs.png_encode,
        lambda values: imagecodecs.jpeg2k_encode(values, reversible=True),
        lambda values: b"P6 48 32 65535\n" + values.astype(">u2").tobytes(),
    ],
    ids=["PNG", "JPEG 2000", "PPM"],
)
def test_16_bit_colour_keeps_its_low_bits(encode):
    assert np.array_equal(read_image(encode(RGB.astype(np.uint16)), mapping=PixelMapping("integer", 0, 255)), RGB)


def test_dicom_is_rescaled_and_never_a_negative():
    stored = BANDS[..., 0]
    assert np.array_equal(read_image(dicom(4095 - stored, "MONOCHROME1")).getchannel(0), np.rint(stored / 4095 * 255))
    for slope, kind in [(2, "integer"), (0.5, "float")]:
        scan = decode(dicom(stored, RescaleSlope=slope, RescaleIntercept=-1024))
        assert np.array_equal(scan.values[..., 0], stored * float(slope) - 1024) and scan.type.kind == kind
    assert np.array_equal(read_image(dicom(RGB, "RGB", 8)), RGB)


def test_an_enhanced_dicom_file_is_rescaled_by_its_nested_tags():
    rescale, group = pydicom.Dataset(), pydicom.Dataset()
    rescale.update({"RescaleSlope": 1, "RescaleIntercept": -1000})
    group.PixelValueTransformationSequence = [rescale]
    scan = decode(dicom(BANDS[..., 0], SharedFunctionalGroupsSequence=[group]))
    assert np.array_equal(scan.values[..., 0], BANDS[..., 0].astype(int) - 1000)


@pytest.mark.parametrize("name", ["MR_small_bigendian", "MR_small_implicit", "MR_small_RLE", "MR_small_jp2klossless"])
def test_pydicoms_sample_in_each_transfer_syntax(name):
    expected = np.frombuffer(pydicom.dcmread(SAMPLES / "MR_small.dcm").PixelData, "<i2").reshape(64, 64, 1)
    assert np.array_equal(decode(SAMPLES / f"{name}.dcm").values, expected)


def test_a_dicom_file_that_starts_as_a_tiff_is_read_as_dicom():
    assert decode(SAMPLES / "CT_small.dcm").values.min() == 128 - 1024


def test_heic():
    assert np.abs(np.asarray(read_image(heic()), int) - RGB).max() <= 1


def test_every_file_of_a_folder_is_read_or_counted(caplog):
    Path("x/.git").mkdir(parents=True)
    names = ["1.2.840.7", "IM_0001", "slice.IMA"]
    for name in [*names, "DICOMDIR"]:
        dicom(GREY, bits=8, name=f"x/{name}")
    for name in ["a.txt", "b.TXT", "c.nii", ".DS_Store"]:
        Path("x", name).write_text("other")
    assert [path.name for path in each_image("x")] == names
    assert (
        "Ignored 6 file(s) in x, by type: 2 .txt, 1 hidden, 1 hidden folder, 1 with no extension, 1 .nii."
        in caplog.text
    )


@pytest.mark.parametrize("name", ["a.gif", "a.webp", "a.png", "a.tif"])
def test_a_clip_is_not_passed_on_its_first_frame(name):
    path = save(Path(name), RGB, save_all=True, append_images=[Image.fromarray(255 - RGB)])
    for given in (path, path.read_bytes()):
        with pytest.raises(UnreadableImage, match=r"clip|stack"):
            read_image(given)


def test_training_says_that_it_uses_a_clips_first_frame(caplog):
    save(Path("x/a/clip.png"), RGB, save_all=True, append_images=[Image.fromarray(255 - RGB)])
    assert np.array_equal(read_user_data("x").images.open(0), RGB)
    assert "animated, such as a/clip.png" in caplog.text


def test_a_video_gives_every_frame():
    frames = [np.roll(RGB, shift, axis=1) for shift in range(5)]
    found = list(each_image(video(frames)))
    assert not is_single("a.mkv") and list(map(path_of, found)) == [f"a.mkv#{number}" for number in range(5)]
    assert np.array_equal(list(map(open_image, found)), frames)


def test_a_video_keeps_its_depth_and_is_turned_upright():
    deep = np.ascontiguousarray(BANDS[..., 0])
    (frame,) = each_image(video([deep], given="gray12le", stored="gray12le"))
    assert np.array_equal(frame.pixels, deep)
    (frame,) = each_image(video([RGB], "a.mov", "png", stored="rgb24", rotation=90))
    assert np.array_equal(frame.pixels, np.rot90(RGB))


@pytest.mark.parametrize(
    ("name", "codec", "stored"),
    [("a.mkv", "ffv1", "bgr0"), ("a.avi", "mjpeg", "yuvj420p"), ("a.mp4", "h264", "yuv420p")],
)
def test_a_video_that_is_cut_short_ends_in_an_unreadable_frame(name, codec, stored):
    path = video([np.roll(RGB, shift, axis=1) for shift in range(30)], name, codec, stored=stored)
    assert [frame.fault for frame in each_image(path)] == [""] * 30
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    *_, last = each_image(path)
    with pytest.raises(UnreadableImage, match="video"):
        open_image(last)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda: SAMPLES / "rtplan.dcm", "no image"),
        (lambda: SAMPLES / "MR_truncated.dcm", "DICOM file that cannot be decoded"),
        (lambda: SAMPLES / "examples_ybr_color.dcm", "30 frames"),
        (lambda: tiff(RGB).read_bytes()[:-500], "TIFF"),
        (lambda: tiff(RGB, compression="zlib").read_bytes()[:-500], "TIFF"),
        (lambda: tiff(GREY.astype(np.complex64)), "complex"),
        (lambda: heic().read_bytes()[:-500], "HEIC"),
        (lambda: b"II*\0" + bytes(20), "TIFF"),
    ],
)
def test_each_refusal_of_a_file_names_its_cause(write, cause):
    with pytest.raises(UnreadableImage, match=cause):
        read_image(write())


NEEDING = {
    "imagecodecs": lambda: tiff(BANDS[..., 0], compression="lzw"),
    "pydicom": lambda: dicom(BANDS[..., 0]),
    "pillow-heif": heic,
    "av": lambda: video([RGB]),
}


@pytest.mark.parametrize("package", NEEDING)
def test_a_missing_library_gives_its_install_command(package, monkeypatch):
    path = NEEDING[package]()
    monkeypatch.setitem(sys.modules, package.replace("-", "_"), None)
    with pytest.raises(UnreadableImage, match=f"pip install {package}$"):
        open_image(*each_image(path))


@pytest.mark.parametrize("write", [*NEEDING.values(), lambda: deep_png(BANDS[..., :3])])
def test_the_pixel_limit_holds_for_every_format_before_decoding(write, monkeypatch):
    path = write()
    monkeypatch.setattr(raster, "MAX_PIXELS", 1000)
    decoders = [(tifffile.TiffPageSeries, "asarray"), (pydicom.Dataset, "convert_pixel_data")]
    for owner, name in [*decoders, (pillow_heif.HeifImageFile, "load"), (imagecodecs, "png_decode")]:
        monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail("decoded"))
    with pytest.raises(UnreadableImage, match="past the limit"):
        open_image(*each_image(path), mapping=PixelMapping("integer", 0, 4095))


def test_many_bands_count_towards_the_limit():
    tifffile.imwrite("a.tif", shape=(4000, 4000, 40), dtype="uint16", planarconfig="contig", photometric="minisblack")
    with pytest.raises(UnreadableImage, match="1,000,000,000 bytes"):
        read_image(Path("a.tif"))


def peak_megabytes_to_refuse(path, cause):
    tracemalloc.start()
    try:
        with pytest.raises(UnreadableImage, match=cause):
            read_image(path)
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("frames", "size", "cause"), [(300, 10**8, "300 frames"), (1, 2 * 10**9, "past the limit")])
def test_a_large_dicom_file_is_refused_from_its_header(frames, size, cause):
    path = dicom(BANDS[..., 0], NumberOfFrames=frames, PixelData=bytes(2))
    with path.open("r+b") as file:  # a sparse file
        file.seek(-6, 2)
        file.write(struct.pack("<I", size))
        file.truncate(file.tell() + size)
    assert peak_megabytes_to_refuse(path, cause) < 10


def test_a_deflated_dicom_file_is_read_or_refused_without_holding_it(monkeypatch):
    def deflated(name, **changes):
        scan = pydicom.dcmread(dicom(RGB, "RGB", 8, **changes))
        scan.file_meta.TransferSyntaxUID = pydicom.uid.DeflatedExplicitVRLittleEndian
        scan.save_as(name)
        return Path(name)

    assert (np.asarray(read_image(deflated("small.dcm"))) == RGB).all()
    large = deflated("large.dcm", PixelData=bytes(30_000_000))
    monkeypatch.setattr("dfc.data.pixels.dicom.MAX_BYTES", 20_000_000)
    assert peak_megabytes_to_refuse(large, "past the limit") < 15


def ome(sizes, planes, own="a"):
    start = f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="{own}"><Image ID="Image:0">'
    pixels = f'<Pixels DimensionOrder="XYCZT" Type="uint8" SizeX="48" SizeY="32" {sizes}>{planes}</Pixels>'
    return f'<?xml version="1.0"?>{start}{pixels}</Image></OME>'


def test_a_large_stack_is_refused_from_its_header():
    header = ome('SizeC="1" SizeZ="5000" SizeT="5000"', '<TiffData IFD="0" PlaneCount="1"/>')
    assert peak_megabytes_to_refuse(tiff(GREY, description=header, metadata=None), "1 of its 25,000,000 planes") < 10
    assert peak_megabytes_to_refuse(tiff(None, shape=(100, 1000, 1000), dtype="uint16"), "100 planes") < 10


@pytest.mark.parametrize("channels", [1, 3])
def test_each_file_of_an_ome_series_gives_its_own_picture(channels):
    planes = "<Channel/>" * channels + "".join(
        f'<TiffData FirstT="{moment}" PlaneCount="{channels}"><UUID FileName="{name}.tif">{name}</UUID></TiffData>'
        for moment, name in enumerate("ab")
    )
    pictures = {"a": RGB[..., :channels], "b": 255 - RGB[..., :channels]}
    for name, values in pictures.items():
        header = ome(f'SizeC="{channels}" SizeZ="1" SizeT="2"', planes, name)
        tiff(values.transpose(2, 0, 1), f"{name}.tif", description=header, metadata=None, photometric="minisblack")
    for given in (Path("b.tif"), Path("b.tif").read_bytes()):
        assert (np.asarray(read_image(given)) == pictures["b"]).all()


@pytest.mark.parametrize("compression", [None, "lzw"])
@pytest.mark.parametrize("first", [{"subfiletype": 1}, {}, {"subfiletype": 1, "subifds": 1}], ids=str)
def test_a_thumbnail_may_come_first(first, compression):
    with tifffile.TiffWriter("a.tif") as file:
        file.write(RGB[::4, ::4], metadata=None, **first)
        file.write(RGB, metadata=None, compression=compression)
    assert np.array_equal(read_image(Path("a.tif")), RGB)


def test_a_page_that_is_a_little_smaller_is_no_thumbnail():
    with pytest.raises(UnreadableImage, match="multi-page"):
        read_image(save(Path("a.tif"), RGB[2:], save_all=True, append_images=[Image.fromarray(RGB)]))


def test_a_still_heic_with_several_images_gives_its_primary_one():
    file = pillow_heif.from_pillow(Image.fromarray(255 - RGB))
    file.add_from_pillow(Image.fromarray(RGB))
    file.save("a.heic", quality=-1, chroma=444, matrix_coefficients=0, primary_index=1)
    assert np.abs(np.asarray(read_image(Path("a.heic")), int) - RGB).max() <= 1


@pytest.mark.parametrize(
    ("codec", "options"),
    [
        ("hevc", {"x265-params": "log-level=none:keyint=10:repeat-headers=1"}),
        ("h264", {"x264-params": "keyint=10:open-gop=1:scenecut=0:b-adapt=0"}),
        ("mpeg2video", {"g": "10", "bf": "2"}),
    ],
)
@pytest.mark.parametrize("cut", [14, 19])
def test_a_video_that_starts_between_keyframes_is_read_from_the_first(codec, options, cut):
    ramp = np.tile(np.arange(64, dtype=np.uint8)[:, None], (64, 1, 3))
    path = video([ramp + 4 * moment for moment in range(40)], "a.mts", codec, stored="yuv420p", options=options)
    whole = [frame.pixels for frame in each_image(path)]
    with av.open(path) as file:
        start = [packet.pos for packet in file.demux(video=0)][cut]
    path.write_bytes(path.read_bytes()[start:])
    rest = list(each_image(path))
    assert len(whole) == 40 and len(rest) >= 10 and not any(frame.fault for frame in rest)
    assert np.array_equal([frame.pixels for frame in rest], whole[-len(rest) :])


def test_a_videos_title_need_not_be_utf_8():
    path = video([RGB] * 3)
    path.write_bytes(path.read_bytes().replace(b"Lavf", "Café".encode("cp1252")))
    assert np.array_equal(list(map(open_image, each_image(path))), [RGB] * 3)
