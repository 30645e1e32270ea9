"""A guard on disk: guard.json, and the safetensors file that it names. Nothing is pickled.

The tensors are written first, under a name of their own, so replacing guard.json switches guards in one step.
"""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from dfc.data.pixels.preprocessing import Preprocessing
from dfc.errors import DfcError
from dfc.files import write_file
from dfc.guard.contents import Contents
from dfc.guard.gallery import Gallery
from dfc.guard.judge import Judge
from dfc.guard.networks import Device, Networks, choose_device
from dfc.networks.backbone import Backbone
from dfc.networks.blueprint import blueprint_of, build_from
from dfc.networks.classifier import Classifier, ForeignClassifier, as_classifier
from dfc.ood.detectors.fused import Fused
from dfc.ood.suite import make_detector
from dfc.records import is_run

FORMAT_VERSION = 1
DESCRIPTION = "guard.json"


def save(contents: Contents, folder: Path) -> None:
    networks, gallery = contents.networks, contents.gallery
    stored = {"domain": networks.domain.state_dict(), "judge": contents.judge.state_dict()}
    stored["gallery"] = {name: value for name, value in vars(gallery).items() if isinstance(value, Tensor)}
    classifier = blueprint_of(networks.classifier)
    if classifier is not None and networks.classifier is not None:
        stored["classifier"] = networks.classifier.state_dict()
    elif networks.classifier is not None:
        classifier = {"kind": "foreign", "fingerprint": _fingerprint(networks.classifier)}
        if isinstance(networks.classifier, ForeignClassifier):
            classifier |= {name: getattr(networks.classifier, name).flatten().tolist() for name in ("mean", "std")}
    tensors = {
        f"{part}.{name}": tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        for part, state in stored.items()
        for name, tensor in state.items()
    }
    content = safetensors.torch.save(tensors)
    digest = hashlib.sha256(content).hexdigest()
    description = {
        "format_version": FORMAT_VERSION,
        "tensors_sha256": digest,
        "classes": contents.classes,
        "false_alarm_rate": contents.false_alarm_rate,
        "domain_network": networks.domain.name,
        "classifier": classifier,
        "preprocessing": [asdict(view) for view in networks.views],
        "terms": dict(contents.judge.terms),
        "gallery": {"root": gallery.root, "names": gallery.names, "labels": gallery.labels},
    }
    tensor_file = _tensor_file(folder, digest)
    write_file(tensor_file, content)
    write_file(folder / DESCRIPTION, json.dumps(description, indent=1))
    for earlier in set(folder.glob("guard-????????????.safetensors")) - {tensor_file}:
        earlier.unlink()


def load(folder: Path, module: nn.Module | None = None, device: Device = None) -> Contents:
    """`folder` is a guard's, or a run's."""
    folder = folder / "guard" if is_run(folder) else folder
    if not (folder / DESCRIPTION).is_file():
        raise DfcError(f"{folder} is not a guard: it has no {DESCRIPTION}.")
    try:
        description = json.loads((folder / DESCRIPTION).read_bytes())
        if (version := description["format_version"]) > FORMAT_VERSION:
            raise DfcError(f"{folder} has format version {version}, which is newer than this dfc reads. Upgrade dfc.")
        content = _tensor_file(folder, description["tensors_sha256"]).read_bytes()
        if hashlib.sha256(content).hexdigest() != description["tensors_sha256"]:
            raise ValueError("its tensors do not match their checksum")
        with torch.random.fork_rng(devices=[]):  # building networks would use up the caller's random numbers
            contents = _build(description, safetensors.torch.load(content), module)
    except (ValueError, KeyError, TypeError, IndexError, RuntimeError, FileNotFoundError) as error:
        raise DfcError(f"The guard in {folder} is damaged ({error!r}). Copy the whole folder again.") from error
    contents.networks.to(choose_device(device, module))
    return contents


def _build(description: dict[str, Any], tensors: dict[str, Tensor], module: nn.Module | None) -> Contents:
    def state(part: str) -> dict[str, Tensor]:
        return {name.removeprefix(f"{part}."): value for name, value in tensors.items() if name.startswith(f"{part}.")}

    views = [Preprocessing(**view) for view in description["preprocessing"]]
    domain = Backbone(description["domain_network"], views[0].size)
    domain.load_state_dict(state("domain"))
    blueprint, classifier = description["classifier"], None
    if blueprint is not None and blueprint["kind"] == "foreign":
        classifier = _adopt(blueprint, module)
    elif module is not None:
        raise DfcError("This guard holds all its networks; load it without `classifier`.")
    elif blueprint is not None:
        classifier = build_from(blueprint)
        classifier.load_state_dict(state("classifier"))
    judge = Judge(Fused(description["terms"], make_detector))
    judge.load_state_dict(state("judge"))
    gallery = Gallery(**(description["gallery"] | state("gallery")))
    networks = Networks(domain, classifier, views)
    return Contents(networks, judge, description["classes"], gallery, description["false_alarm_rate"])


def _adopt(blueprint: dict[str, Any], module: nn.Module | None) -> Classifier:
    if module is None:
        raise DfcError("This guard was fitted around your own classifier: use Guard.load(path, classifier=module).")
    classifier = (
        ForeignClassifier(module, blueprint["mean"], blueprint["std"]) if "mean" in blueprint else as_classifier(module)
    )
    if _fingerprint(classifier) != blueprint["fingerprint"]:
        raise DfcError("This classifier's weights are not those that the guard was fitted around. Fit a new guard.")
    return classifier


def _fingerprint(classifier: Classifier) -> str:
    digest = hashlib.sha256()
    for tensor in classifier.state_dict().values():
        digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def _tensor_file(folder: Path, digest: str) -> Path:
    return folder / f"guard-{bytes.fromhex(digest).hex()[:12]}.safetensors"
