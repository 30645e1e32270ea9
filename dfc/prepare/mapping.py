"""The pixel mapping that a guard or the audit reads a user's images through."""

import logging
from collections.abc import Sequence

from dfc.data.collection import Collection
from dfc.data.pixels.mapping import PixelMapping
from dfc.errors import DfcError

log = logging.getLogger(__name__)


def chosen_mapping(
    found: Collection, bands: Sequence[int] | None, value_range: Sequence[float] | None, *, is_given: bool = False
) -> PixelMapping | None:
    """The pixel mapping, which is shown. For a user's own classifier it `is_given` by how that was trained."""
    mapping = found.choose_mapping(bands, value_range)
    if mapping is not None and is_given and value_range is None:
        raise DfcError("These images are not 8-bit RGB. Give the `value_range` that your classifier was trained with.")
    if mapping is not None:
        log.info(f"Pixel mapping: {mapping}")
    return mapping
