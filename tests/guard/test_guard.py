import html
import json
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from dfc import DfcError, Guard
from tests.support import approx_scores, dfc, picture, save, table, write_classes


@pytest.fixture
def fit(program):
    options = [f"--{name.replace('_', '-')}={value}" for name, value in program.filter.items()]
    return lambda images, *more: ["guard", "fit", images, "--out=guard", "--device=cpu", *options, *more]


def score(guard, *arguments):
    dfc("guard", "score", guard, *arguments, "--device=cpu")
    return pd.read_csv("verdicts.csv")


@pytest.mark.slow
def test_a_runs_guard_gives_the_scores_of_its_table(program, shared, strict_guards):
    finished_run = program.fit()
    scores, guard = table(finished_run, "scores"), Guard.load(finished_run / "guard", device="cpu")
    paths = [shared / ("noise" if row.set == "noise" else "shapes") / row.sample for row in scores.itertuples()]
    assert [verdict.score for verdict in guard(paths)] == approx_scores(scores["layered_fused"].tolist())
    assert guard.calibration_images == (table(finished_run, "splits")["split"] == "calibration").sum()


@pytest.mark.parametrize("method", ["ce_resnet", "supcon", "insure"])
@pytest.mark.slow
def test_predict_uses_the_guard(program, method):
    learnable = ["--model.freeze_batch_norm=false", "--data.augmentation=flip_crop"]  # colour tells the class
    run = program.fit("--trainer.max_epochs=4", *learnable, method=method)
    dfc("predict", "--ckpt_path", run / "checkpoints/best.ckpt")
    tested = pd.read_csv("predictions.csv")
    assert list(tested["path"]) == list(table(run, "splits").query("split == 'test'")["sample"])
    assert (tested["label"] == tested["path"].str[:6]).mean() > 0.7
    dfc("predict", "--ckpt_path", run / "checkpoints/best.ckpt", "--images", program.shared / "noise")
    assert (pd.read_csv("predictions.csv")["verdict"] == "out_of_domain").mean() > 0.9


@pytest.mark.slow
def test_class_folders_give_labels_and_a_flat_folder_a_filter(fit, shared):
    dfc(*fit(write_classes("known", each=60)))
    verdicts = score("guard", write_classes("fresh", each=20, seed=9), shared / "noise")
    assert list(verdicts) == ["path", "verdict", "label", "confidence", "p_value", "score"]
    assert (verdicts["label"][:60] == [f"class{number // 20}" for number in range(60)]).all()
    assert (verdicts["verdict"][60:] == "out_of_domain").all()
    assert ((verdicts["verdict"] != "known") == (verdicts["p_value"] <= 0.05)).all()

    dfc(*fit("known/class0", "--overwrite", "--false-alarm-rate=0.1"))
    verdicts = score("guard", "fresh/class2")
    assert (verdicts["verdict"] == "out_of_domain").all() and verdicts["label"].isna().all()
    assert len(list(Path("guard").iterdir())) == 2


@pytest.mark.slow
def test_calibrating_on_a_new_site_restores_the_promise(fit, capsys):
    dfc(*fit(write_classes("known", each=60)))
    write_classes("site", each=100, seed=1, tint=25)
    write_classes("later", each=100, seed=2, tint=25)
    assert (score("guard", "later")["verdict"] != "known").mean() > 0.5
    assert ": more than chance explains" in capsys.readouterr().out
    dfc("guard", "calibrate", "guard", "site", "--out=site_guard", "--device=cpu")
    for rate in (0.05, 0.3):
        alarms = score("site_guard", "later", f"--false-alarm-rate={rate}")["verdict"] != "known"
        assert alarms.mean() == pytest.approx(rate, abs=3 * np.sqrt(2 * rate * (1 - rate) / 170))  # 119 calibrate
        assert "no more than chance explains" in capsys.readouterr().out


def test_paths_images_and_arrays_agree_and_saving_changes_nothing(program):
    guard = Guard.fit(write_classes("known", each=40), device="cpu", **program.filter)
    guard.save("guard")
    path = save(Path("new.png"), picture(1, np.random.default_rng(5)))
    pixels, loaded = np.asarray(Image.open(path)), Guard.load("guard", device="cpu")
    assert loaded(path) == guard("new.png") and guard(path).label == "class1"
    others = [loaded(Image.open(path)), loaded(pixels), *loaded(pixels[None]), loaded(pixels.astype(np.uint16) * 257)]
    assert {verdict.score for verdict in others} == {guard(path).score}


