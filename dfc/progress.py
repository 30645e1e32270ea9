"""Progress bars for steps that turn out to be long."""

import sys

from tqdm import tqdm


def progress_bar(description: str, total: int | None, unit: str = "images", *, visible: bool = True) -> tqdm:
    # A log file gets a line now and then rather than a redraw ten times a second.
    interval = 0.1 if sys.stderr.isatty() else 15
    return tqdm(desc=description, total=total, unit=f" {unit}", delay=2, mininterval=interval, disable=not visible)
