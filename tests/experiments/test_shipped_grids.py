"""The shipped grids' commands, given to the real `fit` and `test`."""

import shlex
from pathlib import Path

import pandas as pd
import pytest

from dfc.common.locations import find_config
from dfc.experiments.sweep.grid import Grid
from dfc.training.command import Command
from dfc.training.layering import split_flags
from tests.studies import SHIPPED_GRIDS
from tests.support import dfc, table

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:LightningCLI.s args parameter")]


@pytest.mark.parametrize("name", SHIPPED_GRIDS)
def test_fit_accepts_every_variant(name):
    assert {path.stem for path in find_config("configs/sweep").iterdir()} == SHIPPED_GRIDS.keys()
    grid = Grid.read(name)
    grid.datasets, grid.seeds, grid.targets = grid.datasets[:1], [0], []
    resolved = [Command("fit", split_flags(job.arguments)).settings().text for job in grid.jobs()]
    assert len(set(resolved)) == len(grid.methods) * max(1, len(grid.variants))


def test_two_trainings_fill_the_four_rows_of_the_mask_table(program, capsys):
    tiny = [flag for flag in program.flags(dataset="domain_folder") if not flag.startswith("--config")]
    sweep = ["sweep", "--grid=mask_kinds", "--datasets=domain_folder", "--targets=fog", "--seeds=0", *tiny, "--dry-run"]
    dfc(*sweep)
    commands = [shlex.split(line)[3:] for line in capsys.readouterr().out.splitlines() if not line.startswith("#")]
    assert [command[0] for command in commands] == ["fit", "fit", "test", "test"]
    for command in commands:
        dfc(*command)
    capsys.readouterr()
    dfc(*sweep)
    assert capsys.readouterr().out.count("2 already finished, 0 to run") == 2

    dfc("report", "runs")
    reported = pd.read_csv("report/mask_kinds.csv").query("domain == 'fog'").set_index("method")["mean"]
    soft = ["", " (inference_mask=soft)", " (training_mask=soft)", " (inference_mask=soft, training_mask=soft)"]
    assert set(reported.index) == {f"insure{suffix}" for suffix in soft}
    for method, run in pd.read_csv("report/runs.csv")[["method", "run"]].itertuples(index=False):
        assert ("-test-" in run) == ("inference_mask" in method) and ("training_mask" in run) == (
            "training_m" in method
        )
        assert reported[method] == pytest.approx(table(Path(run), "accuracy").set_index("domain").accuracy["fog"])
