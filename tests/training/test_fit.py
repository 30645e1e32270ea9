import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
import timm
import torch
import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from dfc.callbacks import OODEvaluation
from dfc.datamodules import FolderDataModule
from dfc.models import CrossEntropyModule
from dfc.networks.backbone import Backbone
from dfc.ood.metrics import all_metrics
from dfc.ood.suite import DEFAULT_NAMES
from dfc.training import presets
from dfc.training.command import Command
from dfc.training.layering import split_flags
from tests.runs.plugins import OwnModule, SpoilThirdEpoch
from tests.studies import load_study
from tests.support import COMMAND, dfc, record, table, write_classes

KEYS = ["dataset", "method", "target_domain", "seed", "settings"]


def weights(run, name="last"):
    return torch.load(run / "checkpoints" / f"{name}.ckpt", weights_only=True)["state_dict"]


def test_a_run_folder_holds_every_documented_file(finished_run):
    splits, scores, results = (table(finished_run, name) for name in ("splits", "scores", "results"))
    assert list(results) == [
        *(*KEYS, "detector", "ood_set", "ood_kind", "n_id", "n_ood"),
        *("fpr95", "fpr95_id_positive", "auroc", "aupr_in", "aupr_out", "oscr"),
    ]
    assert {*DEFAULT_NAMES, "df98_knn", "df99.9_react"} < set(results["detector"]) == set(scores) - {"set", "sample"}
    for part in ("test", "adjacent"):
        assert list(scores["sample"][scores["set"] == part]) == list(splits["sample"][splits["split"] == part])
    assert set(scores["set"]) == {"test", "adjacent", "noise"}
    for row in results.itertuples():
        inside, outside = (scores.loc[scores["set"] == name, row.detector] for name in ("test", row.ood_set))
        assert (row.n_id, row.n_ood) == (len(inside), len(outside))
        assert row.auroc == pytest.approx(100 * all_metrics(inside, outside)["auroc"])
    assert record(finished_run)["held_out_classes"] == ["class4"]
    assert table(finished_run, "accuracy")["accuracy"].min() > 90


def test_the_checkpoint_that_is_tested_is_the_one_that_validated_best(program):
    spoil = "--trainer.callbacks+=tests.runs.plugins.SpoilThirdEpoch"
    run = program.fit("--trainer.max_epochs=3", spoil, "--ood.enabled=false")
    curve = table(run, "metrics").dropna(subset="val/accuracy").set_index("epoch")["val/accuracy"]
    assert record(run)["best_epoch"] == curve[::-1].idxmax() < 2
    assert table(run, "accuracy").query("split == 'val'")["accuracy"].item() == pytest.approx(curve.max())
    assert torch.load(run / "checkpoints/last.ckpt", weights_only=True)["epoch"] == 2


def test_weights_validated_in_mid_epoch_are_the_ones_kept(program):
    run = program.fit("--trainer.val_check_interval=0.4", "--ood.enabled=false")
    curve = table(run, "metrics").dropna(subset="val/accuracy").set_index("step")["val/accuracy"]
    assert list(curve.index) == [3, 7]
    assert torch.load(run / "checkpoints/best.ckpt")["global_step"] == curve[::-1].idxmax() + 1


def test_old_gradients_are_gone_in_the_forward_pass_unless_they_accumulate(program, monkeypatch):
    held, losses = [], CrossEntropyModule.losses

    def watching(module, batch):
        held.append(module.network.head.weight.grad is not None)
        return losses(module, batch)

    monkeypatch.setattr(CrossEntropyModule, "losses", watching)
    program.fit("--trainer.accumulate_grad_batches=3", "--ood.enabled=false")
    assert held == [False, True, True] * 3 + [False]


def test_final_results_share_the_last_validations_row(finished_run):
    metrics = table(finished_run, "metrics")
    assert list(metrics["epoch"]) == [0, 1, 2] and list(metrics["test/accuracy"].notna()) == [False, False, True]


