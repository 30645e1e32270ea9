import argparse
import importlib
import logging
import os
import shutil
import tempfile
import warnings

import torch

from benchmarks.measure import DEVICE
from dfc.features.cache import FeatureCache

GROUPS = (
    *("evaluation", "cached_evaluation", "evaluating_again", "detectors", "memory", "scaling", "landmarks"),
    *("review", "inputs", "training", "guard"),
)

parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Needs EuroSAT and OOD sets in DFC_DATA.")
parser.add_argument("groups", nargs="*", default=GROUPS, help=f"default: {' '.join(GROUPS)}")
warnings.simplefilter("ignore")
logging.disable(logging.WARNING)
print(f"{torch.cuda.get_device_name() if DEVICE.type == 'cuda' else 'CPU'}, {torch.get_num_threads()} threads")
with tempfile.TemporaryDirectory() as os.environ["DFC_CACHE"]:
    for group in parser.parse_args().groups:
        shutil.rmtree(FeatureCache("").folder, ignore_errors=True)  # decoded pixels are shared; features are not
        module = importlib.import_module(f"benchmarks.{group.removeprefix('cached_')}")
        for line in getattr(module, group)():
            print(f"| {line.what} | {line.ratio:.2f}× | {line.target} | {line.detail} |", flush=True)
