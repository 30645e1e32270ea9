from types import SimpleNamespace

import pytest
import wandb
import wandb_workspaces.workspaces as ws

from dfc.cli.dashboard import main
from dfc.errors import DfcError
from dfc.experiments.dashboard import GROUPS, build_workspace, panel_keys
from dfc.experiments.sweep.grid import Grid


def used_keys(workspace):
    return {key for section in workspace.sections for keys in panel_keys(section).values() for key in keys}


@pytest.fixture(autouse=True)
def no_server(monkeypatch):
    def refuse(*args, **options):
        raise AssertionError("This would contact a server.")

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.delenv("WANDB_ENTITY", raising=False)
    monkeypatch.setattr(wandb, "Api", refuse)
    monkeypatch.setattr(ws.Workspace, "save", refuse)


def test_the_keys_survive_serialisation():
    workspace = build_workspace(
        "me", datasets=["eurosat", "it's a=b"], detectors=["mine"], curves=["knn"], sets=["svhn"]
    )
    metrics, config = used_keys(workspace), set(GROUPS)
    assert {
        "epoch",
        "test_ood/in_domain/auroc/mine",
        "val_ood/out_of_domain/fpr95/knn",
        "collapse/dinov2/probe",
        "test_ood/sets/svhn/fpr95/mine",
    } <= metrics
    assert config == {"dataset", "method", "target_domain", "settings"}
    sent = workspace._to_model().spec.model_dump_json(by_alias=True, exclude_none=True)
    assert all(f'"{key}"' in sent for key in metrics) and all(f'"{key}.value"' in sent for key in config)
    assert '"groupArea":"stddev"' in sent and """["eurosat","it's a=b"]""" in sent


def test_bar_plots_have_room_for_the_largest_shipped_grid():
    groups = len(Grid.read("domain_bench").jobs()) // 5
    for panel in build_workspace("me").sections[0].panels:
        assert panel.max_runs_to_show >= groups and panel.max_bars_to_show >= groups * len(panel.metrics)


def test_dry_run_lists_every_key(capsys):
    assert main(["--dry-run"]) == 0
    assert used_keys(build_workspace("me")) <= set(capsys.readouterr().out.split())


def test_not_logged_in(monkeypatch):
    monkeypatch.setattr(wandb, "login", lambda **options: False)
    with pytest.raises(DfcError, match=r"Not logged in.*wandb login"):
        main([])


def test_saving_under_the_default_entity(monkeypatch, capsys):
    monkeypatch.setattr(wandb, "login", lambda **options: True)
    monkeypatch.setattr(wandb, "Api", lambda: SimpleNamespace(default_entity="lab"))
    monkeypatch.setattr(ws.Workspace, "save", lambda self: SimpleNamespace(url=f"{self.entity}/{self.project}"))
    assert main([]) == 0 and capsys.readouterr().out == "lab/dfc\n"

    def deny(self):
        raise wandb.errors.CommError("project not found")

    monkeypatch.setattr(ws.Workspace, "save", deny)
    with pytest.raises(DfcError, match="team/dfc: project not found"):
        main(["--entity", "team"])
