"""Teacher-guided training, its score and the effective rank, against NumPy and scikit-learn."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge
from sklearn.preprocessing import normalize
from torch import nn

from dfc import DfcError, Guard, Run
from dfc.models import TeacherGuidedModule
from dfc.ood.class_residual import ClassResidual
from dfc.ood.collapse import effective_rank
from dfc.ood.detectors.disagreement import Disagreement
from dfc.ood.features import Features
from tests.conftest import isolate
from tests.support import dfc, record, table


def residual_of(features, train, labels):
    """By a ridge regression on the class means, rather than the paper's regularised inverse."""
    train, labels = np.asarray(train, dtype=float), np.asarray(labels)
    means = np.stack([train[labels == label].mean(axis=0) for label in np.unique(labels)]) - train.mean(axis=0)
    centred = np.asarray(features) - train.mean(axis=0)
    return centred - Ridge(1e-4, fit_intercept=False, solver="svd").fit(means.T, centred.T).predict(means.T).T


def cosines(first, second):
    first, second = np.asarray(first), np.asarray(second)
    return (first * second).sum(axis=1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)


def rank_of(features):
    return np.exp(stats.entropy(PCA().fit(np.asarray(features, dtype=float)).explained_variance_))


@pytest.fixture(scope="module")
def taught(program, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        isolate(patch, tmp_path_factory.mktemp("taught"))
        flags = ["--trainer.max_epochs=6", "--ood.every_n_epochs=6", "--ood.detectors=[knn, disagreement]"]
        flags.append("--data.group_near_duplicates=false")
        return program.fit(*flags, "--model.teacher_weight=3", "--data.augmentation=none", method="tgt")


def test_the_target_is_what_the_class_means_do_not_span():
    torch.manual_seed(0)
    labels = torch.tensor([0] * 50 + [1] * 9 + [3] * 21)
    features = 5 + torch.randn(80, 12) + 3 * torch.randn(4, 12)[labels]
    residual = ClassResidual()
    residual.fit(features, labels)
    np.testing.assert_allclose(residual(features), residual_of(features, features, labels), atol=1e-3)


def test_the_loss_compares_each_image_with_its_own_target(taught, program):
    still = ["--model.lr=1e-12", "--model.final_lr=0", "--model.freeze_batch_norm=true", "--data.augmentation=none"]
    run = program.fit(*still, "--ood.enabled=false", method="tgt")
    teachers, guesses = Run(taught).features("train"), Run(run).features("train").space("student")
    targets = residual_of(normalize(teachers.space("domain")), normalize(teachers.space("domain")), teachers.labels)
    logged = 1 - table(run, "metrics")["train/loss_teacher"].dropna().item()
    assert logged == pytest.approx(cosines(guesses, targets).mean(), abs=2e-5)
    assert logged != pytest.approx(cosines(guesses, targets[::-1]).mean(), abs=2e-5)


def test_the_student_learns_from_its_teacher(taught):
    curves = table(taught, "metrics").dropna(subset="train/loss")
    assert curves["train/loss_teacher"].iloc[-1] < curves["train/loss_teacher"].iloc[0] - 0.05
    weighted = curves["train/loss_class"] + 3 * curves["train/loss_teacher"]
    np.testing.assert_allclose(curves["train/loss"], weighted, rtol=1e-4)


@pytest.mark.slow
def test_the_teacher_shares_the_filters_cache(program, passes, strict_guards):
    run = program.fit("--ood.every_n_epochs=0", method="tgt")
    assert passes["test_vit"] == len(table(run, "splits")) + 37 + 23  # and the two out-of-domain folders


def test_the_score_is_the_students_loss(taught):
    train, noise = (Run(taught).features(name) for name in ("train", "noise"))
    targets = residual_of(normalize(noise.space("domain")), normalize(train.space("domain")), train.labels)
    scores = table(taught, "scores").query("set == 'noise'")["disagreement"]
    np.testing.assert_allclose(scores, 1 - cosines(noise.space("student"), targets), atol=0.01)


def test_the_checkpoint_and_the_guard_need_no_teacher(taught, shared):
    module = TeacherGuidedModule.load_from_checkpoint(taught / "checkpoints/best.ckpt", teacher_weights="gone")
    assert module(torch.rand(2, 3, 32, 32)).logits.shape == (2, 4)
    assert Guard.load(taught)(shared / "shapes/class1/000.png").label == "class1"


@pytest.mark.parametrize("is_unit", [False, True])
def test_the_score_scales_the_teachers_features_as_the_students_training_did(is_unit):
    torch.manual_seed(0)
    teachers, labels = (1 + torch.randn(60, 8)) * (1 + 5 * torch.rand(60, 1)), torch.arange(60) % 2
    taught_on = normalize(teachers) if is_unit else teachers
    guesses = residual_of(taught_on, taught_on, labels)
    guesses = torch.tensor(normalize(guesses) if is_unit else guesses).float()
    train, detector = Features(teachers, None, teachers, labels, variants={"student": guesses}), Disagreement()
    detector.fit(train, train)
    assert detector(train).abs().max() < 1e-3


@pytest.mark.slow
def test_a_run_from_before_the_layer_norm_loads_and_trains_on_as_it_began(program, taught):
    flags = ["--model.normalise_features=false", "--ood.enabled=false", "--trainer.limit_train_batches=1"]
    run = program.fit(*flags, method="tgt")
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("    normalise_features: false\n", ""))
    for file in run.glob("checkpoints/*.ckpt"):
        checkpoint = torch.load(file)
        del checkpoint["hyper_parameters"]["normalise_features"], checkpoint["network"]["options"]["normalised"]
        del checkpoint["source_domains"]
        checkpoint["dfc"]["config"] = config.read_text()
        torch.save(checkpoint, file)
    dfc("fit", "--resume", run, "--trainer.max_epochs=2")

    def layers(checkpoint):
        return [type(layer) for layer in TeacherGuidedModule.load_from_checkpoint(checkpoint).network.teacher_head]

    torch.save(checkpoint, "old.ckpt")
    assert layers("old.ckpt") == layers(run / "checkpoints/last.ckpt") == [nn.Linear, nn.ReLU, nn.Linear]
    assert nn.LayerNorm in layers(taught / "checkpoints/last.ckpt")