@pytest.mark.slow
def test_mixed_precision_trains_and_leaves_the_scores_in_float32(program):
    run = program.fit("--trainer.precision=bf16-mixed", "--trainer.limit_train_batches=3")
    for precision in ("32", "bf16-mixed"):
        again = program.test(run, f"--trainer.precision={precision}")
        pd.testing.assert_frame_equal(table(again, "scores"), table(run, "scores"), check_exact=True)


def test_a_later_list_of_callbacks_keeps_evaluation_and_checkpoints(program):
    Path("own.yaml").write_text("trainer: {max_time: '00:01:00:00', callbacks: [tests.runs.plugins.FirstGradient]}")
    run = program.fit("--config=own.yaml")
    assert Path("gradient-1.pt").exists() and (run / "checkpoints/best.ckpt").exists() and len(table(run, "results"))


@pytest.mark.slow
def test_curves_share_a_row_with_validation_and_skip_the_sanity_check(program):
    metrics = table(program.fit("--trainer.num_sanity_val_steps=2", "--ood.every_n_epochs=1"), "metrics")
    (row,) = metrics.dropna(subset="val_ood/in_domain/fpr95/df_knn").to_dict("records")
    assert row["epoch"] == 0 and row["step"] > 0 and row["val/accuracy"] > 0


def test_a_log_file_shows_the_first_step_and_every_epoch(program, capsys):
    run = program.fit("--trainer.enable_progress_bar=true", "--trainer.max_epochs=2", "--ood.enabled=false")
    printed, curve = capsys.readouterr().out, table(run, "metrics").dropna(subset="val/accuracy")
    assert "Epoch 0: step 1 of 10\n" in printed and "\r" not in printed
    for epoch, accuracy in enumerate(curve["val/accuracy"]):
        assert f"Epoch {epoch}: done, val/accuracy {accuracy:.4g}" in printed


@pytest.mark.slow
def test_evaluation_does_not_change_training(program, finished_run):
    plain = program.fit("--trainer.max_epochs=3", "--ood.enabled=false")
    torch.testing.assert_close(weights(plain), weights(finished_run), rtol=0, atol=0)


@pytest.mark.slow
def test_the_saved_config_and_the_checkpoint_both_repeat_the_run(program, finished_run):
    dfc("fit", "--config", finished_run / "config.yaml", "--run_name", "again")
    for run in (Path("runs/again"), program.test(finished_run)):
        pd.testing.assert_frame_equal(table(run, "results"), table(finished_run, "results"))


@pytest.mark.slow
def test_no_image_passes_a_network_twice(program, monkeypatch, strict_guards):
    seen, forward = {"test_vit": 0, "test_resnet": 0}, Backbone.normalise

    def counting(network, images):
        seen[network.name] += len(images)
        return forward(network, images)

    first = program.fit("--ood.every_n_epochs=1")
    monkeypatch.setattr(Backbone, "normalise", counting)
    assert record(first)["filter_images_computed"] == 305 + 37 + 23
    program.test(first, "--ood.sweep_k=true")
    never_tested = (table(first, "splits")["split"] == "adjacent_val").sum()
    assert seen == {"test_vit": 0, "test_resnet": 305 + 37 + 23 - never_tested}
    other = program.fit("--seed_everything=1", "--ood.every_n_epochs=1")
    assert seen["test_vit"] == 0 and record(other)["settings"] == record(first)["settings"]


def test_validate_draws_on_no_test_image(finished_run, capsys):
    dfc("validate", "--ckpt_path", finished_run / "checkpoints/best.ckpt")
    printed = capsys.readouterr().out
    assert "val/accuracy" in printed and "val_ood/" in printed and "test" not in printed


def test_a_checkpoint_loads_in_python_without_data(finished_run):
    module = CrossEntropyModule.load_from_checkpoint(finished_run / "checkpoints/best.ckpt", map_location="cpu").eval()
    assert module.classes == record(finished_run)["classes"] and module(torch.rand(2, 3, 32, 32)).logits.shape == (2, 4)


@pytest.mark.slow
@pytest.mark.parametrize(("held_out", "has_card"), [("[class4]", False), ("[]", True)])
def test_a_study_ends_with_its_results_and_another_run_with_its_guard(program, capsys, held_out, has_card):
    run = program.fit(f"--data.held_out_classes={held_out}", "--ood.detectors=[knn]")
    assert (run / "guard").exists() and ("The run's guard" in capsys.readouterr().out) == has_card


