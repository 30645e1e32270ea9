"""Guards whose network is tuned first."""

from pathlib import Path

import numpy as np
import pytest
import torch

from dfc import DfcError, ExportedGuard, Guard
from dfc.features.encoder import DomainEncoder
from dfc.models import LoraModule
from dfc.runs.settings import shipped_values
from dfc.training import tuning
from tests.support import dfc, write_classes


@pytest.fixture(autouse=True)
def _few_steps(monkeypatch, request):
    if "recipe" not in request.node.name:
        monkeypatch.setattr(tuning, "STEPS", 12)


def weights_of(guard):
    return guard.state.encoders.roles["domain"].network.state_dict()


def forecast_of(guard):
    return guard.evaluate().query("kind == 'unknown' and rate >= 0.05")["alarms"].tolist()


def test_tuning_uses_the_recipe_of_the_shipped_method():
    shipped = shipped_values("method/lora")
    used = {f"model.{name}": value for name, value in LoraModule().hparams.items()}
    used |= {"trainer.max_steps": tuning.STEPS, "data.batch_size": tuning.BATCH_SIZE}
    used |= {"data.augmentation": tuning.AUGMENTATION, "model.patch_dropout": tuning.PATCH_DROPOUT}
    assert shipped.keys() - used.keys() == {
        "method",
        "model.class_path",
        "data.image_size",
        "trainer.max_epochs",
        "ood.detectors",
    }
    assert all(used.get(name, value) == value for name, value in shipped.items())


@pytest.mark.slow
def test_a_tuned_guard_is_one_plain_network_that_never_trained_on_its_calibration(program, monkeypatch, capsys):
    known, trained_on, losses = write_classes("known", classes=4, each=60), set(), LoraModule.losses

    def noting(module, batch):
        trained_on.update(module.trainer.datamodule.splits.collection.images.names[batch.indices])
        return losses(module, batch)

    monkeypatch.setattr(LoraModule, "losses", noting)
    options = [f"--{name.replace('_', '-')}={value}" for name, value in program.filter.items()]
    random_state = torch.get_rng_state()
    dfc("guard", "fit", known, "--out=guard", "--tune", "--device=cpu", *options)
    assert "Before tuning it was about" in capsys.readouterr().out and torch.equal(random_state, torch.get_rng_state())
    tuned, frozen = Guard.load("guard", device="cpu"), Guard.fit(known, device="cpu", tolerate="none", **program.filter)
    assert weights_of(tuned).keys() == weights_of(frozen).keys()
    changed = {name for name, value in weights_of(tuned).items() if not value.equal(weights_of(frozen)[name])}
    assert changed and all(name.endswith(("qkv.weight", "proj.weight", "fc1.weight", "fc2.weight")) for name in changed)

    calibrating = np.sort(tuned.state.scorer.calibration.numpy())
    scores = np.array([verdict.score for verdict in tuned([known / name for name in trained_on])])
    assert len(trained_on) == tuned.state.learnt.is_tuned_on.sum() > 140
    assert len(trained_on) + len(calibrating) < 240 and np.abs(scores[:, None] - calibrating[calibrating > 0]).min() > 0
    assert np.mean([verdict.is_alarm for verdict in tuned(write_classes("later", classes=4, each=50, seed=1))]) < 0.15

    taught = tuned.update(write_classes("more", classes=5, each=25, seed=2))
    assert forecast_of(tuned) == forecast_of(frozen) == forecast_of(taught)
    assert {verdict.label for verdict in taught(write_classes("new", classes=5, seed=3) / "class4")} == {"class4"}
    assert sorted(path.name for path in Path().iterdir()) == ["cache", "guard", "known", "later", "more", "new"]


def test_the_frozen_network_is_kept_if_tuning_does_harm(program, monkeypatch, caplog):
    def ruined(frozen, *_):
        network = tuning.copy.deepcopy(frozen.network)
        network.model.patch_embed.register_forward_hook(lambda _, __, patches: torch.randn_like(patches))
        return network

    monkeypatch.setattr(tuning, "tune_backbone", ruined)
    known = write_classes("known", each=60)
    kept, frozen = (Guard.fit(known, tune=tune, **program.filter) for tune in (True, False))
    assert "Tuning did harm" in caplog.text and kept(known) == frozen(known)


@pytest.mark.parametrize(("speed", "size"), [("exact", 168), ("balanced", 168), ("fast", 112)])
def test_the_default_image_size_is_the_speeds_but_at_most_168(shared, monkeypatch, speed, size):
    def stop(name, image_size, *_, **__):
        raise InterruptedError(image_size)

    monkeypatch.setattr(DomainEncoder, "pretrained", stop)
    with pytest.raises(InterruptedError, match=str(size)):
        Guard.fit(shared / "shapes", tune=True, speed=speed)


def test_what_cannot_be_tuned_is_refused(program, shared):
    with pytest.raises(DfcError, match="needs two or more"):
        Guard.fit(shared / "shapes/class0", tune=True, false_alarm_rate=0.2, **program.filter)
    with pytest.raises(DfcError, match="leave out `classifier` and `unseen`"):
        Guard.fit(shared / "shapes", tune=True, unseen=shared / "noise", **program.filter)


def test_a_run_as_the_filter_needs_images_that_it_never_trained_on(finished_run, shared):
    options = {"filter_model": str(finished_run), "filter_image_size": 32, "group_near_duplicates": False}
    with pytest.raises(DfcError, match="--images-are-unseen"):
        Guard.fit(shared / "shapes", **options)
    guard = Guard.fit(shared / "shapes", unseen=write_classes("unseen", classes=5, seed=8), **options)
    assert guard.calibration_images == 30 and "trained on these classes" in guard.report_card


@pytest.mark.slow
def test_a_tuned_fast_guard_is_exported(program, shared):
    guard = Guard.fit(shared / "shapes", tune=True, speed="fast", **program.filter)
    guard.export("guard.onnx")
    later = write_classes("later", classes=6, each=5, seed=1)
    assert guard.state.is_tuned and "3 blocks, int8" in guard.report_card
    exported, own = ([(v.verdict, v.label) for v in one(later)] for one in (ExportedGuard("guard.onnx"), guard))
    assert exported == own