def test_an_endless_stream_is_read_only_a_little_ahead(finished_run):
    supply = iter([np.zeros((8, 8), np.uint8)] * 100_000)
    next(Guard.load(finished_run).stream(supply))
    assert len(list(supply)) > 99_000


def test_names_stay_text_and_unreadable_files_get_a_row(fit, shared, monkeypatch):
    nasty = "<img src=x onerror=alert(1)>"
    dfc(*fit(write_classes("known", each=50, names=["=1+1", nasty])))
    shutil.copy(shared / "noise/000.png", "@SUM(A1).png")
    shutil.copy(shared / "noise/001.png", f"{nasty}.png")
    Path("empty.jpg").touch()
    files = ["@SUM(A1).png", f"{nasty}.png", "empty.jpg", "known/=1+1/000.png"]
    verdicts = score("guard", *files, "--html")
    assert list(verdicts["verdict"]) == ["out_of_domain", "out_of_domain", "unreadable", "known"]
    assert (verdicts["path"][0], verdicts["label"][3]) == ("'@SUM(A1).png", "'=1+1")
    page = Path("verdicts.html").read_text()
    assert nasty not in page and html.escape(nasty) in page and page.count("data:image/jpeg") == 2 + 2 * 4


@pytest.mark.slow
@pytest.mark.parametrize(("options", "pictures"), [([], 1), (["--thumbnails"], 5)])
def test_a_guard_carries_training_pixels_only_on_request(fit, shared, options, pictures):
    dfc(*fit(write_classes("known", each=40), *options))
    shutil.move("known", "moved")
    score("guard", shared / "noise/000.png", "--html")
    assert Path("verdicts.html").read_text().count("data:image/jpeg") == pictures
    score("guard", shared / "noise/000.png", "--html", "--training-images=moved")
    assert Path("verdicts.html").read_text().count("data:image/jpeg") == 5


def test_a_users_own_classifier(program):
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(3, 8, 5), torch.nn.BatchNorm2d(8), torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten()]
    module = torch.nn.Sequential(*layers, torch.nn.Linear(32, 3))
    images = {"images": write_classes("known"), "unseen": write_classes("unseen", each=20, seed=1)}
    options = {"classes": ["class2", "class0", "class1"], "image_size": 32, "mean": [0.5] * 3, "std": [0.25] * 3}
    Guard.fit(**images, classifier=module, **options, **program.filter).save("guard")
    assert module.training

    pixels = picture(0, np.random.default_rng(3))
    confidence, label = module.eval()((torch.tensor(pixels).permute(2, 0, 1)[None] / 255 - 0.5) * 4).softmax(1).max(1)
    verdict = Guard.load("guard", classifier=module)(pixels)
    assert (verdict.label, verdict.confidence) == (options["classes"][label], pytest.approx(confidence.item()))
    with pytest.raises(DfcError, match="classifier=module"):
        Guard.load("guard")
    module[0].bias.data += 1
    with pytest.raises(DfcError, match="not those"):
        Guard.load("guard", classifier=module)


def test_threads_share_a_guard(program, shared):
    layers = [torch.nn.BatchNorm2d(3), torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten(), torch.nn.Linear(12, 3)]
    module = torch.nn.Sequential(*layers)  # left in training mode
    guard = Guard.fit(
        write_classes("known", each=40), classifier=module, image_size=32, images_are_unseen=True, **program.filter
    )
    files = sorted((shared / "noise").iterdir())[:12]
    alone = list(map(guard, files))
    module.register_forward_pre_hook(lambda *_: time.sleep(0.01))  # so that the passes overlap
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(guard, files)) == alone
    assert module.training and not layers[0].running_mean.any()