@pytest.mark.slow
def test_supcon_has_no_logit_detectors(program, capsys):
    run = program.fit(method="supcon")
    assert set(record(run)["not_applicable"]) == {"msp", "energy", "nci", "react", "df_react"}
    assert "not applicable" in capsys.readouterr().out and "fused" in set(table(run, "results")["detector"])


@pytest.mark.slow
def test_a_users_own_detector(program):
    custom = {
        "length": {"class_path": "tests.runs.plugins.Length"},
        "vim": {"class_path": "dfc.ood.PytorchOOD", "init_args": {"name": "ViM", "options": {"d": 8}}},
    }
    run = program.fit(f"--ood.custom={json.dumps(custom)}", "--ood.detectors=[df_length, df98_vim]")
    assert set(table(run, "results")["detector"]) == {"length", "vim", "df_length", "df98_vim"}


@pytest.mark.filterwarnings("ignore")
def test_the_callback_on_a_users_own_module_and_trainer(program):
    callback = OODEvaluation(
        k=5, sets=[], folders={"noise": program.shared / "noise"}, tuning_set=None, **program.filter
    )
    data = FolderDataModule(str(program.shared / "shapes"), held_out_classes=["class4"], image_size=32, batch_size=16)
    Trainer(max_epochs=3, accelerator="cpu", callbacks=[callback], logger=False).fit(OwnModule(), datamodule=data)
    assert callback.outcome.metrics()["test/accuracy"] > 90
    assert pd.read_csv("results.csv").query("detector == 'knn' and ood_set == 'noise'")["auroc"].item() > 70


@pytest.mark.filterwarnings("ignore")
def test_on_a_users_own_trainer_the_monitored_checkpoint_is_tested(program):
    evaluation, best = OODEvaluation(enabled=False), ModelCheckpoint("best", monitor="val/accuracy", mode="max")
    callbacks = [ModelCheckpoint("latest"), best, SpoilThirdEpoch(), evaluation]
    data = FolderDataModule(str(program.shared / "shapes"), image_size=32, batch_size=16)
    module = CrossEntropyModule("test_resnet", pretrained=False, optimizer="adam", lr=0.01)
    trainer = Trainer(max_epochs=3, accelerator="cpu", callbacks=callbacks, logger=False)
    trainer.fit(module, datamodule=data)
    tested = evaluation.outcome.accuracy.query("split == 'val'")["accuracy"].item()
    assert tested == pytest.approx(best.best_model_score.item()) and tested > trainer.callback_metrics["val/accuracy"]


def test_a_missing_ood_set_is_named_before_training_and_the_run_goes_on(program, capsys):
    run = program.fit("--ood.sets=[svhn]", "--ood.max_images=11")
    errors = capsys.readouterr().err
    assert errors.index(str(Path("data/ood/svhn").absolute())) < errors.index("Run folder")
    assert set(table(run, "results").query("ood_kind == 'out_of_domain'")["n_ood"]) == {11}


def test_too_few_images_for_a_guard_still_predicts_labels(program, capsys):
    run = program.fit(f"--data.path={write_classes('few', each=20)}", "--data.held_out_classes=[]")
    assert "needs at least 19" in record(run)["guard"] and not (run / "guard").exists()
    dfc("predict", "--ckpt_path", run / "checkpoints/best.ckpt", "--images", "few/class1")
    assert pd.read_csv("predictions.csv")["label"].notna().sum() == 20


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model.pretrained=true", "--model.weights=none.pt"], "none.pt"),
        (["--ood.filter_weights=none.pt"], "none.pt"),
        (["--model.backbone=resnet51x"], "timm does not know"),
        (["--ood.k=500"], "lower --ood.k"),
        (["--ood.p=99"], "0.99"),
        (["--ood.detectors=[knnn]"], "no detector"),
        (["--data.held_out_classes=[dog]"], "Cannot hold out"),
        (["--model.optimizer=sgd", "--model.lr=1.0e+20"], "diverged"),
        (["--trainer.precision=bf16-true"], "bf16-mixed"),
        (["--trainer.precision=64"], "bf16-mixed"),
        (["--config=configs/none.yaml"], "no config file"),
    ],
)
def test_fit_refuses_bad_settings_with_a_message(program, refused, flags, message):
    assert message in refused("fit", *program.flags(*flags))


