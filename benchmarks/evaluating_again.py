"""`dfc evaluate` against `test`, at the quick setting's size. One process runs both, so imports do not count."""

import contextlib
import io
import os
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import Line, in_turns
from dfc.cli.main import main
from dfc.runs.folder import RunFolder


def _command(*arguments: str) -> None:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
        if main(arguments):
            raise RuntimeError(errors.getvalue())


def evaluating_again() -> Iterator[Line]:
    run = RunFolder(Path(os.environ["DFC_CACHE"], "runs", "quick"))
    place = [f"--trainer.default_root_dir={run.path.parent}", f"--run_name={run.path.name}", "--wandb.enabled=false"]
    brief = ["--trainer.max_epochs=1", "--ood.every_n_epochs=0"]  # the training's length changes neither time
    _command("fit", "--config=configs/eurosat.yaml", "--config=configs/quick.yaml", *place, *brief)
    added = "--ood.detectors+=class_margin"
    again, tested = in_turns(
        lambda: _command("evaluate", str(run), added),
        lambda: _command("test", f"--ckpt_path={run.best_checkpoint}", added),
    )
    megabytes = sum(file.stat().st_size for file in run.features.iterdir()) / 1e6
    detail = f"{again:.1f} s against {tested:.1f} s, with DINOv2 cached; {megabytes:.0f} MB of features"
    yield Line("Evaluating a quick run again, over testing it", again / tested, "≤ 0.2", detail)
