"""A guard's encoders as plain values and tensors, and back."""

import importlib
import json
import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dfc.data.pixels.preprocessing import Preprocessing
from dfc.errors import DfcError
from dfc.features.encoder import ClassifierEncoder, DomainEncoder, Encoder, Encoders, weights_digest
from dfc.features.int8 import Int8Encoder, Int8Network
from dfc.networks.backbone import Backbone
from dfc.networks.blueprint import blueprint_of, build_from
from dfc.networks.classifier import Classifier, ForeignClassifier, as_classifier
from dfc.runs.imports import refuse_foreign_imports

log = logging.getLogger(__name__)

States = dict[str, dict[str, Any]]  # tensors, by role or part


def describe_encoders(encoders: Encoders, model_config: dict[str, Any] | None) -> tuple[dict[str, Any], States]:
    """By role, what builds each network and its state. A user's own is stored only if `model_config` builds it."""
    described, states = {}, {}
    for role, encoder in encoders.roles.items():
        network = encoder.network
        if isinstance(network, Backbone):
            blueprint: dict[str, Any] = {"name": network.name, "architecture": network.architecture}
        elif isinstance(network, Int8Network):
            blueprint = {"kind": "int8", "name": network.name, "blocks": network.blocks}
        else:
            blueprint = blueprint_of(network) or _describe_own(network, model_config)
        described[role] = {"network": _without_folder(blueprint), "preprocessing": encoder.preprocessing.as_dict()}
        if blueprint.get("kind") != "foreign" or "recipe" in blueprint:
            states[role] = network.state_dict()
    return described, states


def build_encoders(
    described: dict[str, Any], states: States, module: nn.Module | None, allow: Collection[str]
) -> Encoders:
    """For a guard of a user's own network, `module` is that network, or `allow` names the classes that build it."""
    domain = _frozen(described["domain"], states["domain"])
    blueprint = described.get("classifier", {}).get("network")
    if blueprint is not None and blueprint["kind"] == "foreign":
        if module is None and "recipe" in blueprint:
            advice = 'add --allow {0}, or in Python give Guard.load `allow=["{0}"]` or your module as `classifier`'
            refuse_foreign_imports(blueprint["recipe"], allow, "This guard", advice)
        classifier = _adopt(blueprint, module, states.get("classifier", {}))
    elif module is not None:
        raise DfcError("This guard holds all its networks; load it without `classifier`.")
    elif blueprint is None:
        return Encoders(domain=domain)
    else:
        classifier = build_from(blueprint)
        classifier.load_state_dict(states["classifier"])
    view = Preprocessing(**described["classifier"]["preprocessing"])
    return Encoders(domain=domain, classifier=ClassifierEncoder(classifier, view))


def _without_folder(blueprint: dict[str, Any]) -> dict[str, Any]:
    """A model's folder is only its name here, since its architecture and weights are stored too."""
    name = blueprint.get("name") or blueprint.get("backbone", "")
    if len(Path(name).parts) < 2 or not Path(name).expanduser().is_dir():
        return blueprint
    return json.loads(json.dumps(blueprint).replace(json.dumps(name), json.dumps(f"./{Path(name).name}")))


def _frozen(described: dict[str, Any], state: dict[str, Tensor]) -> Encoder:
    view, blueprint = Preprocessing(**described["preprocessing"]), described["network"]
    if blueprint.get("kind") == "int8":
        return Int8Encoder(Int8Network.from_state(state, blueprint["name"], blueprint["blocks"]), view)
    backbone = Backbone(blueprint["name"], view.size, architecture=blueprint["architecture"])
    backbone.load_state_dict(state)
    return DomainEncoder(backbone, view)


def _describe_own(network: nn.Module, model_config: dict[str, Any] | None) -> dict[str, Any]:
    blueprint: dict[str, Any] = {"kind": "foreign", "fingerprint": weights_digest(network)}
    if isinstance(network, ForeignClassifier):
        blueprint |= {name: getattr(network, name).flatten().tolist() for name in ("mean", "std")}
        blueprint["is_as_in_version_1"] = network.is_as_in_version_1
    if model_config is not None:
        try:
            with torch.random.fork_rng(devices=[]):
                _adopt(blueprint | {"recipe": model_config}, None, network.state_dict())
            return blueprint | {"recipe": model_config}
        except Exception as error:  # whatever the user's constructor raises
            log.warning(f"The guard cannot build your module again ({error}); use Guard.load(path, classifier=module).")
    return blueprint


def _adopt(blueprint: dict[str, Any], module: nn.Module | None, state: dict[str, Tensor]) -> Classifier:
    if module is None and "recipe" not in blueprint:
        raise DfcError("This guard was fitted around your own classifier: use Guard.load(path, classifier=module).")
    own = _build_module(blueprint["recipe"]) if module is None else module
    classifier = (
        ForeignClassifier(own, blueprint["mean"], blueprint["std"]) if "mean" in blueprint else as_classifier(own)
    )
    if isinstance(classifier, ForeignClassifier):
        classifier.is_as_in_version_1 = blueprint.get("is_as_in_version_1", True)
    if module is None:
        classifier.load_state_dict(state)
    if weights_digest(classifier) != blueprint["fingerprint"]:
        raise DfcError("This classifier's weights are not those that the guard was fitted around. Fit a new guard.")
    return classifier


def _build_module(model_config: dict[str, Any]) -> nn.Module:
    from jsonargparse import ArgumentError, ArgumentParser

    # Only such a guard loads Lightning, as its module's own file would. No class of another kind is ever built.
    base = importlib.import_module("lightning.pytorch").LightningModule
    parser = ArgumentParser(exit_on_error=False)
    parser.add_subclass_arguments(base, "module", fail_untyped=False)
    config = {key: value for key, value in model_config.items() if key != "checkpoint"}
    try:
        module = parser.instantiate(parser.parse_object({"module": config})).module
    except (ArgumentError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise DfcError(
            f"This guard needs your class {model_config['class_path']} on the PYTHONPATH: {cause}"
        ) from error
    if "checkpoint" in model_config:  # a ClassifierModule builds its network from this
        module.on_load_checkpoint(model_config["checkpoint"])
    return module