def test_a_missing_dataset_gives_its_address_and_place(program, refused):
    message = refused("fit", *program.flags(dataset="eurosat"))
    assert "EuroSAT.zip" in message and str(Path("data/eurosat").absolute()) in message


def test_missing_weights_never_fall_back(refused, monkeypatch, tmp_path):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    message = refused("fit", "--config", "configs/eurosat.yaml")
    assert "timm/resnet50.tv_in1k/resolve" in message and str(tmp_path / "hub") in message


@pytest.mark.filterwarnings("ignore:(?s).*(class_path|Jsonargparse)")
def test_checkpoints_that_cannot_be_used(finished_run, refused):
    best = finished_run / "checkpoints/best.ckpt"
    assert "model.lr: 0.3 now" in refused("test", "--ckpt_path", best, "--model.lr=0.3")
    assert "no checkpoint" in refused("fit", "--config=configs/demo.yaml", "--ckpt_path=last")
    assert "no checkpoint" in refused("test", "--ckpt_path=https://dfc.invalid/best.ckpt")  # never fetched
    assert "model.class_path" in refused("test", "--ckpt_path", best, "--model=SupConModule")
    Path("cut.ckpt").write_bytes(best.read_bytes()[:999])
    assert "damaged" in refused("test", "--ckpt_path=cut.ckpt")
    newer = torch.load(best, weights_only=True)
    newer["dfc"]["format_version"] = 2
    torch.save(newer, "newer.ckpt")
    assert "Upgrade" in refused("test", "--ckpt_path=newer.ckpt")


@pytest.mark.slow
def test_quick_fills_in_what_is_not_explicit(program):
    shutil.copy(Path(__file__).parents[2] / "configs/method/supcon.yaml", "recipe.yaml")
    flags = [flag for flag in program.flags() if not flag.startswith(("--data.batch", "--model.lr", "--model.warm"))]
    dfc("fit", flags[0], "--config=configs/quick.yaml", "--config=recipe.yaml", *flags[1:], "--run_name=quick")
    config = yaml.safe_load(Path("runs/quick/config.yaml").read_text())
    model, data = config["model"]["init_args"], config["data"]["init_args"]
    assert (model["lr"], model["warmup_epochs"], data["batch_size"]) == (1e-3, 1, 64)
    assert (model["backbone"], data["image_size"], config["trainer"]["max_epochs"]) == ("test_resnet", 32, 1)


def test_quick_follows_the_model_when_the_method_has_a_name_of_its_own(program):
    flags = [flag for flag in program.flags(method="insure") if not flag.startswith("--model.lr")]
    dfc("fit", *flags, "--quick=true", "--method=ablation", "--ood.enabled=false", "--run_name=quick")
    assert yaml.safe_load(Path("runs/quick/config.yaml").read_text())["model"]["init_args"]["lr"] == 3e-4


@pytest.mark.parametrize("flag", ["--trainer.max_epoch=2", "--data.max_im=200", "--ood.curve=9"])
def test_an_abbreviated_flag_is_refused_since_quick_would_override_it(program, flag):
    with pytest.raises(SystemExit):
        dfc("fit", *program.flags("--quick=true", flag))


@pytest.mark.slow
def test_other_out_of_domain_images_are_not_averaged_in(program):
    for seed, tuning in {1: "tuning", 2: "noise"}.items():
        shutil.rmtree("tuning", ignore_errors=True)
        shutil.copytree(program.shared / tuning, "tuning")
        own = ["--ood.folders={tuning: tuning}", "--ood.every_n_epochs=0", "--ood.detectors=[knn]"]
        program.fit(*own, f"--seed_everything={seed}")
    study = load_study([Path("runs")])
    assert sorted(study.runs["variant"]) == ["ce_resnet", "ce_resnet (other OOD images)"]
    assert "other images" in study.notes[0]


