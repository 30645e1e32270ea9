"""Takes `fit`'s place in the sweep's tests. `--act` says how it behaves, and `--on` for which seed."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser(allow_abbrev=False)
for flag in ("--trainer.default_root_dir", "--run_name", "--seed_everything", "--act", "--on"):
    parser.add_argument(flag)
args = parser.parse_known_args()[0]
folder = Path(getattr(args, "trainer.default_root_dir"), args.run_name or "test")
folder.mkdir(exist_ok=True)
first = not (folder / "calls").exists()
with (folder / "calls").open("a") as calls:
    print(json.dumps({"argv": sys.argv[1:], "gpus": os.environ.get("CUDA_VISIBLE_DEVICES")}), file=calls)
(folder / "run.json").write_text(json.dumps({"format_version": 1, "finished": False}))

keys = dict.fromkeys(["dataset", "method", "target_domain", "seed", "settings"], "")
act = args.act if first and args.on in (None, args.seed_everything) else None
if act == "fail":
    sys.exit("no such dataset")
if act == "quit":
    sys.exit(0)
if act == "hang":
    deaf = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); print(flush=True); time.sleep(60)"
    worker = subprocess.Popen([sys.executable, "-c", deaf], stdout=subprocess.PIPE)
    worker.stdout.readline()
    (folder / "partial").write_text(f"{os.getpid()} {worker.pid}")
    (folder / "partial").rename(folder / "pids")
    time.sleep(60)
if act == "talk":
    print("Epoch 3")
    while not (folder / "seen").exists():
        time.sleep(0.01)
while act == "meet" and len(list(folder.parent.glob("*/calls"))) < 3:
    time.sleep(0.01)
(folder / "run.json").write_text(json.dumps({"format_version": 1, "finished": True} | keys))
