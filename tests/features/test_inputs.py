import io
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from dfc.data.pixels.decoding import UnreadableImage
from dfc.data.pixels.threads import map_in_threads
from dfc.errors import DfcError
from dfc.features.inputs import each_image, is_single, open_image
from tests.support import save

RGB = np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype=np.uint8)


def test_an_encoded_image_is_read_from_bytes_and_file_objects():
    content, just_written = save(Path("a.png"), RGB).read_bytes(), io.BytesIO()
    just_written.write(content)
    with Path("a.png").open("rb") as file:
        given = [content, bytearray(content), memoryview(content), just_written, file]
        assert all(map(is_single, given)) and not is_single(given)
        assert np.array_equal([open_image(image) for image in each_image(given)], [RGB] * 5)


@pytest.mark.parametrize(("given", "cause"), [(None, "failed read"), (b"", "format"), (b"<html>", "format")])
def test_a_failed_read_keeps_its_place_in_a_stream_and_is_unreadable(given, cause):
    _, failed, _ = each_image([RGB, given, RGB])
    with pytest.raises(UnreadableImage, match=cause):
        open_image(failed)


@pytest.mark.parametrize("given", [7, [(True, RGB)], torch.zeros(3, 4, 4), {"image": RGB}, io.StringIO("a.png")])
def test_other_types_are_refused_by_name(given):
    with pytest.raises(DfcError, match=r"not (int|bool|Tensor|dict|StringIO)\."):
        list(each_image(given))


@pytest.mark.parametrize(("threads", "chunk"), [(1, 16), (8, 16), (8, 1)])
@pytest.mark.parametrize("make", [lambda: np.zeros((4000, 4000, 4), np.uint8), lambda: Image.new("RGB", (4000, 4000))])
def test_few_large_frames_are_read_ahead(make, threads, chunk):
    frame, made = make(), []
    frames = (made.append(number) or frame for number in range(40))
    ahead = [len(made) - done for done, _ in enumerate(map_in_threads(id, frames, chunk=chunk, threads=threads))]
    assert len(ahead) == 40 and max(ahead) <= 4