@pytest.mark.slow
def test_wandb_without_an_account_logs_offline_what_the_dashboard_shows(program, tmp_path):
    from dfc.experiments.dashboard import GROUPS, build_workspace, panel_keys

    environment = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
    environment |= {"HOME": str(tmp_path), "WANDB_ERROR_REPORTING": "false"}
    flags = program.flags("--wandb.enabled=true", "--run_name=r", "--ood.every_n_epochs=1", method="insure")
    done = subprocess.run([*COMMAND, "fit", *flags], env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0 and done.stderr.count("wandb sync") == 1, done.stderr

    (offline,) = Path("runs/r/wandb").glob("offline-run-*")
    read = [sys.executable, "-m", "wandb", "leet", "summary", "--keys=*", offline]
    logged = json.loads(subprocess.check_output(read))
    shown = {key for part in build_workspace("team").sections for keys in panel_keys(part).values() for key in keys}
    assert shown <= {*logged["history_keys"], *logged["summary"]} and set(GROUPS) <= set(logged["config"])
    assert [logged["config"][key] for key in ("dataset", "method", "seed")] == ["shapes", "insure", 0]
    assert {"results", "held_out"} <= set(logged["summary"]) and logged["state"] == "finished"
    expected = table(Path("runs/r"), "results").query("detector == 'knn' and ood_set == 'adjacent'")["auroc"].item()
    assert logged["summary"]["test_ood/in_domain/auroc/knn"] == pytest.approx(expected)


def test_a_folder_of_the_users_own_never_becomes_a_run(program, refused):
    Path("runs/mine").mkdir(parents=True)
    Path("runs/mine/config.yaml").write_text("mine: 1")
    assert "holds config.yaml" in refused("fit", *program.flags("--run_name=mine"))
    assert [(path.name, path.read_text()) for path in Path("runs/mine").iterdir()] == [("config.yaml", "mine: 1")]


def test_a_damaged_tensor_in_a_checkpoint_is_refused(finished_run, refused):
    content = bytearray((finished_run / "checkpoints/best.ckpt").read_bytes())
    content[len(content) // 2] ^= 1
    Path("flipped.ckpt").write_bytes(content)
    assert "damaged" in refused("test", "--ckpt_path=flipped.ckpt")
    assert "would do nothing" in refused(
        "test", f"--ckpt_path={finished_run}/checkpoints/best.ckpt", "--trainer.limit_test_batches=0"
    )


@pytest.mark.slow
def test_other_given_test_images_make_other_settings(program):
    files, keys = sorted((program.shared / "shapes").rglob("*.png")), set()
    for seed, tested in ((0, "00"), (1, "00"), (2, "01")):
        rows = [f"{file},{file.parent.name},{'test' if file.stem[:2] == tested else 'train'}" for file in files]
        Path("table.csv").write_text("\n".join(["file,label,split", *rows]))
        brief = ["--ood.enabled=false", "--trainer.limit_train_batches=1", f"--seed_everything={seed}"]
        keys.add((tested, record(program.fit("--data.path=table.csv", *brief))["settings"]))
    assert len(keys) == len({settings for _, settings in keys}) == 2
    (first,) = Path("runs").glob("*seed0*")  # as an earlier release wrote it, which hashed no given splits
    (first / "run.json").write_text(json.dumps(record(first) | {"data_variant": None, "started": None}))
    methods = load_study([Path("runs")]).runs.sort_values("seed")["variant"]
    assert list(methods) == ["ce_resnet"] * 2 + ["ce_resnet (other data)"]


@pytest.mark.parametrize(("saved", "chosen"), [("resnet18", "resnet18.a1_in1k"), ("test_resnet", "resnet50.tv_in1k")])
def test_quick_keeps_its_backbone_if_the_weights_fit_it_and_else_says_so(saved, chosen):
    torch.save(timm.create_model(saved).state_dict(), "weights.pt")
    flags = split_flags(["--config=configs/eurosat.yaml", "--quick=true", "--model.weights=weights.pt"])
    with mock.patch.object(presets.log, "warning") as warning:
        assert Command("fit", flags).settings().values["model.backbone"] == chosen
    assert warning.called == (saved != "resnet18")
