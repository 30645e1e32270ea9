"""What layering and plain YAML readers would get wrong in the shipped configs."""

import inspect
import re
from pathlib import Path

import pytest
import yaml

import dfc.models
from dfc.runs.configs import flatten

CONFIGS = Path(__file__).parents[1] / "configs"
NOT_TRAINED = CONFIGS / "method/external.yaml"
OF_THE_MACHINE = {"channels_last", "compile"}
OF_THE_DATASET = {"backbone", "weights"}


@pytest.mark.parametrize("file", sorted(set(CONFIGS.glob("method/*.yaml")) - {NOT_TRAINED}), ids=lambda file: file.stem)
def test_a_method_states_every_argument_so_that_none_is_inherited(file):
    config = yaml.safe_load(file.read_text())
    module = getattr(dfc.models, config["model"]["class_path"].rpartition(".")[2])
    shared = inspect.signature(dfc.models.CrossEntropyModule).parameters.keys()
    assert shared - OF_THE_MACHINE - OF_THE_DATASET <= config["recipe"]["model"].keys()
    module(**config["recipe"]["model"])


def test_no_number_is_read_as_text():
    values = [value for file in CONFIGS.rglob("*.yaml") for value in flatten(yaml.safe_load(file.read_text())).values()]
    assert 5e-5 in values
    assert not [value for value in values if isinstance(value, str) and re.fullmatch(r"[\d.]+e[-+]?\d+", value)]
