"""W&B's own client and background process, against a server of ours."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import wandb
from lightning.pytorch import Callback

from dfc.training import wandb_session
from tests.support import dfc, record, table

pytestmark = pytest.mark.slow
RUN = Path("runs/r")
LOGGED = ["--wandb.enabled=true", "--run_name=r", "--trainer.max_epochs=3", "--ood.enabled=false"]
BREAK = "--trainer.callbacks+=tests.runs.plugins.Break"


class KillService(Callback):
    def on_train_epoch_start(self, trainer, pl_module):
        if trainer.current_epoch == 1:
            for child in psutil.Process().children():
                if child.name() == "wandb-core":
                    child.kill()


def assert_has_the_curve(server, place="me/dfc"):
    run = f"{place}/{record(RUN)['wandb_id']}"
    assert list(server.runs) == [run]
    assert server.curve(run, "val/accuracy") == pytest.approx(list(table(RUN, "metrics")["val/accuracy"]))
    assert len(server.curve(run, "val/accuracy")) == 3 and len(server.curve(run, "test/accuracy")) == 1
    return run


def upload(messages):
    """By the command that the run has printed."""
    wandb.teardown()
    command = re.search("wandb sync .*", messages)[0]
    subprocess.run(f"{shlex.quote(sys.executable)} -m {command}", shell=True, check=True, timeout=120)


def break_and_resume(program, refused, monkeypatch, *flags):
    monkeypatch.setenv("BREAK_AT", "epoch 2")
    refused("fit", *program.flags(*LOGGED, BREAK, *flags))
    monkeypatch.delenv("BREAK_AT")
    dfc("fit", "--resume", RUN)


def test_a_resumed_run_is_one_run_online(program, refused, monkeypatch, wandb_server):
    break_and_resume(program, refused, monkeypatch, "--wandb.project=team/collapse")
    run = assert_has_the_curve(wandb_server, "team/collapse")
    assert json.loads(wandb_server.runs[run]["config"])["method"] == {"value": "ce_resnet"}
    assert wandb_server.exit_codes[run] == 0


def test_uploading_a_resumed_offline_run_keeps_its_earlier_curves(program, refused, monkeypatch, wandb_server, capsys):
    monkeypatch.setenv("WANDB_MODE", "offline")
    break_and_resume(program, refused, monkeypatch)
    assert not wandb_server.runs
    monkeypatch.delenv("WANDB_MODE")
    upload(capsys.readouterr().err)
    assert_has_the_curve(wandb_server)


@pytest.mark.parametrize("status", [401, 503])
def test_a_start_that_fails_goes_on_offline(program, monkeypatch, wandb_server, capsys, status):
    monkeypatch.setattr(wandb_session, "_CONNECT_SECONDS", 6)
    wandb_server.status = status
    program.fit(*LOGGED)
    messages = capsys.readouterr().err
    assert "W&B could not be reached" in messages
    wandb_server.status = 200
    upload(messages)
    assert_has_the_curve(wandb_server)


def test_a_server_that_goes_away_does_not_keep_the_run_waiting(program, monkeypatch, wandb_server, capsys):
    monkeypatch.setattr(wandb_session, "_FINISH_SECONDS", 2)
    monkeypatch.setattr(Callback, "on_train_start", lambda *_: setattr(wandb_server, "status", 503))
    program.fit(*LOGGED)
    wandb_server.status = 200
    upload(capsys.readouterr().err)
    assert_has_the_curve(wandb_server)


def test_a_run_outlives_the_background_process(program, wandb_server, capsys):
    program.fit(*LOGGED, "--trainer.callbacks+=tests.runs.test_wandb.KillService")
    assert capsys.readouterr().err.count("W&B has failed") == 1
    later = program.fit("--wandb.enabled=true", "--ood.enabled=false")
    assert wandb_server.exit_codes == {f"me/dfc/{record(later)['wandb_id']}": 0}


def test_a_run_outlives_settings_that_wandb_refuses(program, monkeypatch, wandb_server, capsys):
    monkeypatch.setenv("WANDB_MODE", "sometimes")
    program.fit(*LOGGED)
    assert "W&B has failed" in capsys.readouterr().err and not wandb_server.runs


def test_the_dashboard_is_saved(wandb_server, capsys):
    dfc("dashboard", "--project=team/collapse")
    (view,) = wandb_server.views
    assert (view["entityName"], view["projectName"]) == ("team", "collapse") and "val/accuracy" in view["spec"]
    assert f"{wandb_server.address}/team/collapse" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("given", "used"),
    [(("a/b", None), ("b", "a")), (("a/b", "c"), ("b", "c")), (("x: y?", None), ("x- y-", None))],
)
def test_project_names(given, used):
    assert wandb_session.locate(*given) == used
