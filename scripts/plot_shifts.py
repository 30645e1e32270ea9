"""Draws false alarms under each small change, from the `--log` of `python -m benchmarks.guards --show shifts`."""

import sys

import matplotlib.pyplot as plt
import pandas as pd

NAMES = {
    "false alarms": "Unchanged",
    "light": "Dimmer, warmer",
    "blur": "Slight blur",
    "jpeg": "JPEG 70",
    "zoom": "Closer, sharper",
    "noise": "Noise",
    "webp": "WebP 70",
    "resize": "Other resizing",
    "vignette": "Dark corners",
    "haze": "Haze*",
    "tilt": "Tilt*",
    "denoise": "Denoised*",
}


def main(log: str, out: str) -> None:
    means = pd.read_json(log, lines=True).groupby("table")[list(NAMES)].mean().rename(columns=NAMES).T
    means = means.rename(columns={"Strict": "--tolerate none", "Tolerant": "The default"})
    axes = means.plot.bar(figsize=(9, 3.2), color=["#b84f00", "#0072b2"], width=0.8)
    plt.xticks(rotation=25, ha="right")
    for bars in axes.containers:
        axes.bar_label(bars, fmt="%.0f", fontsize=8)
    axes.axhline(5, color="black", linestyle="--", linewidth=0.8, zorder=0)
    axes.set(ylabel="False alarms at a rate of 5%", xlabel="* unlike any change that a guard is shown")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    plt.savefig(out, dpi=100, bbox_inches="tight")


if __name__ == "__main__":
    main(*sys.argv[1:])
