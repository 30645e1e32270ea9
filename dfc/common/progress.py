"""Progress bars for steps that turn out to be long."""

import sys

from tqdm import tqdm

LOG_FILE_INTERVAL = 15  # seconds: a file gets a line now and then rather than a redraw ten times a second


def progress_bar(description: str, total: int | None, unit: str = "images", *, visible: bool = True) -> tqdm:
    """It appears only if the step takes more than two seconds."""
    interval = 0.1 if sys.stderr.isatty() else LOG_FILE_INTERVAL
    return tqdm(desc=description, total=total, unit=f" {unit}", delay=2, mininterval=interval, disable=not visible)
