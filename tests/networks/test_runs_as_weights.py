"""A run or its checkpoint in the place of a model's name or weights."""

import json
from pathlib import Path

import pytest
import torch

from dfc.errors import DfcError
from dfc.networks.backbone import Backbone
from dfc.networks.blueprint import blueprint_of
from dfc.networks.classifier import LinearClassifier
from dfc.networks.weights import find_weights
from dfc.runs.weights import resolve_network

NAME, BEST = "test_resnet.r160_in1k", "run/checkpoints/best.ckpt"


def write_record(*, finished):
    keys = {"dataset": "shapes", "method": "ce_resnet", "target_domain": "", "seed": 0, "settings": "0"}
    Path("run/run.json").write_text(json.dumps({"format_version": 1, "finished": finished, **keys}))


@pytest.fixture(autouse=True)
def network(_isolated):
    network = LinearClassifier(Backbone(NAME, 32), 3).eval()
    state = {f"network.{key}": value for key, value in network.state_dict().items()}
    Path(BEST).parent.mkdir(parents=True)
    torch.save({"network": blueprint_of(network), "state_dict": state}, BEST)
    write_record(finished=True)
    return network


@pytest.mark.parametrize(
    ("name", "weights", "named"),
    [
        ("resnet50", "run", False),
        ("resnet50", BEST, False),
        ("run", None, True),
        (BEST, None, True),
        ("test_resnet", "run", True),
        (f"hf-hub:timm/{NAME}", "run", True),
        (NAME, BEST, True),
    ],
)
def test_the_runs_backbone_is_used(network, name, weights, named):
    assert resolve_network(name, weights, named=named) == (NAME, BEST)
    images = torch.rand(2, 3, 32, 32)
    assert torch.equal(Backbone(NAME, 32, find_weights(NAME, BEST)).eval()(images), network(images).features)


@pytest.mark.parametrize("weights", [None, "plain.pt", "absent.pt", "run/run.json"])
@pytest.mark.parametrize("name", ["resnet18", "microsoft/resnet-50"])
def test_names_and_files_that_are_no_runs_pass_through(network, name, weights):
    torch.save(network.state_dict(), "plain.pt")
    assert resolve_network(name, weights, named=True) == (name, weights)


def test_a_run_that_cannot_give_weights_is_refused():
    with pytest.raises(DfcError, match=f"holds a {NAME}, not a resnet18"):
        resolve_network("resnet18", "run", named=True)
    with pytest.raises(DfcError, match="brings its own weights"):
        resolve_network("run", "other.pt", named=True)
    Path(BEST).unlink()
    with pytest.raises(DfcError, match="no checkpoint"):
        resolve_network("resnet18", "run", named=False)
    write_record(finished=False)
    with pytest.raises(DfcError, match="not finished"):
        resolve_network("run", None, named=True)
