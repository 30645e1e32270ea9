"""What users keep, as written today. A field that is renamed or dropped here needs a new version and a migration."""

import json

import torch
from safetensors import safe_open

from tests.support import record, table

KEYS = "dataset method target_domain seed settings"
MAHALANOBIS = ("centre", "whitening", "class_means")
SURPRISE = ("knots", "levels", "tail_scale")
GEOMETRY = "centre spread damping landmarks landmark_lengths damped_landmarks class_means"


def test_the_run_folder(finished_run):
    assert record(finished_run)["format_version"] == 1
    fields = f"{KEYS} finished command classes held_out_classes ood_sets not_applicable detectors wandb_id versions"
    assert set(fields.split()) <= record(finished_run).keys()
    columns = {
        "splits": "sample label split scene flag",
        "accuracy": f"{KEYS} domain split n accuracy calibration_error",
        "per_class": f"{KEYS} domain split label n recall precision",
        "collapse": f"{KEYS} features reader bits error n effective_rank",
        "results": f"{KEYS} detector ood_set ood_kind n_id n_ood fpr95 fpr95_id_positive auroc aupr_in aupr_out oscr",
        "held_out": f"{KEYS} detector label n_id n_ood fpr95 fpr95_id_positive auroc aupr_in aupr_out oscr",
    }
    assert {name: " ".join(table(finished_run, name)) for name in columns} == columns


def test_the_stored_features(finished_run):
    sets = {file.stem for file in (finished_run / "features").iterdir()}
    assert sets == {"train", "val", "calibration", "test", "adjacent", "noise", "tuning"}
    with safe_open(finished_run / "features/test.safetensors", "pt") as file:
        assert set(file.keys()) == {"features", "logits", "domain", "layers", ".listing", ".head.weight", ".head.bias"}
        about = json.loads(file.metadata()["dfc"])["about"]
    assert about["format_version"] == 1 and about["origin"].keys() == {"request", "filter", "encoders", "offers"}


def test_the_checkpoint(finished_run):
    checkpoint = torch.load(finished_run / "checkpoints/best.ckpt", weights_only=True)
    assert checkpoint["dfc"]["format_version"] == 1
    assert {"config", "splits_fingerprint"} <= checkpoint["dfc"].keys()
    assert checkpoint["classes"] == ["class0", "class1", "class2", "class3"]
    assert checkpoint["network"] == {"kind": "linear", "backbone": "test_resnet", "size": 32, "options": {"classes": 4}}
    own = {name for name in checkpoint["state_dict"] if not name.startswith("network.backbone.model.")}
    assert own == {f"network.{name}" for name in ("backbone.mean", "backbone.std", "head.weight", "head.bias")}


def test_the_guard(finished_run):
    description = json.loads((finished_run / "guard/guard.json").read_text())
    assert description.pop("format_version") == 4
    fields = "tensors_sha256 classes false_alarm_rate encoders terms gallery forecast checksum"
    fields += " fitted_classes per_class groups_scenes is_tuned uncovered fixed_alarms junk_shares blank_rule"
    fields += " tolerates site"
    assert description.keys() == set(fields.split())
    view = description["encoders"]["domain"]["preprocessing"]
    assert view.keys() == {"size", "fit", "crop_fraction", "interpolation", "draft_side"}
    with safe_open(finished_run / f"guard/guard-{description['tensors_sha256'][:12]}.safetensors", "pt") as file:
        names = set(file.keys())
    assert {name.split(".")[0] for name in names} == {
        "domain",
        "classifier",
        "scorer",
        "gallery",
        "forecast",
        "learnt",
        "calibration",
    }
    spaces = ("domain", "layers", "features", "logits")
    assert named("learnt.", names) == {"labels", "scenes", "is_tuned_on"}
    packed = {f"{space}.{name}" for space in spaces for name in ("centre", "scale", "values")}
    assert named("calibration.", names) == {"labels", *packed}
    assert description["gallery"].keys() == {"digests", "labels"}
    assert description["forecast"].keys() == {"names", "alone"}
    assert named("forecast.", names) == {"classes", "is_known", "is_right", "is_foreign", "p_values"}
    layered = named("scorer.fused.part_modules.0.detector.", names)
    assert layered == {
        *("decays", "weights", "usual_distance"),
        *(f"geometry.{name}" for name in GEOMETRY.split()),
        *(f"surprises.{term}.{name}" for term in range(4) for name in SURPRISE),
    }
    detectors = {f"{place}.detector.{name}" for place in ("fused.part_modules.0", "rejects") for name in layered}
    assert detectors <= named("scorer.", names)
    assert named("scorer.", names) - detectors == {
        *("damping.centre", "damping.reading", "damping.removing", "rejects.examples"),
        *(f"rejects.{scale}.{name}" for scale in ("of_leads", "of_scores") for name in SURPRISE),
        *("calibration", "vote_weights", "foreign_remoteness", "allowances.factors", "allowances.limits"),
        *(f"class_ranks.{name}" for name in ("classes", "counts", "is_promised", "labels", "scores")),
        *("class_ranks.takes_any_label", "class_ranks.takes_foreign"),
        *(f"fused.part_modules.1.{name}" for name in MAHALANOBIS),
        *(f"fused.surprises.{term}.{name}" for term in range(3) for name in SURPRISE),
    }


def named(prefix, names):
    return {name.removeprefix(prefix) for name in names if name.startswith(prefix)}
