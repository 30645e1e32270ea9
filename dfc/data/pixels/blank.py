"""What a blank frame is. The exported guard uses this too, so it imports no torch."""

from PIL import Image

BLANK_LEVELS = 4  # grey levels. The calmest sea in satellite tiles spans more


def is_blank(image: Image.Image, levels: float = BLANK_LEVELS) -> bool:
    """Whether no two pixels of an RGB image differ by more than so many levels. A single bright spot counts."""
    return all(highest - lowest <= levels for lowest, highest in image.getextrema())  # type: ignore[misc]
