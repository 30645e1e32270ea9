"""Small changes of light, focus, compression and framing: what a guard tolerates, and a study's shifted test sets.

Each takes an RGB image at its own resolution, as a camera or a codec would, and keeps its size.
"""

import io
import zlib
from collections.abc import Callable, Collection

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

Change = Callable[[Image.Image], Image.Image]

TOLERANCES = ("light", "blur", "compression", "noise", "zoom")

_UNIT_SIDE = 112  # a blur's radius is in pixels of an image whose shorter side is this
_FILTERS = (Image.Resampling.NEAREST, Image.Resampling.BOX, Image.Resampling.BILINEAR, Image.Resampling.LANCZOS)


def relit(image: Image.Image, gains: np.ndarray, gamma: float = 1.0) -> Image.Image:
    """With a gain for each of red, green and blue, after a gamma."""
    curves = 255 * gains[:, None] * np.linspace(0, 1, 256) ** gamma
    return image.point(curves.round().clip(0, 255).astype(int).ravel().tolist())


def shaded(image: Image.Image, falloff: float, slopes: tuple[float, float] = (0, 0)) -> Image.Image:
    """The corners lose the share `falloff` of their light. `slopes` are the gains at the right and the bottom edge."""
    across, down = np.meshgrid(*(np.linspace(-1, 1, side, dtype=np.float32) for side in image.size), sparse=True)
    gains = 1 - falloff * (across**2 + down**2) / 2 + slopes[0] * across + slopes[1] * down
    return _as_image(np.asarray(image) * gains[..., None])


def resampled(image: Image.Image, share: float, down: Image.Resampling, up: Image.Resampling) -> Image.Image:
    """Reduced to that share of each side with one filter, and enlarged again with another."""
    return image.resize([max(1, round(share * side)) for side in image.size], down).resize(image.size, up)


def blurred(image: Image.Image, radius: float) -> Image.Image:
    """By a Gaussian whose width grows with the image."""
    return image.filter(ImageFilter.GaussianBlur(radius * min(image.size) / _UNIT_SIDE))


def compressed(image: Image.Image, quality: int, codec: str = "JPEG") -> Image.Image:
    """Saved and opened again."""
    file = io.BytesIO()
    image.save(file, codec, quality=quality)
    return Image.open(file).convert("RGB")


def noisy(image: Image.Image, levels: float, random: np.random.Generator) -> Image.Image:
    """With Gaussian noise of so many grey levels."""
    pixels = np.asarray(image)
    return _as_image(pixels + levels * random.standard_normal(pixels.shape, np.float32))


def zoomed(image: Image.Image, share: float, position: tuple[float, float] = (0.5, 0.5)) -> Image.Image:
    """That share of each side, enlarged. A `position` of 0 is the left or the top."""
    width, height = image.size
    left, top = position[0] * (1 - share) * width, position[1] * (1 - share) * height
    return image.resize(image.size, Image.Resampling.BICUBIC, (left, top, left + share * width, top + share * height))


def varied(image: Image.Image, kinds: Collection[str], random: np.random.Generator) -> Image.Image:
    """A copy with some of those `TOLERANCES`, each of a random strength, in the order in which a camera makes them."""

    def is_drawn(kind: str, chance: float) -> bool:
        return kind in kinds and random.random() < chance

    if is_drawn("zoom", 0.4):
        image = zoomed(image, random.uniform(0.82, 0.98), (random.random(), random.random()))
    if is_drawn("zoom", 0.2):
        image = resampled(
            image, random.uniform(0.7, 1), *(_FILTERS[row] for row in random.integers(len(_FILTERS), size=2))
        )
    if is_drawn("blur", 0.4):
        image = blurred(image, random.uniform(0.2, 1))
    elif is_drawn("blur", 0.35):
        image = ImageEnhance.Sharpness(image).enhance(random.uniform(1, 2.5))
    if is_drawn("light", 0.8):
        gains = np.exp(random.uniform(-0.4, 0.25) + random.uniform(-0.1, 0.1, 3))
        image = relit(image, gains, np.exp(random.uniform(-0.25, 0.25)))
    if is_drawn("light", 0.35):
        image = shaded(image, random.uniform(0, 0.4), (random.uniform(-0.1, 0.1), random.uniform(-0.1, 0.1)))
    if is_drawn("light", 0.3):
        image = ImageEnhance.Color(image).enhance(np.exp(random.uniform(-0.3, 0.3)))
    if is_drawn("noise", 0.3):
        image = noisy(image, random.uniform(1, 7), random)
    if is_drawn("compression", 0.5):
        image = compressed(image, int(random.integers(45, 96)), "JPEG" if random.random() < 0.6 else "WEBP")
    return image


def _closer(image: Image.Image) -> Image.Image:
    """As another phone would take it: nearer, sharper and more saturated."""
    return ImageEnhance.Color(ImageEnhance.Sharpness(zoomed(image, 0.88)).enhance(1.8)).enhance(1.2)


def _hazy(image: Image.Image) -> Image.Image:
    """As behind a dusty lens."""
    return Image.blend(image, Image.new("RGB", image.size, (200, 200, 200)), 0.1)


def _tilted(image: Image.Image) -> Image.Image:
    """By three degrees, and cropped so that no corner is empty."""
    return zoomed(image.rotate(3, Image.Resampling.BICUBIC), 0.92)


def _as_image(values: np.ndarray) -> Image.Image:
    return Image.fromarray(values.round().clip(0, 255).astype(np.uint8))


# Fixed changes to test with: an image always gives the same result. `varied` has nothing like the last three.
SHIFTS: dict[str, Change] = {
    "jpeg": lambda image: compressed(image, 70),
    "blur": lambda image: blurred(image, 0.7),
    "light": lambda image: relit(image, 0.75 * np.array([1.06, 1, 0.92])),
    "zoom": _closer,
    "noise": lambda image: noisy(image, 5, np.random.default_rng(zlib.crc32(image.tobytes()))),
    "webp": lambda image: compressed(image, 70, "WEBP"),
    "resize": lambda image: resampled(image, 0.8, Image.Resampling.NEAREST, Image.Resampling.LANCZOS),
    "vignette": lambda image: shaded(image, 0.3),
    "haze": _hazy,
    "tilt": _tilted,
    "denoise": lambda image: Image.blend(image, image.filter(ImageFilter.MedianFilter(3)), 0.7),
}
