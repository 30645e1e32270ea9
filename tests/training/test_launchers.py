"""One process, in the surroundings that launchers and terminals give it."""

import io
import os
import sys
from pathlib import Path

import pytest

from tests.support import record, slurm_variables, write_classes

TORCHRUN = {"TORCHELASTIC_RUN_ID": "1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "RANK": "0", "LOCAL_RANK": "0"}


@pytest.mark.parametrize("variables", [slurm_variables(8), slurm_variables(8, "8") | {"SLURM_PTY_PORT": "1"}])
def test_a_job_with_several_tasks_may_run_one_process(program, variables):
    os.environ.update(variables)
    assert record(program.fit("--ood.enabled=false"))["processes"] == 1


@pytest.mark.parametrize(
    ("variables", "flags", "advice"),
    [
        (slurm_variables(8, "8"), [], "--trainer.devices 8 --trainer.num_nodes 1"),
        (slurm_variables(2, "1(x2)"), ["--trainer.devices=2", "--trainer.num_nodes=2"], "srun's --ntasks-per-node"),
        (slurm_variables(5, "2(x2),1"), ["--trainer.devices=2"], "started [2, 2, 1] processes"),
        (slurm_variables(4), ["--trainer.devices=2", "--trainer.num_nodes=2"], "srun --nodes 2 --ntasks-per-node 2"),
        (TORCHRUN, [], "torchrun started 2 process(es) on each of 1"),
    ],
)
def test_processes_that_would_not_make_one_run_are_refused(program, refused, variables, flags, advice):
    os.environ.update(variables)
    assert advice in refused("fit", *program.flags(*flags, "--ood.enabled=false"))
    assert not Path("runs").exists()


def test_the_final_table_prints_in_a_windows_code_page(program, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    program.fit(f"--data.path={write_classes('花', classes=5, each=40)}", "--ood.save_guard=false")
    printed = sys.stdout.buffer.getvalue().decode("cp1252")
    assert "FPR@95 v" in printed and r"\u82b1" in printed
