"""W&B's own client and background process, against a server of ours."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pandas as pd
import psutil
import pytest
import wandb
from lightning.pytorch import Callback

from dfc.experiments.dashboard import GROUPS
from dfc.experiments.report import gallery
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
    program.fit(*LOGGED, "--trainer.callbacks+=tests.training.test_wandb.KillService")
    assert capsys.readouterr().err.count("W&B has failed") == 1
    later = program.fit("--wandb.enabled=true", "--ood.enabled=false")
    assert wandb_server.exit_codes == {f"me/dfc/{record(later)['wandb_id']}": 0}


def test_a_run_outlives_settings_that_wandb_refuses(program, monkeypatch, wandb_server, capsys):
    monkeypatch.setenv("WANDB_MODE", "sometimes")
    program.fit(*LOGGED)
    assert "W&B has failed" in capsys.readouterr().err and not wandb_server.runs


def assert_shows_the_report(server, *roots):
    """The dashboard's groups and means, as its filter and its grouping make them from what the server holds."""
    shown = [
        {key: server.config(run)[key] for key in GROUPS} | server.summaries[run]
        for run in server.runs
        if server.config(run)["counted"] and server.exit_codes[run] == 0
    ]
    with mock.patch.object(gallery, "_charts", return_value=[]):  # they are slow to draw
        dfc("report", *roots)
    names = pd.read_csv("report/runs.csv", dtype=str).set_index("settings")["method"]
    assert sorted(row["settings"] for row in shown) == sorted(names.index)
    reported = pd.read_csv("report/per_ood_set.csv").query("metric in ['fpr95', 'auroc', 'oscr']")
    for settings, group in pd.DataFrame(shown).groupby("settings"):
        rows = reported[reported["method"] == names[[settings]].iloc[0]]
        wanted = {f"test_ood/sets/{row.ood_set}/{row.metric}/{row.detector}": row.mean for row in rows.itertuples()}
        assert group.filter(like="test_ood/sets/").mean().dropna().to_dict() == pytest.approx(wanted)
    return names.nunique()


@pytest.mark.parametrize("is_online", [True, False])
def test_groups_and_means_equal_the_reports_after_a_sweep_a_crash_a_resume_and_evaluate(
    program, refused, importable, monkeypatch, wandb_server, capsys, is_online
):
    def agreed_groups():
        if not is_online:
            monkeypatch.delenv("WANDB_MODE")
            upload(command)
            monkeypatch.setenv("WANDB_MODE", "offline")
        return assert_shows_the_report(wandb_server, "runs")

    if not is_online:
        monkeypatch.setenv("WANDB_MODE", "offline")
    flags = program.flags("--wandb.enabled=true", "--trainer.max_epochs=2", "--ood.detectors=[knn, msp]", BREAK)
    flags.append("--ood.save_guard=false")
    dfc("sweep", "--seeds", "0", *flags)
    command = capsys.readouterr().out
    assert command.count("wandb sync") == (not is_online)
    with monkeypatch.context() as patch:
        patch.setenv("BREAK_AT", "epoch 1")
        refused("fit", *flags, "--seed_everything=1", "--run_name=r")
    assert agreed_groups() == 1
    dfc("fit", "--resume", RUN)
    program.test(RUN, "--allow=tests")
    assert agreed_groups() == 1
    changes = ["--ood.custom={length: {class_path: tests.runs.plugins.Length}}", "--ood.detectors=[knn]"]
    dfc("evaluate", RUN, *changes)  # its `test` now counts, with the other seed
    assert agreed_groups() == 2
    dfc("evaluate", "runs", *changes)
    assert agreed_groups() == 1

    run = f"me/dfc/{record(RUN)['wandb_id']}"
    assert wandb_server.config(run)["held_out_classes"] == ["class4"] and wandb_server.curve(run, "train/loss_step")
    assert {"roc/in_domain_table", "scores/length_table", "held_out"} <= wandb_server.summaries[run].keys()
    assert not list(Path("runs").glob("*/wandb/*/files/media/images"))


def test_a_seed_counts_once_if_it_is_repeated_elsewhere_or_after_its_run_was_deleted(program, wandb_server):
    flags = program.flags("--wandb.enabled=true", "--ood.detectors=[knn]", "--ood.save_guard=false")
    for root in ("runs", "study"):
        dfc("fit", *flags, f"--trainer.default_root_dir={root}")
    assert_shows_the_report(wandb_server, "runs", "study")
    for root in ("runs", "study"):
        shutil.rmtree(root)
    dfc("fit", *flags)
    assert_shows_the_report(wandb_server, "runs")


def test_the_dashboard_is_saved(wandb_server, capsys):
    dfc("dashboard", "--project=team/collapse")
    (view,) = wandb_server.views
    assert (view["entityName"], view["projectName"]) == ("team", "collapse") and "val/accuracy" in view["spec"]
    rules = json.loads(view["spec"])["section"]["runSets"][0]["filters"]["filters"]
    filters = {rule["key"]["name"]: (rule["op"], rule["value"]) for rule in rules}
    assert filters == {"counted": ("!=", False), "state": ("IN", ["finished", "running"])}
    assert f"{wandb_server.address}/team/collapse" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("given", "used"),
    [(("a/b", None), ("b", "a")), (("a/b", "c"), ("b", "c")), (("x: y?", None), ("x- y-", None))],
)
def test_project_names_are_split_and_made_valid(given, used):
    assert wandb_session.locate(*given) == used


def test_a_trial_of_wandb_agent_stores_the_run_that_it_logs_to(program, monkeypatch, wandb_server):
    def start_trial(name):
        wandb.teardown()
        given = {"SWEEP_ID": "search", "RUN_ID": name, "PROJECT": "tuning", "ENTITY": "team"}
        for variable, value in given.items():
            monkeypatch.setenv(f"WANDB_{variable}", value)

    start_trial("first")
    dfc("fit", *program.flags(*LOGGED, "--wandb.project=ignored"))
    assert (record(RUN)["wandb_id"], record(RUN)["wandb_project"]) == ("first", "team/tuning")
    assert_has_the_curve(wandb_server, "team/tuning")
    start_trial("second")
    dfc("evaluate", RUN)
    assert list(wandb_server.runs) == ["team/tuning/first"]
