"""Guards in int8, and exported guards without torch."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import timm
import torch
from PIL import Image

from dfc import DfcError, ExportedGuard, Guard
from tests.conftest import isolate
from tests.support import approx_scores, dfc, picture, save, write_classes

pytestmark = pytest.mark.slow
CHECKOUT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def fast(program, shared, tmp_path_factory):
    """A folder with `guard`, `guard.onnx`, and `images` that it has not seen: of every size, kind and fault."""
    folder, random = tmp_path_factory.mktemp("fast"), np.random.default_rng(0)
    with pytest.MonkeyPatch.context() as patch:
        isolate(patch, folder)
        options = [f"--{name.replace('_', '-')}={value}" for name, value in program.filter.items()]
        dfc("guard", "fit", shared / "shapes", "--out=guard", "--speed=fast", "--false-alarm-rate=0.2", *options)
        dfc("guard", "export", "guard")
    images = write_classes(folder / "images", classes=6, each=5, seed=7)
    large = Image.fromarray(picture(1, random)).resize((517, 403))
    turned = Image.Exif()
    turned[0x0112] = 6
    save(images / "large.jpg", large, exif=turned)
    save(images / "=large.png", large.convert("RGBA"))
    save(images / "deep.tif", picture(2, random)[..., 0].astype(np.uint16) * 257)
    (images / "broken.jpg").write_bytes(b"no picture")
    return folder


def assert_same_verdicts(one, other):
    columns = ["path", "verdict", "label", "p_value"]
    pd.testing.assert_frame_equal(one[columns], other[columns])
    np.testing.assert_allclose(one["confidence"], other["confidence"], atol=1e-4)


def test_a_fast_guard_keeps_its_rate_and_shows_its_speed(fast):
    guard = Guard.load(fast / "guard")
    verdicts = pd.DataFrame(guard(write_classes("fresh", classes=5, each=60, seed=3)))
    assert 0.08 < verdicts["verdict"].ne("known").mean() < 0.35
    assert (verdicts["label"] == [Path(path).parent.name for path in verdicts["path"]]).mean() > 0.9
    assert "camera frames a second" in guard.report_card and "32 px, 3 blocks, int8" in guard.report_card


def test_its_features_are_near_those_of_the_first_half_of_the_network(fast, program, shared):
    model = timm.create_model("test_vit", num_classes=0, img_size=32).eval()
    exact = Guard.fit(shared / "shapes", **program.filter)
    backbone = exact.state.encoders.roles["domain"].network
    model.load_state_dict(backbone.model.state_dict())
    model.blocks = model.blocks[:3]
    images = torch.randint(0, 256, (8, 3, 32, 32), generator=torch.Generator().manual_seed(0)) / 255
    found = Guard.load(fast / "guard").state.encoders.roles["domain"](images)["domain"]
    expected = model(backbone.normalise(images)).detach()
    assert 0 < (found - expected).norm() < 0.1 * expected.norm()


def test_an_images_score_does_not_depend_on_its_batch(fast):
    guard, session = Guard.load(fast / "guard"), onnxruntime.InferenceSession(fast / "guard.onnx")
    random = np.random.default_rng(1)
    images = np.stack([*(picture(label, random) for label in range(5)), np.full((32, 32, 3), 255, np.uint8)])
    alone = [guard(image).score for image in images]
    assert [verdict.score for verdict in guard(images)] == approx_scores(alone)
    together, *singly = (session.run(["score"], {"images": batch})[0] for batch in (images, *images[:, None]))
    assert together == approx_scores(np.concatenate(singly))
    np.testing.assert_allclose(together, alone, rtol=0.2, atol=0.2)  # the graph's own resizing rounds otherwise


def test_no_pair_of_products_can_overflow_16_bits(fast):
    """As they would on a CPU without VNNI."""
    (loop,) = (node for node in onnx.load(fast / "guard.onnx").graph.node if node.op_type == "Scan")
    stored = map(onnx.numpy_helper.to_array, onnx.helper.get_node_attr_value(loop, "body").initializer)
    largest = max(np.abs(values.astype(int)).max() for values in stored if values.dtype == np.int8)
    assert 2**14 < 2 * 255 * largest < 2**15


def test_a_fast_guard_learns_and_shows_its_alarms(fast, shared):
    write_classes("more", classes=6, each=8, seed=9)
    dfc("guard", "update", fast / "guard", "more", "--out=taught")
    assert Guard.load("taught")(picture(5, np.random.default_rng(2))).label == "class5"
    dfc("guard", "score", fast / "guard", fast / "images", "--html", f"--training-images={shared / 'shapes'}")
    assert "Where it is unusual" in Path("verdicts.html").read_text()


def test_an_exported_guard_gives_the_same_verdicts_and_imports_little(fast):
    dfc("guard", "score", fast / "guard", fast / "images", "--out=whole.csv")
    script = f"""
import sys
from dfc.cli.main import main
assert main(["guard", "score", {str(fast / "guard.onnx")!r}, {str(fast / "images")!r}]) == 0
print(sorted({{"torch", "scipy", "pandas", "tqdm", "onnx", "platformdirs", "filelock"}} & set(sys.modules)))"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "34 images" in printed and "broken.jpg: not in an image format" in printed and printed.endswith("[]\n")
    assert_same_verdicts(verdicts := pd.read_csv("verdicts.csv"), pd.read_csv("whole.csv"))
    assert verdicts["verdict"].nunique() >= 3


