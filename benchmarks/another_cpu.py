"""A fast guard that is fitted here and scored on an older kind of CPU: QEMU plays one with no AVX, FMA or VNNI."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.measure import Line
from benchmarks.speeds import fitted
from dfc.data.readers.user_data import read_user_data
from dfc.data.sources.catalogue import DATASETS

_FITTED, _SCORED = 1500, 200
_EMULATOR = ("qemu-x86_64", "-cpu", "Nehalem")


def another_cpu() -> Iterator[Line]:
    if shutil.which(_EMULATOR[0]) is None:
        print("Another CPU is left out: install qemu-user.", file=sys.stderr)
        return
    scratch, folder = Path(os.environ["DFC_CACHE"]), DATASETS["eurosat"].folder
    sample = read_user_data(folder).sample(_FITTED + _SCORED)
    given, kept = np.split(np.random.default_rng(0).permutation(len(sample.labels)), [-_SCORED])
    fitted(folder, sample.take(given), "fast").export(scratch / "guard.onnx")
    files = [folder / name for name in sample.images.names[kept]]

    def verdicts(*launcher: str) -> pd.DataFrame:
        score = ["guard", "score", scratch / "guard.onnx", *files, "--out", scratch / "verdicts.csv"]
        subprocess.run([*launcher, sys.executable, "-m", "dfc", *map(str, score)], check=True, capture_output=True)
        return pd.read_csv(scratch / "verdicts.csv")

    here, there = verdicts(), verdicts(*_EMULATOR)
    alarms_here, alarms_there = (table["verdict"].ne("known").sum() for table in (here, there))
    change = there["p_value"] - here["p_value"]
    detail = (
        f"{alarms_there} against {alarms_here} of {_SCORED} known tiles; {there['verdict'].ne(here['verdict']).sum()} "
        f"verdicts differ; p-values move by {change.abs().mean():.4f}, and by {change.mean():+.4f} with their signs"
    )
    yield Line("False alarms on a CPU of 2008, over those here", alarms_there / alarms_here, "about 1", detail)
