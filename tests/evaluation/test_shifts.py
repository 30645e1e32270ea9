"""Shifted test sets, and a target domain's unknown classes, against scikit-learn on the runs' stored features."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score

from dfc import Run
from dfc.data.pixels.changes import SHIFTS
from dfc.experiments.dashboard import build_workspace, panel_keys
from dfc.runs.features import FeatureStore
from dfc.runs.folder import RunFolder
from tests.support import dfc, record, save, table, write_classes

SMALL = ["--ood.detectors=[energy, knn, pt_knn]", "--ood.percentiles=[]", "--ood.save_guard=false"]
MULTI_SOURCE = ["--data.batch_size=4", "--data.held_out_classes=[class3]", "--ood.every_n_epochs=0", *SMALL]


def energy(run, part):
    return -Run(run).features(part).logits.logsumexp(dim=1).numpy()


def accuracy(features):
    return 100 * (features.logits.argmax(dim=1) == features.labels).double().mean().item()


def area(known, unknown):
    return 100 * roc_auc_score(np.repeat([0, 1], [len(known), len(unknown)]), np.concatenate([known, unknown]))


def test_the_table_follows_from_the_features_and_a_change_equals_changed_files(program, finished_run, run):
    for name in Run(run).features("test").samples:
        save(Path("site", name), SHIFTS["noise"](Image.open(program.shared / "shapes" / name)))
    dfc("evaluate", run, *SMALL, "--ood.shifts=[noise, light]", "--ood.shifted_folders={site_b: site}")
    changed, files, test = (Run(run).features(name) for name in ("shift:noise", "shift:site_b", "test"))
    for space in ("features", "domain"):
        torch.testing.assert_close(changed.space(space), files.space(space), atol=1e-4, rtol=1e-4)
        assert not torch.allclose(changed.space(space), test.space(space), atol=1e-3)

    columns = "shift shift_kind detector n accuracy false_alarm_rate false_alarms auroc_in_domain auroc_out_of_domain"
    assert list(table(run, "shift"))[5:] == columns.split()
    rows = table(run, "shift").query("detector == 'energy'").set_index("shift")
    assert rows["shift_kind"].to_dict() == {"test": "none", "noise": "change", "light": "change", "site_b": "site"}
    calibration, light = np.sort(energy(run, "calibration")), energy(run, "shift:light")
    threshold = calibration[-int(0.05 * (len(calibration) + 1))]
    known = np.concatenate([energy(run, "test"), light])
    expected = {
        "n": len(test),
        "accuracy": accuracy(Run(run).features("shift:light")),
        "false_alarms": 100 * (light > threshold).mean(),
        "auroc_in_domain": area(known, energy(run, "adjacent")),
        "auroc_out_of_domain": area(known, energy(run, "noise")),
    }
    assert rows.loc["light", list(expected)].to_dict() == pytest.approx(expected) and expected["false_alarms"] > 0
    assert rows.loc["test", "auroc_in_domain"] == pytest.approx(area(energy(run, "test"), energy(run, "adjacent")))
    assert set(table(run, "results")["ood_set"]) == {"adjacent", "noise"}
    assert record(run)["settings"] == record(finished_run)["settings"]  # it is still averaged with other seeds


@pytest.mark.slow
def test_fit_gives_what_evaluate_gives_and_stored_shifts_need_no_network(program, passes):
    write_classes("site", classes=5, seed=9, tint=40)
    flags = ["--ood.shifts=[jpeg]", "--ood.shifted_folders={site_b: site}"]
    first, second = program.fit(*SMALL, *flags), program.fit(*SMALL)
    dfc("evaluate", second, *flags)
    pd.testing.assert_frame_equal(table(first, "shift"), table(second, "shift"))
    assert table(first, "metrics")["test_shift/jpeg/false_alarms/knn"].notna().any()
    shutil.rmtree("site")
    passes.clear()
    dfc("evaluate", first, "--ood.detectors+=rmds")
    assert not passes and set(table(first, "shift").query("detector == 'rmds'")["shift"]) == {"test", "jpeg", "site_b"}
    dfc("evaluate", first, "--ood.shifts=[]", "--ood.shifted_folders=null")
    assert not (first / "shift.csv").exists() and (first / "earlier/2/shift.csv").exists()


def test_a_site_is_matched_by_class_name_and_leaves_out_copies_and_other_classes(program, run, capsys):
    write_classes("site", each=5, seed=9, names=["Class0", "class1", "class2", "class3", "class4", "extra"])
    shutil.rmtree("site/class1")
    shutil.copy(program.shared / "shapes/class2/000.png", "site/class2/copy.png")
    dfc("evaluate", run, *SMALL, "--ood.shifted_folders={b: site}")
    site = Run(run).features("shift:b")
    assert site.labels.tolist() == [0] * 5 + [2] * 5 + [3] * 5 and "class2/copy.png" not in site.samples
    assert "left out: extra" in capsys.readouterr().err


@pytest.mark.slow
def test_a_repeated_command_notices_a_sites_new_labels(program):
    write_classes("site", classes=2, each=4, seed=9)
    flags = program.flags(*SMALL, "--run_name=r", "--ood.shifted_folders={b: site}")
    dfc("fit", *flags)
    Path("site/class1").rename("site/class2")
    dfc("fit", *flags)
    assert Run("runs/r").features("shift:b").labels.tolist() == [0] * 4 + [2] * 4


def test_a_rate_that_the_calibration_cannot_promise_gives_no_false_alarms(run, capsys):
    dfc("evaluate", run, *SMALL, "--ood.shifts=[blur]", "--ood.false_alarm_rate=0.001")
    assert table(run, "shift")["false_alarms"].isna().all() and "999 calibration images" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--ood.shifts=[blurr]", "Did you mean blur"),
        ("--ood.shifted_folders={b: nowhere}", "--ood.shifted_folders.b: "),
        ("--ood.shifted_folders={test: site}", "another test set has that name"),
        ("--ood.shifted_folders={b: site}", "None of its classes"),
        ("--ood.shifted_folders={b: SHAPES}", "copies of the dataset's own"),
    ],
)
def test_mistakes_are_refused_before_training(program, refused, flag, cause):
    write_classes("site", each=2, names=["cat", "dog"])
    assert cause in refused("fit", *program.flags(flag.replace("SHAPES", str(program.shared / "shapes"))))
    assert not list(Path().glob("runs/*/checkpoints"))


@pytest.mark.slow
def test_each_target_domains_unknown_classes_meet_its_own_known_images(program):
    run = program.fit("--data.source_domains=[day, dusk]", *MULTI_SOURCE, dataset="domain_folder", method="erm")
    results, shift = (table(run, name).query("detector == 'energy'") for name in ("results", "shift"))
    tested = table(run, "accuracy").set_index("domain")["accuracy"]
    for domain in ("fog", "night"):
        known, unknown = (
            energy(run, part)[[name.startswith(domain) for name in Run(run).features(part).samples]]
            for part in ("target", "target_adjacent")
        )
        row = results.set_index("ood_set").loc[f"adjacent:{domain}"]
        assert list(row[["ood_kind", "n_id", "n_ood"]]) == ["in_target", len(known), 15]
        assert row["auroc"] == pytest.approx(area(known, unknown))
        assert list(shift.set_index("shift").loc[domain, ["shift_kind", "accuracy"]]) == ["target", tested[domain]]
    assert all("/class3/" in name for name in Run(run).features("target_adjacent").samples)
    before = table(run, "results")
    dfc("evaluate", run)
    assert table(run, "results").equals(before)


@pytest.mark.slow
def test_a_run_from_before_targets_were_scored_is_evaluated_without_its_checkpoint(program):
    run = program.fit("--data.target_domain=fog", *MULTI_SOURCE, dataset="domain_folder", method="erm")
    store, folder = FeatureStore(run / "features"), RunFolder(run)
    listing, origin = store.listing("target"), store.origin("target")
    features = replace(store.read(listing), domain_features=None, variants={})
    store.write(listing, features, replace(origin, filter=None, encoders={"classifier": origin.encoders["classifier"]}))
    parts = [part for part in record(run)["parts"] if part != "target_adjacent"]
    folder.write_record(replace(folder.record(), parts=parts))
    shutil.rmtree(run / "checkpoints")
    dfc("evaluate", run)
    assert set(table(run, "results")["ood_kind"]) == {"in_domain", "out_of_domain"}


@pytest.mark.slow
def test_without_detection_a_shift_has_its_accuracy(program):
    flags = ["--data.target_domain=fog", f"--ood.shifts={json.dumps(list(SHIFTS))}"]
    run = program.fit(*flags, dataset="domain_folder", method="erm")
    rows = table(run, "shift").set_index("shift")
    assert list(rows.index) == ["test", *SHIFTS] and rows["false_alarms"].isna().all()
    assert rows.loc["light", "accuracy"] == pytest.approx(accuracy(Run(run).features("shift:light")))
    assert all(name.startswith("fog/") for name in Run(run).features("shift:zoom").samples)
    dfc("evaluate", run)
    assert table(run, "shift").set_index("shift").equals(rows)


@pytest.mark.slow
def test_wandb_gets_the_shifts_and_loses_those_that_are_dropped(program, wandb_server):
    run = program.fit(*SMALL, "--wandb.enabled=true", "--ood.shifts=[blur, light]")
    [summary] = wandb_server.summaries.values()
    row = table(run, "shift").set_index(["shift", "detector"]).loc["light", "knn"]
    assert summary["test_shift/light/false_alarms/knn"] == pytest.approx(row["false_alarms"]) and "shift" in summary
    sections = build_workspace("me", detectors=["knn"], shifts=["light"]).sections
    [panels] = [panel_keys(section) for section in sections if "light" in section.name]
    assert {key for keys in panels.values() for key in keys} <= summary.keys()
    dfc("evaluate", run, "--ood.shifts=[blur]")
    [summary] = wandb_server.summaries.values()
    assert {key.split("/")[1] for key in summary if key.startswith("test_shift/")} == {"test", "blur"}
