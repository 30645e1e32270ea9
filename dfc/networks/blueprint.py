"""A network's architecture as plain values, for checkpoints and guards. The kinds are part of both formats."""

from typing import Any

from dfc.networks.backbone import Backbone
from dfc.networks.classifier import BackboneClassifier, ContrastiveEncoder, LinearClassifier
from dfc.networks.insure import InsureNetwork
from dfc.networks.student import StudentNetwork

_KINDS: dict[str, type[BackboneClassifier]] = {
    "linear": LinearClassifier,
    "contrastive": ContrastiveEncoder,
    "insure": InsureNetwork,
    "student": StudentNetwork,
}


def blueprint_of(network: object) -> dict[str, Any] | None:
    """None for a network that is not this package's."""
    for kind, network_class in _KINDS.items():
        if type(network) is network_class:
            backbone = network.backbone
            plan = {"kind": kind, "backbone": backbone.name, "size": backbone.image_size, "options": network.options}
            return plan if backbone.architecture is None else plan | {"architecture": backbone.architecture}
    return None


def build_from(blueprint: dict[str, Any]) -> BackboneClassifier:
    """With random parameters, for a state dict to overwrite."""
    backbone = Backbone(blueprint["backbone"], blueprint["size"], architecture=blueprint.get("architecture"))
    return _KINDS[blueprint["kind"]](backbone, **blueprint["options"])
