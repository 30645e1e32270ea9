"""Writers of TIFF, DICOM and video files, through the formats' own libraries."""

from pathlib import Path

import av
import imagecodecs
import numpy as np
import pydicom
import tifffile
from PIL import Image


def tiff(values, name="a.tif", **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(name, values, **options)
    return Path(name)


def geotiff(values, name="a.tif", no_data=None, compression=None, **roles):
    """Each role, such as `scale`, has a value for each band."""
    items = [
        f'<Item name="{role.upper()}" sample="{band}" role="{role}">{value}</Item>'
        for role, by_band in roles.items()
        for band, value in enumerate(by_band)
    ]
    tags = [(42112, "s", 0, f"<GDALMetadata>{''.join(items)}</GDALMetadata>")]
    tags += [] if no_data is None else [(42113, "s", 0, str(no_data))]
    photometric = "rgb" if values.dtype == np.uint8 and values.shape[2:] == (3,) else "minisblack"
    layout = {"planarconfig": "contig"} if values.ndim == 3 else {}
    return tiff(values, name, photometric=photometric, extratags=tags, compression=compression, **layout)


def dicom(values, photometric="MONOCHROME2", bits=12, name="a.dcm", **tags):
    scan = pydicom.Dataset()
    scan.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    scan.set_pixel_data(values, photometric, bits)
    scan.update(tags)
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    scan.save_as(name, enforce_file_format=True)
    return Path(name)


def video(frames, name="a.mkv", codec="ffv1", given="rgb24", stored="bgr0", rotation=0, mirror=False, **context):
    """`context` sets attributes of the encoder."""
    with av.open(name, "w") as file:
        stream = file.add_stream(codec, rate=10, width=frames[0].shape[1], height=len(frames[0]), pix_fmt=stored)
        for key, value in context.items():
            setattr(stream.codec_context, key, value)
        if rotation or mirror:
            stream.set_display_rotation(rotation, hflip=mirror)
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(pixels, format=given)
            for key in context.keys() & {"colorspace", "color_range"}:
                setattr(frame, key, context[key])
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return Path(name)


def in_adobe_rgb(pixels):
    """sRGB from 0 to 1, by the matrix and the curve that Adobe publishes."""
    matrix = [[0.71512, 0.28488, 0], [0, 1, 0], [0, 0.04116, 0.95884]]
    return (linear(pixels) @ np.transpose(matrix)) ** (256 / 563)


def linear(pixels):
    return np.where(pixels <= 0.04045, pixels / 12.92, ((pixels + 0.055) / 1.055) ** 2.4)


def with_adobe_profile(stored, name):
    """The stored values stay as they are."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(stored).save(name, icc_profile=imagecodecs.cms_profile("adobergb"))
    return Path(name)
