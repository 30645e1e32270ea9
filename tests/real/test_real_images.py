"""Real weights on real images, at a size that CI can afford."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from dfc import Guard
from dfc.data.collection import fixed_sample
from dfc.data.readers.user_data import read_user_data
from dfc.data.sources.catalogue import DATASETS
from dfc.features.encoder import DomainEncoder
from dfc.networks import dinov2
from dfc.networks.backbone import Backbone
from dfc.networks.weights import find_weights
from dfc.prepare.steps import frozen_features, prepare
from tests.support import dfc, table

pytestmark = pytest.mark.real


def test_eurosat_the_filter_and_the_guard(real):
    import onnxruntime

    tiles, outside = real("eurosat"), real("ood")
    small = ["--data.max_images=1200", "--ood.max_images=40", "--ood.every_n_epochs=0", "--wandb.enabled=false"]
    dfc("fit", "--config=configs/eurosat.yaml", "--config=configs/quick.yaml", *small, "--run_name=r")
    run = Path("runs/r")
    fpr = table(run, "results").groupby(["ood_kind", "detector"])["fpr95"].mean()
    assert table(run, "accuracy").query("split == 'test'")["accuracy"].item() > 80
    assert fpr["out_of_domain", "df_knn"] < fpr["out_of_domain", "knn"] / 2
    assert fpr["out_of_domain", "fused"] < fpr["out_of_domain", "knn"] / 2

    guard, splits = Guard.load(run), table(run, "splits")
    files = [tiles / sample for sample in splits.query("split == 'test'")["sample"]]
    foreign = sorted(outside.glob("tin/**/*.*"))[:50]
    verdicts = pd.DataFrame(guard([*files, *foreign]))
    assert verdicts["verdict"][: len(files)].ne("known").mean() < 0.13
    assert verdicts["verdict"][len(files) :].eq("out_of_domain").mean() > 0.85

    guard.export("guard.onnx")
    images = np.stack([Image.open(file).convert("RGB") for file in [*files, *foreign]])
    kinds, *_ = onnxruntime.InferenceSession("guard.onnx").run(None, {"images": images})
    assert list(np.array(["known", "unknown_class", "out_of_domain"])[kinds]) == list(verdicts["verdict"])


def test_insure_on_pacs(real):
    real("pacs")
    small = ["--data.max_images=1500", "--data.steps_per_epoch=70", "--trainer.max_epochs=1", "--data.batch_size=12"]
    small += ["--model.average_from_step=55", "--data.target_domain=photo", "--wandb.enabled=false"]
    dfc("fit", "-c", "configs/pacs.yaml", "-c", "configs/quick.yaml", *small, "--run_name=r")
    assert table(Path("runs/r"), "accuracy").query("domain == 'photo'")["accuracy"].item() > 40  # chance is 14
    assert 0 < table(Path("runs/r"), "metrics")["val/mask_on"].dropna().iloc[-1] < 1


@pytest.mark.parametrize(("name", "table_file"), [("cards", "cards.csv"), ("butterfly", "Training_set.csv")])
def test_kaggles_own_layouts_agree_with_their_tables(real, monkeypatch, name, table_file):
    folder = real(f"layouts/{name}")
    monkeypatch.setenv("DFC_DATA", str(folder.parent))
    collection, rows = DATASETS[name].load(), pd.read_csv(folder / table_file)
    files = rows["filepaths"] if name == "cards" else "train/" + rows["filename"]
    expected = dict(zip(files, rows.filter(regex="^labels?$").squeeze(), strict=True))
    assert dict(zip(collection.images.names, collection.labels, strict=True)) == expected
    as_user = read_user_data(folder / table_file, image_root=folder if name == "cards" else folder / "train")
    assert sorted(as_user.images.digests) == sorted(collection.images.digests)


def test_a_real_medmnist_file(real):
    (file,) = real("layouts/medmnist").glob("*.npz")
    collection, arrays = read_user_data(file), np.load(file)
    tested = np.flatnonzero(collection.given_splits == "test")
    for row in fixed_sample(len(tested), 5):
        assert (np.asarray(collection.images.open(tested[row]))[..., 0] == arrays["test_images"][row]).all()
        assert collection.labels[tested[row]] == str(arrays["test_labels"][row, 0])


@pytest.mark.parametrize("size", [112, 224])
def test_dinov2_equals_the_publishers_implementation(size):
    import transformers

    ours, images = Backbone(dinov2.NAME, size, find_weights(dinov2.NAME)).eval(), torch.rand(2, 3, size, size)
    with torch.no_grad():
        theirs = transformers.Dinov2Model.from_pretrained(dinov2.NAME)((images - ours.mean) / ours.std).pooler_output
        torch.testing.assert_close(ours(images), theirs, atol=1e-4, rtol=0)


def test_photographs_of_similar_objects_are_not_taken_for_a_set_of_repeats(real):
    photographs = read_user_data(real("trash6")).sample(400)
    frozen = frozen_features(photographs, DomainEncoder.pretrained(dinov2.NAME, 112, whole=True))
    assert len(set(prepare(photographs, frozen).scenes)) > 0.8 * len(photographs.labels)