def test_unseen_images_need_labels_only_without_a_classifier(program):
    module = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten(), torch.nn.Linear(12, 3))
    known, flat = write_classes("known"), write_classes("unseen", classes=1, each=40, seed=1) / "class0"
    guard = Guard.fit(known, unseen=flat, classifier=module, image_size=32, **program.filter)
    assert (guard.classes, guard.calibration_images) == (["class0", "class1", "class2"], 20)
    with pytest.raises(DfcError, match="unseen images need labels"):
        Guard.fit(known, unseen=flat, **program.filter)
    with pytest.raises(DfcError, match="training images have no labels"):
        Guard.fit(known / "class0", unseen=flat, classifier=module, **program.filter)


def test_requests_that_cannot_be_met(fit, refused, finished_run, shared):
    assert "at least 19 calibration images from different scenes, so 48 scenes or more" in refused(
        *fit(write_classes("few"))
    )
    noise = ["guard", "score", finished_run, shared / "noise"]
    assert "at least 999" in refused(*noise, "--false-alarm-rate=0.001")
    assert "between 0 and 1" in refused(*noise, "--false-alarm-rate=5")
    assert "cannot be used" in refused(*noise, "--device=abacus")
    assert "does not exist" in refused(*noise, "nowhere")
    assert "at least 19" in refused("guard", "calibrate", finished_run, "few/class0", "--out=site")
    assert "--overwrite" in refused("guard", "calibrate", finished_run, "few", "--out", finished_run / "guard")
    assert not Path("verdicts.csv").exists()


@pytest.mark.parametrize(
    ("pattern", "change", "message"),
    [
        ("*.safetensors", lambda content: content[:-1] + bytes([content[-1] ^ 1]), "damaged"),
        ("*.json", lambda content: content[:99], "damaged"),
        ("*.json", lambda content: json.dumps(json.loads(content) | {"format_version": 5}).encode(), "Upgrade"),
        ("*.json", lambda content: content.replace(b"class0", b"class1", 1), "damaged"),
    ],
)
def test_damaged_and_newer_guards(finished_run, pattern, change, message):
    (file,) = Path(shutil.copytree(finished_run / "guard", "guard")).glob(pattern)
    file.write_bytes(change(file.read_bytes()))
    with pytest.raises(DfcError, match=message):
        Guard.load("guard")


@pytest.mark.slow
def test_scoring_needs_no_lightning_no_wandb_and_no_network(finished_run, shared):
    script = f"""
import socket, sys
socket.socket.connect = None
import dfc
print(dfc.Guard.load({str(finished_run)!r})({str(shared / "noise/000.png")!r}).verdict)
print(sorted({{"lightning", "wandb"}} & set(sys.modules)))"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["out_of_domain", "[]"]


@pytest.mark.parametrize("kind", ["trained", "frozen", "per class"])
@pytest.mark.slow
def test_the_onnx_graph_gives_the_same_verdicts(kind, finished_run, fit, shared):
    import onnxruntime

    folder = finished_run
    if kind != "trained":
        dfc(*fit(shared / "shapes", *(["--per-class", "--false-alarm-rate=0.2"] if kind == "per class" else [])))
        folder = "guard"
    dfc("guard", "export", folder, "--false-alarm-rate=0.2")
    session, guard = onnxruntime.InferenceSession("guard.onnx"), Guard.load(folder, device="cpu")
    names = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    seen, fresh = set(), write_classes("fresh", classes=5, each=20, seed=7)  # a calibration image ties with itself
    batches = [(fresh.glob("*/00*"), (32, 32)), (fresh.glob("*/01*"), (91, 57)), (shared.glob("noise/*"), (20, 27))]
    for files, size in batches:
        images = np.stack([Image.open(file).resize(size) for file in sorted(files)])
        kinds, labels, confidences, _, scores = session.run(None, {"images": images})
        expected = pd.DataFrame(guard(images, false_alarm_rate=0.2))
        np.testing.assert_allclose(scores, expected["score"], rtol=0.05, atol=0.05)
        np.testing.assert_allclose(confidences, expected["confidence"], atol=0.01)
        assert [names["classes"][label] for label in labels] == list(expected["label"])
        # The graph's resizing rounds a few pixels differently, which can move an image past the next calibration score.
        differing = expected[[names["verdicts"][kind] for kind in kinds] != expected["verdict"]]
        assert len(differing) <= 1 and ((differing["p_value"] - 0.2).abs() <= 2 / guard.calibration_images).all()
        seen |= set(kinds)
    assert len(seen) > 1
