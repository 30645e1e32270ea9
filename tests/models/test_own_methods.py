"""A user's subclass of ClassifierModule, from training to every way of loading it again."""

import inspect
import re
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from dfc import DfcError, Guard, Run
from dfc.models import ClassifierModule, CrossEntropyModule, SupConModule
from dfc.runs.imports import imports_in, refuse_foreign_imports
from tests.conftest import isolate
from tests.runs import own_methods
from tests.support import SCORE_TOLERANCE, dfc, record, table

OWN = "--model=tests.runs.own_methods."


def images_of(run, shared):
    files = [shared / "shapes" / name for name in Run(run).features("test").samples]
    return files, torch.from_numpy(np.stack([np.asarray(Image.open(file)) for file in files])).permute(0, 3, 1, 2) / 255


@pytest.fixture(scope="module")
def cosine(program, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        isolate(patch, tmp_path_factory.mktemp("cosine"))
        patch.setattr("dfc.guard.from_run.TOLERANCES", ())  # so that its guard scores as `layered_fused` does
        return program.fit(f"{OWN}Cosine", "--trainer.max_epochs=3")


def test_the_manual_shows_the_methods_that_are_tested():
    page = (Path(__file__).parents[2] / "docs/methods.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, flags=re.DOTALL)
    for name in ("LogitNorm", "CosineNetwork", "Cosine"):
        assert any(inspect.getsource(getattr(own_methods, name)) in block for block in blocks)


@pytest.mark.slow
def test_a_new_loss_trains_by_its_own_argument_and_its_guard_needs_no_code(program, shared):
    run = program.fit(f"{OWN}LogitNorm", "--model.temperature=1000", "--ood.detectors=[knn]")
    assert table(run, "metrics")["train/loss"].dropna().iloc[-1] == pytest.approx(np.log(4), abs=2e-3)
    assert own_methods.LogitNorm.load_from_checkpoint(run / "checkpoints/best.ckpt").hparams.temperature == 1000
    assert "own_methods" not in (run / "guard/guard.json").read_text()
    assert Guard.load(run)(shared / "shapes/class1/000.png").label == "class1"


@pytest.mark.slow
def test_a_new_network_gives_the_same_scores_from_its_checkpoint(cosine, program, shared):
    assert table(cosine, "accuracy")["accuracy"].min() > 80
    module = own_methods.Cosine.load_from_checkpoint(cosine / "checkpoints/best.ckpt").eval()
    logits = module(images_of(cosine, shared)[1]).logits
    torch.testing.assert_close(logits, Run(cosine).features("test").logits, atol=1e-3, rtol=1e-3)
    as_trained = partial(
        pd.testing.assert_frame_equal, table(cosine, "scores"), rtol=SCORE_TOLERANCE, atol=SCORE_TOLERANCE
    )
    as_trained(table(program.test(cosine, f"{OWN}Cosine"), "scores"))
    copy = Path(shutil.copytree(cosine, "copy", ignore=shutil.ignore_patterns("features")))
    dfc("evaluate", copy)
    as_trained(table(copy, "scores"))


def test_a_new_networks_guard_scores_as_its_table_does(cosine, shared):
    module = own_methods.Cosine.load_from_checkpoint(cosine / "checkpoints/best.ckpt")
    scores = [verdict.score for verdict in Guard.load(cosine, classifier=module)(images_of(cosine, shared)[0])]
    np.testing.assert_allclose(scores, table(cosine, "scores").query("set == 'test'")["layered_fused"], atol=0.02)


def test_detectors_use_a_head_only_if_it_makes_the_logits(cosine, program):
    assert {"react", "nci"} <= set(record(cosine)["not_applicable"]) and "energy" in table(cosine, "scores")
    run = program.fit(f"{OWN}TwoSpaces", "--ood.detectors=[knn, react]", "--ood.save_guard=false")
    assert {"react", "knn@pooled"} <= set(table(run, "scores"))


@pytest.mark.slow
def test_a_layer_swapped_in_dfcs_own_network_is_there_after_loading(program, shared):
    run = program.fit(f"{OWN}SwappedHead", "--ood.detectors=[knn]")
    module = own_methods.SwappedHead.load_from_checkpoint(run / "checkpoints/best.ckpt").eval()
    logits = module(images_of(run, shared)[1]).logits
    torch.testing.assert_close(logits, Run(run).features("test").logits, atol=1e-3, rtol=1e-3)
    with pytest.raises(DfcError, match="built by SwappedHead"):
        CrossEntropyModule.load_from_checkpoint(run / "checkpoints/best.ckpt")
    with pytest.raises(DfcError):  # rather than score with a plain linear head
        Guard.load(run)


@pytest.mark.slow
def test_a_new_network_resumes_to_the_weights_of_an_unbroken_run(program, refused, monkeypatch):
    flags = [f"{OWN}Cosine", "--trainer.callbacks+=tests.runs.plugins.Break", "--trainer.max_epochs=2"]
    flags += ["--ood.enabled=false", "--trainer.limit_train_batches=3"]
    monkeypatch.setenv("BREAK_AT", "epoch 1")
    refused("fit", *program.flags(*flags, "--run_name=r"))
    monkeypatch.delenv("BREAK_AT")
    dfc("fit", "--resume=runs/r")
    states = [torch.load(Path(run, "checkpoints/last.ckpt"))["state_dict"] for run in ("runs/r", program.fit(*flags))]
    torch.testing.assert_close(*states, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("method", "cause"),
    [
        ("SwappedTooLate", "network.head was changed after build_network"),
        ("BareNetwork", "must return a dfc.models.BackboneClassifier"),
        ("BareLogits", "must return Encoding"),
        ("BareLoss", "must return a dictionary"),
    ],
)
def test_a_mistake_in_a_method_is_named_before_it_trains(program, refused, method, cause):
    assert cause in refused("fit", *program.flags(f"{OWN}{method}", "--ood.enabled=false"))


@pytest.fixture
def plugin(monkeypatch):
    """A module that has not been imported, with a function that Lightning could call to build a module."""
    Path("plugin.py").write_text("class Loss: pass\ndef build(kind, arguments): return kind(**arguments)\n")
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    sys.modules.pop("plugin", None)


@pytest.mark.parametrize(
    "stored",
    [
        {"_instantiator": "plugin.build"},
        {"_instantiator": "lightning.pytorch.cli.instantiate_module", "_class_path": "plugin.Loss"},
        {"_instantiator": "lightning.pytorch.cli.instantiate_module", "loss": {"class_path": "plugin.Loss"}},
    ],
)
def test_a_checkpoints_hyperparameters_import_nothing_unasked(finished_run, plugin, stored):
    checkpoint = torch.load(finished_run / "checkpoints/best.ckpt")
    checkpoint["hyper_parameters"] |= stored
    torch.save(checkpoint, "shared.ckpt")
    with pytest.raises(DfcError, match=r'allow=\["plugin\.'):
        CrossEntropyModule.load_from_checkpoint("shared.ckpt")
    assert "plugin" not in sys.modules


@pytest.mark.filterwarnings("ignore")
def test_a_checkpoint_from_a_users_lightning_cli_loads_its_own_or_an_allowed_class(finished_run):
    checkpoint = torch.load(finished_run / "checkpoints/best.ckpt")
    checkpoint["hyper_parameters"]["_instantiator"] = "lightning.pytorch.cli.instantiate_module"
    checkpoint["hyper_parameters"]["_class_path"] = "tests.runs.own_methods.LogitNorm"
    torch.save(checkpoint, "shared.ckpt")
    with Path("shared.ckpt").open("rb") as file:
        named = own_methods.LogitNorm.load_from_checkpoint(file)
    allowed = ClassifierModule.load_from_checkpoint("shared.ckpt", allow=["tests.runs"])
    for module in (named, allowed):
        torch.testing.assert_close(dict(module.state_dict()), dict(checkpoint["state_dict"]))


def test_every_spelling_of_a_class_in_a_config_is_found_and_other_text_is_not(plugin):
    config = {
        "model": {"class_path": "absent.Net", "init_args": {"backbone": "resnet50.tv_in1k", "file": "/a/plugin.csv"}},
        "callbacks": ["plugin.Loss", "{class_path: plugin.build}", {"class_path": f"{SupConModule.__module__}.X"}],
    }
    assert imports_in(config) == ["absent.Net", "plugin.Loss", "plugin.build", "dfc.models.supcon.X"]
    refuse_foreign_imports([config, "torch.optim.SGD"], ["absent.Net", "plugin"], "the file", "allow {}")
    with pytest.raises(DfcError, match=r"names plugin\.build, torch\.os\.getcwd,"):
        refuse_foreign_imports([config, "torch.os.getcwd"], ["absent", "plugin.Loss", "plug"], "the file", "allow {}")
    assert "plugin" not in sys.modules


class Takes:
    def __init__(self, file: str | None = None, untyped="", loss: type | None = None):
        pass


def test_a_files_name_is_not_taken_for_a_class_unless_the_parser_would_import_it(plugin):
    def check(**arguments):
        config = {"class_path": f"{__name__}.Takes", "init_args": arguments, "root": "data.v2"}
        refuse_foreign_imports(config, [__name__], "the file", "allow {}")

    Path("data").mkdir()
    check(file="plugin.pth", untyped="plugin.csv")
    for arguments in ({"loss": "plugin.pth"}, {"untyped": "{class_path: plugin.pth}"}):
        with pytest.raises(DfcError, match=r"names plugin\.pth"):
            check(**arguments)
    assert "plugin" not in sys.modules
