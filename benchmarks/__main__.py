import argparse
import importlib
import logging
import os
import shutil
import tempfile
import warnings
from pathlib import Path

import torch

from benchmarks.measure import DEVICE
from dfc.features.cache import FeatureCache
from dfc.guard.speeds import SPEEDS

GROUPS = (
    *("evaluation", "cached_evaluation", "evaluating_again", "detectors", "memory", "scaling", "landmarks"),
    *("review", "scenes", "inputs", "training", "scoring", "products", "runtimes", "another_cpu", "speeds"),
)

parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Needs EuroSAT and OOD sets in DFC_DATA.")
parser.add_argument("groups", nargs="*", default=GROUPS, help=f"default: {' '.join(GROUPS)}")
parser.add_argument("--folders", nargs="+", type=Path, help="of classes, for `speeds` (default: EuroSAT's)")
parser.add_argument("--speeds", nargs="+", choices=SPEEDS, default=SPEEDS, help="for `speeds` (default: all)")
arguments = parser.parse_args()
warnings.simplefilter("ignore")
logging.disable(logging.WARNING)
print(f"{torch.cuda.get_device_name() if DEVICE.type == 'cuda' else 'CPU'}, {torch.get_num_threads()} threads")
with tempfile.TemporaryDirectory() as os.environ["DFC_CACHE"]:
    for group in arguments.groups:
        shutil.rmtree(FeatureCache("").folder, ignore_errors=True)  # decoded pixels are shared; features are not
        module = importlib.import_module(f"benchmarks.{group.removeprefix('cached_')}")
        options = (arguments.folders, arguments.speeds) if group == "speeds" else ()
        for line in getattr(module, group)(*options):
            print(line, flush=True)
