import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy

from dfc import Run
from dfc.datamodules import DomainFolderDataModule
from dfc.models import CrossEntropyModule
from tests.support import record, table

TERMS = {"class", "domain", "bottleneck", "class_sufficiency", "domain_sufficiency", "purification", "sparsity"}


@pytest.fixture
def fit(program):
    return lambda *flags, method=None: program.fit(
        "--data.batch_size=4", *flags, dataset="domain_folder", method=method
    )


@pytest.fixture
def data(shared):
    options = {"image_size": 32, "batch_size": 4, "steps_per_epoch": 6}
    return DomainFolderDataModule(str(shared / "domains"), target_domain="fog", **options)


def test_each_batch_has_every_source_and_no_target(data):
    for batch in data.train_dataloader():
        assert list(data.domains[batch.indices]) == ["day"] * 4 + ["dusk"] * 4 + ["night"] * 4
        assert batch.domains.tolist() == [0] * 4 + [1] * 4 + [2] * 4
        assert set(data.splits.parts[batch.indices]) == {"train"}


@pytest.mark.filterwarnings("ignore")
def test_the_checkpoint_holds_the_plain_mean_and_batch_norm_stays_frozen(data):
    history = []

    class Watch(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            history.append(module.network.head.weight.detach().clone())

    options = {"backbone": "test_resnet", "pretrained": False, "lr": 0.05, "freeze_batch_norm": True}
    trainer = Trainer(max_epochs=2, accelerator="cpu", callbacks=[Watch()], logger=False, enable_progress_bar=False)
    trainer.fit(CrossEntropyModule(average_from_step=5, **options), datamodule=data)
    saved = torch.load(trainer.checkpoint_callback.best_model_path, weights_only=True)["state_dict"]
    torch.testing.assert_close(saved["network.head.weight"], torch.stack(history[3:]).mean(dim=0))
    assert not torch.allclose(saved["network.head.weight"], history[-1])
    assert not saved["network.backbone.model.bn1.running_mean"].any()


@pytest.mark.filterwarnings("ignore")
def test_the_average_is_kept_on_the_training_device(data):
    """Lightning copies the module before it is moved there, so every step would cross to the host."""
    trainer = Trainer(strategy=SingleDeviceStrategy("meta"), accelerator="cpu", logger=False)
    trainer.state.fn = "fit"
    module = CrossEntropyModule("test_resnet", pretrained=False, average_from_step=1)
    module.build_for(data)
    module.trainer, trainer.datamodule = trainer, data
    (averaging,) = module.configure_callbacks()
    averaging.setup(trainer, module, "fit")
    assert all(parameter.is_meta for parameter in averaging._average_model.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("method", ["erm", "erm_sma", "insure"])
def test_the_weights_that_are_tested_are_those_validated(fit, program, method):
    averaging = [] if method == "erm" else ["--model.average_from_step=2"]
    run = fit(
        "--data.target_domain=Fog", "--trainer.max_epochs=-1", "--trainer.max_steps=14", *averaging, method=method
    )
    accuracy, curve = table(run, "accuracy"), table(run, "metrics")["val/accuracy"].dropna()
    assert list(accuracy["domain"] + " " + accuracy["split"]) == ["day val", "dusk val", "night val", "fog test"]
    assert len(curve) == 5 and accuracy["accuracy"][:3].mean() == pytest.approx(curve.max())
    assert table(program.test(run), "accuracy").equals(accuracy)


@pytest.mark.slow
def test_the_checkpoint_holds_the_learnt_mask_and_is_tested_with_either_kind(fit, program):
    flags = ["--data.target_domain=fog", "--data.held_out_classes=[class3]", "--ood.save_guard=false"]
    run = fit(
        *flags,
        "--model.average_from_step=1",
        "--model.sparsity_weight=0",
        "--model.initial_mask_logit=0.1",
        method="insure",
    )
    checkpoint = torch.load(run / "checkpoints/best.ckpt", weights_only=True)
    tested, live = checkpoint["state_dict"], checkpoint["current_model_state"]
    logits = tested["network.mask.logits"]
    assert logits.equal(live["network.mask.logits"]) and 0 < (logits >= 0).sum() < len(logits)
    assert not tested["network.class_head.weight"].equal(live["network.class_head.weight"])

    soft = program.test(run, "--model.inference_mask=soft")
    for folder, mask in ((run, logits >= 0), (soft, logits.sigmoid())):
        target = Run(folder).features("target")
        torch.testing.assert_close(target.features, mask * target.space("z"))
    assert record(soft)["settings"] != record(run)["settings"]


def test_the_mask_can_be_averaged_as_it_once_was(fit):
    run = fit("--data.target_domain=fog", "--model.average_from_step=1", "--model.average_mask=true")
    checkpoint = torch.load(run / "checkpoints/best.ckpt", weights_only=True)
    tested, live = (checkpoint[key]["network.mask.logits"] for key in ("state_dict", "current_model_state"))
    assert tested.mean() > live.mean()


def test_a_mask_that_has_emptied_is_reported(fit, capsys):
    fit("--data.target_domain=fog", "--model.sparsity_weight=1000")
    assert "every unit off" in capsys.readouterr().err


@pytest.mark.parametrize(("device", "is_channels_last"), [("cpu", True), ("mps", False)])
def test_apples_gpus_train_in_the_usual_memory_format(data, device, is_channels_last):
    module = CrossEntropyModule("test_resnet", pretrained=False)
    module.build_for(data)
    module.trainer = Trainer(strategy=SingleDeviceStrategy(device), accelerator="cpu", logger=False)
    module.trainer.datamodule = data
    module.configure_model()
    backbone = module.network.backbone
    for tensor in (next(backbone.parameters()), backbone.normalise(torch.rand(2, 3, 32, 32))):
        assert tensor.is_contiguous() != is_channels_last


def test_a_single_source_has_no_domain_head_and_three_targets(fit):
    run = fit("--data.source_domains=day")
    assert list(table(run, "accuracy").query("split == 'test'")["domain"]) == ["dusk", "fog", "night"]
    logged = {name.removeprefix("train/loss_") for name in table(run, "metrics")}
    assert TERMS - logged == {"domain", "domain_sufficiency"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "variant",
    [
        *("training_mask=soft", "inference_mask=soft", "purification_head=domain", "purification_space=logits"),
        *(f"{term}_weight=0" for term in sorted(TERMS - {"class"})),
    ],
)
def test_each_variant_changes_the_run(fit, variant):
    flags = ["--data.target_domain=fog", "--model.initial_mask_logit=0.1", "--model.bottleneck_weight=0.01"]
    plain, changed = (table(fit(*flags, *more), "metrics") for more in ([], [f"--model.{variant}"]))
    assert {f"train/loss_{term}" for term in TERMS} | {"train/mask_on"} < set(changed)
    assert np.isfinite(changed["train/loss"]).all() and not plain.equals(changed)


@pytest.mark.slow
def test_held_out_classes_bring_ood_evaluation_on_source_images(fit):
    run = fit("--data.target_domain=fog", "--data.held_out_classes=[class3]", "--ood.detectors+=mahalanobis@z_prime")
    scores, splits = table(run, "scores"), table(run, "splits").set_index("sample")["split"]
    assert {"knn", "knn@z", "knn@z_prime", "mahalanobis@z_prime", "fused"} < set(scores)
    inside = scores.query("set == 'test'")["sample"]
    assert set(splits[inside]) == {"test"} and not inside.str.startswith("fog").any()
    assert "z_prime" in set(table(run, "collapse")["features"]) and record(run)["target_domain"] == "fog"


@pytest.mark.parametrize("flags", [[], ["--data.target_domain=rain"]])
def test_the_domains_are_listed_when_the_target_is_wrong(program, refused, flags):
    assert "['day', 'dusk', 'fog', 'night']" in refused("fit", *program.flags(*flags, dataset="domain_folder"))