def test_another_methods_run_lists_the_score_as_not_applicable(run):
    dfc("evaluate", run, "--ood.detectors=[disagreement]")
    assert record(run)["not_applicable"] == ["disagreement"]


def test_a_filter_that_is_not_the_teacher_is_noticed(caplog):
    torch.manual_seed(0)

    def train(width):
        spaces = {"domain_features": torch.randn(400, width), "variants": {"student": torch.randn(400, 16)}}
        return Features(torch.randn(400, 4), labels=torch.arange(400) % 2, **spaces)

    with pytest.raises(DfcError, match="teacher had 16 features, and the filter has 8"):
        Disagreement().fit(train(8), train(8))
    Disagreement().fit(train(16), train(16))
    assert "is not its teacher" in caplog.text


def test_a_datamodule_of_the_users_own_is_refused_before_training(program, refused, shared):
    flags = [flag for flag in program.flags(method="tgt") if not flag.startswith(("--config", "--data"))]
    own = ["--model=TeacherGuidedModule", "--data=tests.runs.own.Folders", f"--data.root={shared / 'shapes'}"]
    assert "configs/folder.yaml" in refused("fit", *own, *flags)


def test_the_teachers_weights_are_found_from_any_folder_or_missed_by_name(program, refused, shared):
    flags = program.flags("--model.teacher_weights=teacher.safetensors", "--ood.enabled=false", method="tgt")
    assert "--model.teacher_weights" in refused("fit", *flags)
    shutil.copy(shared / "filter.safetensors", "teacher.safetensors")
    dfc("fit", *flags, "--trainer.limit_train_batches=1", "--run_name=mine")
    assert str(Path("teacher.safetensors").absolute()) in Path("runs/mine/config.yaml").read_text()


@pytest.mark.parametrize("shape", [(200, 10), (10, 200)])
def test_the_effective_rank_is_that_of_the_principal_components(shape):
    torch.manual_seed(0)
    features = 3 + torch.randn(shape) * torch.rand(shape[1])
    assert effective_rank(features) == pytest.approx(rank_of(features))
    assert effective_rank(torch.eye(5).repeat(3, 1)) == pytest.approx(4) and effective_rank(torch.ones(shape)) == 0


def test_the_meter_logs_the_rank_of_the_training_features(taught):
    stored = table(taught, "collapse").groupby("features")["effective_rank"].first()
    assert stored["classifier"] == pytest.approx(rank_of(Run(taught).features("train").features))
    logged = table(taught, "metrics").ffill().iloc[-1]
    assert logged["test_collapse/classifier/effective_rank"] == pytest.approx(stored["classifier"])
    assert logged["collapse/untrained/effective_rank"] == pytest.approx(stored["untrained"])
