"""A network's architecture as plain values, for checkpoints and guards. The kinds are part of both formats."""

from typing import Any

from dfc.networks.backbone import Backbone
from dfc.networks.classifier import BackboneClassifier, ContrastiveEncoder, LinearClassifier
from dfc.networks.insure import InsureNetwork
from dfc.networks.lora import LoraNetwork
from dfc.networks.student import StudentNetwork

_KINDS: dict[str, type[BackboneClassifier]] = {
    "linear": LinearClassifier,
    "contrastive": ContrastiveEncoder,
    "insure": InsureNetwork,
    "student": StudentNetwork,
    "lora": LoraNetwork,
}


def blueprint_of(network: object) -> dict[str, Any] | None:
    """None for a network that `build_from` cannot build, since a user's code did."""
    for kind, network_class in _KINDS.items():
        if type(network) is network_class and not network.is_custom:
            return {"kind": kind, **describe_backbone(network.backbone), "options": network.options}
    return None


def describe_backbone(backbone: Backbone) -> dict[str, Any]:
    """The part of a blueprint that `backbone_from` reads."""
    plan = {"backbone": backbone.name, "size": backbone.image_size}
    return plan if backbone.architecture is None else plan | {"architecture": backbone.architecture}


def backbone_from(blueprint: dict[str, Any]) -> Backbone:
    """With random parameters."""
    return Backbone(blueprint["backbone"], blueprint["size"], architecture=blueprint.get("architecture"))


def build_from(blueprint: dict[str, Any]) -> BackboneClassifier:
    """With random parameters, for a state dict to overwrite."""
    return _KINDS[blueprint["kind"]](backbone_from(blueprint), **blueprint["options"])
