"""A guard that is fitted on 12-bit, five-band images, beside its twin on the 8-bit originals."""

import logging
from pathlib import Path

import av
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from dfc import DfcError, ExportedGuard, Guard
from tests.conftest import isolate
from tests.support import deepened, dfc, picture, save, write_classes, write_deep

MAPPING = {"bands": [4, 3, 2], "value_range": [0, 4095]}


@pytest.fixture(scope="module")
def folder(program, tmp_path_factory):
    """`plain` and `deep` each hold `fit`, `new` (with a fourth class), `site` and the saved `guard`."""
    with pytest.MonkeyPatch.context() as patch:
        isolate(patch, root := tmp_path_factory.mktemp("mapped_guards"))
        for seed, (name, classes, each) in enumerate([("fit", 3, 40), ("new", 4, 12), ("site", 3, 14)]):
            write_classes(Path("plain", name), classes, each, seed)
        write_deep(Path("plain"), Path("deep"))
        Guard.fit("plain/fit", **program.filter).save("plain/guard")
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in program.filter.items()]
        dfc("guard", "fit", "deep/fit", "--out=deep/guard", "--bands", 4, 3, 2, "--value-range", 0, 4095, *flags)
        return root


def scores(guard, images):
    return [verdict.score for verdict in guard(images)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        lambda guard, _: guard,
        lambda guard, at: guard.update(at / "new"),
        lambda guard, at: guard.calibrate(at / "site"),
    ],
    ids=["fit", "update", "calibrate"],
)
def test_a_saved_guard_scores_deep_files_and_arrays_as_its_twin_scores_the_originals(folder, change):
    for name in ("plain", "deep"):
        change(Guard.load(folder / name / "guard"), folder / name).save(name)
    plain, deep = Guard.load("plain"), Guard.load("deep")
    expected = pytest.approx(scores(plain, folder / "plain/new"), abs=1e-3)
    assert deep.classes == plain.classes and deep.calibration_images == plain.calibration_images
    assert scores(deep, folder / "deep/new") == expected
    assert scores(deep, np.stack([deepened(file) for file in sorted(folder.glob("plain/new/*/*"))])) == expected


@pytest.mark.parametrize("method", ["discover", "evaluate"])
def test_tables_of_deep_images_equal_those_of_the_originals(folder, method):
    plain, deep = (getattr(Guard.load(at / "guard"), method)(at / "new") for at in (folder / "plain", folder / "deep"))
    pd.testing.assert_frame_equal(deep.select_dtypes("number"), plain.select_dtypes("number"), atol=1e-3)


def test_the_mapping_is_asked_for_then_chosen_and_shown(folder, program, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("dfc"), "propagate", True)
    with pytest.raises(DfcError, match="--bands 4 3 2"):
        Guard.fit(folder / "deep/fit", **program.filter)
    with caplog.at_level(logging.INFO, "dfc"):
        Guard.fit(folder / "deep/fit", bands=[4, 3, 2], **program.filter)
    assert "from 0 (black) to 4095 (white), with bands 4, 3, 2 of 5" in caplog.text


def test_an_image_of_another_type_is_unreadable_with_the_reason(folder):
    photo = picture(0, np.random.default_rng(0))
    verdicts = Guard.load(folder / "deep/guard")([photo, save(Path("a.png"), photo), np.zeros((32, 32, 5), np.float32)])
    assert all(one.verdict == "unreadable" and "does not fit the pixel mapping" in one.reason for one in verdicts)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"speed": "fast"}, {"speed": "fast", "tune": True}], ids=["int8", "tuned"])
def test_a_faster_guard_and_its_export_keep_the_mapping(folder, program, options):
    guard = Guard.fit(folder / "deep/fit", **MAPPING, **options, **program.filter)
    guard.export("guard.onnx")
    files = sorted(folder.glob("plain/site/*/*"))
    expected = guard(folder / "deep/site")
    assert [one.label for one in expected] == [file.parent.name for file in files]
    for images in (folder / "deep/site", list(map(deepened, files))):
        assert scores(ExportedGuard("guard.onnx"), images) == pytest.approx([one.score for one in expected], abs=0.02)


def test_every_file_of_a_scored_folder_gets_a_row_or_is_counted(folder, capsys):
    frames = [picture(label, np.random.default_rng(label)) for label in range(3)]
    first, *rest = map(Image.fromarray, frames)
    save(Path("day/clip.gif"), first, save_all=True, append_images=rest)
    with av.open("day/shift.mkv", "w") as video:
        stream = video.add_stream("ffv1", width=32, height=32, pix_fmt="bgr0")
        for frame in [*(av.VideoFrame.from_ndarray(frame, format="rgb24") for frame in frames), None]:
            video.mux(stream.encode(frame))
    for name in ("a.xml", "b.xml", "c.nii", "broken.jpg"):
        Path("day", name).write_text("text")
    dfc("guard", "score", folder / "plain/guard", "day", "--html")
    rows = pd.read_csv("verdicts.csv", index_col="path")
    assert rows.index.tolist() == ["day/broken.jpg", "day/clip.gif", *(f"day/shift.mkv#{n}" for n in range(3))]
    assert rows["verdict"].iloc[:2].tolist() == ["unreadable"] * 2
    assert rows["score"].iloc[2:].tolist() == pytest.approx(
        scores(Guard.load(folder / "plain/guard"), frames), abs=1e-3
    )
    assert "3 file(s) in day, by type: 2 .xml, 1 .nii" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["plain", "deep"])
def test_the_speed_on_the_card_is_that_of_a_frame_which_is_scored(folder, name):
    guard, passes = Guard.load(folder / name / "guard"), []
    guard.state.encoders.roles["domain"].register_forward_hook(lambda *_: passes.append(1))
    assert "frames a second" in guard.report_card and len(passes) >= 3