@pytest.mark.parametrize("kind", ["trained", "balanced", "flat"])
def test_every_kind_of_guard_is_scored_alike_when_exported(kind, fast, finished_run, program, shared):
    guard = Guard.load(finished_run, device="cpu")
    if kind != "trained":
        images = shared / "shapes" / ("class0" if kind == "flat" else "")
        speed = "balanced" if kind == "balanced" else "exact"
        guard = Guard.fit(images, whole_images=kind == "balanced", speed=speed, false_alarm_rate=0.2, **program.filter)
    options = {}
    if kind == "balanced":  # with rejects, and with about half of the accepted images unsure
        guard = guard.update(reject=sorted((shared / "noise").iterdir())[:5])
        confidences = sorted(one.confidence for one in guard(fast / "images") if not one.is_alarm)
        options["min_confidence"] = np.mean(confidences[len(confidences) // 2 :][:2])
    guard.export("guard.onnx", **options)
    exported = pd.DataFrame(ExportedGuard("guard.onnx")(fast / "images"))
    expected = pd.DataFrame(guard(fast / "images", **options))
    assert ("unsure" in set(expected["verdict"])) == bool(options)
    pd.testing.assert_frame_equal(exported, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.real
def test_the_runtime_installs_by_itself(fast):
    subprocess.run([sys.executable, "-m", "venv", "small"], check=True)
    subprocess.run(["small/bin/pip", "install", "--no-compile", CHECKOUT / "runtime"], check=True)

    def run(*arguments):
        return subprocess.run(["small/bin/dfc", *arguments], env={}, capture_output=True, text=True)

    assert run("guard", "score", fast / "guard.onnx", fast / "images").returncode == 0
    dfc("guard", "score", fast / "guard", fast / "images", "--out=whole.csv")
    assert_same_verdicts(pd.read_csv("verdicts.csv"), pd.read_csv("whole.csv"))
    for command in (["guard", "score", fast / "guard", fast / "images"], ["fit"], ["data", "audit", fast / "images"]):
        refusal = run(*command)
        assert refusal.returncode == 1 and "Install all of dfc" in refusal.stderr and "Traceback" not in refusal.stderr


@pytest.mark.skipif(shutil.which("valgrind") is None, reason="valgrind plays the older CPU")
def test_a_cpu_without_avx512_or_vnni_gives_the_same_verdicts(fast):
    command = [sys.executable, "-m", "dfc", "guard", "score", fast / "guard.onnx", fast / "images"]
    subprocess.run(["valgrind", "--quiet", "--tool=none", *command, "--out=older.csv"], check=True)
    subprocess.run(command, check=True)
    older, here = pd.read_csv("older.csv"), pd.read_csv("verdicts.csv")
    assert older["label"].equals(here["label"]) and (older["p_value"] - here["p_value"]).abs().mean() < 0.03


def test_what_is_no_exported_guard_is_refused(fast, refused):
    content = bytearray((fast / "guard.onnx").read_bytes())
    Path("short.onnx").write_bytes(content[: len(content) // 2])
    model = onnx.load(fast / "guard.onnx")
    weights = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data)).raw_data
    content[content.index(weights) + 5] ^= 1
    Path("flipped.onnx").write_bytes(content)
    described = {entry.key: entry.value for entry in model.metadata_props}
    assert json.loads(described["format_version"]) == 3
    assert (
        " ".join(described)
        == "verdicts classes false_alarm_rate views format_version min_confidence blank_rule lowest_rate sha256"
    )
    del model.metadata_props[:]
    onnx.save(model, "other.onnx")
    for name, cause in {"short": "cannot open it", "flipped": "damaged", "other": "some other ONNX model"}.items():
        assert cause in refused("guard", "score", f"{name}.onnx", fast / "images")
    for flag in ("--html", "--false-alarm-rate=0.3", "--device=cuda"):
        assert "needs the guard's folder" in refused("guard", "score", fast / "guard.onnx", fast / "images", flag)
    assert not Path("verdicts.csv").exists()


def test_an_export_replaces_only_an_export(fast, refused):
    shutil.copytree(fast / "guard", "guard")
    Path("settings.yaml").write_text("false_alarm_rate: 0.1\n")
    for file in (Path("settings.yaml"), Path("guard/guard.json")):
        before = file.read_bytes()
        assert "not replaced" in refused("guard", "export", "guard", "--out", file) and file.read_bytes() == before
    shutil.copy(fast / "guard.onnx", "guard.onnx")
    dfc("guard", "export", "guard", "--false-alarm-rate=0.3")
    assert pickle.loads(pickle.dumps(ExportedGuard("guard.onnx"))).false_alarm_rate == 0.3
    assert "needs a guard's folder" in refused("guard", "evaluate", "guard.onnx")
    shutil.copy("guard.onnx", "guard/guard.json")
    assert len(refused("guard", "evaluate", "guard")) < 500


def test_a_speed_that_cannot_be_had_is_refused(fast, shared, monkeypatch, refused):
    with pytest.raises(DfcError, match="Did you mean fast"):
        Guard.fit(shared / "shapes", speed="faster")
    torch.save(timm.create_model("test_resnet").state_dict(), "resnet.pt")
    with pytest.raises(DfcError, match="need a timm ViT"):
        Guard.fit(shared / "shapes", speed="fast", filter_model="test_resnet", filter_weights="resnet.pt")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "pip install 'onnxruntime'" in refused("guard", "score", fast / "guard", fast / "images")
    monkeypatch.setattr("dfc.common.extras.RequirementCache", lambda package: package != "onnxscript")
    assert "pip install 'onnxscript'" in refused("guard", "fit", shared / "shapes", "--out=g", "--speed=balanced")
