"""Scoring files into verdicts, against the bare network on ready tensors."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pandas as pd

from benchmarks.evaluation import bare_pass
from benchmarks.measure import DEVICE, Line, seconds
from dfc import Guard
from dfc.data.sources.catalogue import DATASETS

_TURNS = 10


def scoring() -> Iterator[Line]:
    files = sorted(DATASETS["eurosat"].folder.absolute().rglob("*.jpg"))
    listing = Path(os.environ["DFC_CACHE"], "images.csv")
    pd.DataFrame({"file": files[::200], "label": [file.parent.name for file in files[::200]]}).to_csv(listing)
    fitted = Guard.fit(listing, false_alarm_rate=0.1)
    scored = files[1 :: 3 if DEVICE.type == "cuda" else 30]
    bare = ours = 0.0
    for turn in range(_TURNS):  # which spreads any drift in the machine's speed over both
        share = scored[turn::_TURNS]
        bare += bare_pass(fitted.state.image_encoders().roles["domain"].network, len(share), 224)
        ours += seconds(partial(fitted, share))
    detail = f"DINOv2 at 224 px: {len(scored) / ours:,.1f} against {len(scored) / bare:,.1f} images a second"
    yield Line("Guard scoring speed, over the bare network", bare / ours, "≥ 0.9", detail)
