import numpy as np
import torch
from PIL import Image, ImageFilter

from dfc.features.encoder import DomainEncoder
from dfc.review.explain import HeatMaps, visible_fault
from tests.support import picture


def test_a_heat_map_points_at_what_was_pasted_in(program):
    encoder = DomainEncoder.pretrained("test_vit", 64, program.filter["filter_weights"], whole=True)
    random = np.random.default_rng(0)
    heat = HeatMaps(encoder, [Image.fromarray(picture(0, random)) for _ in range(6)], torch.device("cpu"))
    for row, column in ((3, 0), (0, 3)):
        pixels = picture(0, random)
        pixels[8 * row : 8 * row + 8, 8 * column : 8 * column + 8] = (0, 255, 255)
        assert heat.distances(Image.fromarray(pixels)).argmax() == 4 * row + column
        red, green, _ = np.asarray(heat.drawn(Image.fromarray(pixels), 32), dtype=int).T
        assert np.unravel_index((red - green).argmax(), (32, 32))[0] // 8 == column


def test_faults_that_an_operator_can_act_on():
    random = np.random.default_rng(0)
    own, *known = (Image.fromarray(picture(1, random)) for _ in range(4))
    assert visible_fault(own, known) is None
    assert "light" in visible_fault(own.point(lambda level: level // 4), known)
    assert "exposure" in visible_fault(own.point(lambda level: 190 + level // 4), known)
    assert "focus" in visible_fault(own.filter(ImageFilter.GaussianBlur(4)), known)
