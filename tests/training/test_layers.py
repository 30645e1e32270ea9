"""What a user writes applies to every method alike, and `--print_config` shows what is run."""

from pathlib import Path

import pytest
import yaml

from dfc.errors import DfcError
from dfc.runs.settings import LENGTHS, Settings
from dfc.training.command import Command
from dfc.training.layering import split_flags
from tests.support import dfc, table

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*(class_path|Jsonargparse)")
OWN = "tests.runs.own_methods"
FILES = {
    "mine": f"method: mine\nmodel: {{class_path: {OWN}.Cosine}}",
    "on_dinov2": f"method: mine\nrecipe: ce_dinov2\nmodel: {{class_path: {OWN}.Cosine}}",
    "slower": f"method: mine\nmodel: {{class_path: {OWN}.LogitNorm}}\nrecipe: {{model: {{lr: 0.02, temperature: 2}}}}",
    "photos": """model: {init_args: {optimizer: adam, lr: 0.003}}
data: {class_path: dfc.datamodules.FolderDataModule, init_args: {path: photos, batch_size: 16}}
trainer: {max_epochs: 7}""",
}


@pytest.fixture(autouse=True)
def _files(_isolated):
    for name, text in FILES.items():
        Path(f"{name}.yaml").write_text(text)


def flags_of(line):
    folders = dict.fromkeys(FILES, "") | dict.fromkeys(["eurosat", "pacs", "folder", "quick", "demo"], "configs/")
    words = line.split()
    return [w if w.startswith("-") else f"--config={folders.get(w, 'configs/method/')}{w}.yaml" for w in words]


def resolved(line):
    return Command("fit", split_flags(flags_of(line))).settings().values


@pytest.mark.parametrize(
    ("baseline", "method"),
    [
        ("photos ce_resnet", "photos mine"),
        ("photos ce_resnet quick", "photos mine quick"),
        ("folder ce_resnet --data.path=photos", "folder mine --data.path=photos"),
        ("pacs erm", "pacs mine"),
        ("pacs erm quick", f"pacs quick --model={OWN}.Cosine"),
        ("eurosat ce_dinov2", "eurosat on_dinov2"),
        ("eurosat ce_dinov2 quick", "eurosat on_dinov2 quick"),
        ("eurosat lora", "eurosat --model=LoraModule"),
        ("eurosat supcon", "eurosat --model=SupConModule"),
    ],
)
def test_a_method_without_a_recipe_differs_from_its_baseline_in_its_class_alone(baseline, method):
    theirs, ours = resolved(baseline), resolved(method)
    assert {key for key in theirs | ours if theirs.get(key) != ours.get(key)} <= {"method", "model.class_path"}


@pytest.mark.parametrize("method", ["ce_resnet", "ce_dinov2", "supcon", "lora", "erm", "insure", "tgt", "slower"])
def test_a_datasets_config_wins_over_every_recipe(method):
    values = resolved(f"photos {method}")
    assert [values[key] for key in ("model.optimizer", "model.lr", "data.batch_size")] == ["adam", 0.003, 16]
    assert [values[key] for key in LENGTHS] == [7, -1]


def test_a_recipe_of_ones_own_fills_in_over_the_baselines():
    values = resolved("pacs slower")
    assert [values[f"model.{key}"] for key in ("lr", "temperature", "optimizer")] == [0.02, 2, "adam"]


def test_a_default_in_ones_own_class_wins_over_the_recipe(monkeypatch):
    Path("gentle.py").write_text(
        "from dfc.models import ClassifierModule\nclass Gentle(ClassifierModule):\n"
        "    def __init__(self, lr: float = 0.004, **kwargs):\n        super().__init__(lr=lr, momentum=0, **kwargs)\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    values = resolved("pacs --model=gentle.Gentle")
    assert (values["model.lr"], values["model.optimizer"], values["method"]) == (0.004, "adam", "gentle")


def test_a_section_in_a_file_of_its_own_wins_over_the_recipe():
    Path("model.yaml").write_text("class_path: dfc.models.SupConModule\ninit_args: {lr: 0.3}")
    values = resolved("eurosat --model=model.yaml")
    assert (values["model.lr"], values["data.augmentation"]) == (0.3, "supcon")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("recipe: ce_dino", "Did you mean ce_dinov2"),
        ("recipe: [erm]", "must hold indented"),
        ("recipe: {data: {batchsize: 3}}", "--data.batch_size"),
        ("model: {class_path: SupConModule}\nrecipe: {model: {temprature: 3}}", "--model.temperature"),
    ],
)
def test_a_mistake_in_a_recipe_is_named(text, message):
    Path("mine.yaml").write_text(text)
    with pytest.raises(DfcError, match=message):
        resolved("eurosat mine")


@pytest.mark.parametrize("line", ["eurosat quick", "demo lora", f"pacs --quick=true --model={OWN}.LogitNorm"])
def test_print_config_shows_what_is_run_and_repeats_as_it_is(line, capsys):
    with pytest.raises(SystemExit, match="0"):
        dfc("fit", *flags_of(line), "--print_config")
    Path("mine.yaml").write_text(printed := capsys.readouterr().out)
    values, shown = resolved(line), yaml.safe_load(printed)
    assert values.items() <= Settings.of(shown).values.items() and shown["method"] == values["method"]
    assert values["data.max_images"] and resolved("mine") == values


def test_the_help_of_a_class_is_shown_whatever_layers_are_added(capsys):
    with pytest.raises(SystemExit, match="0"):
        dfc("fit", "--model.help", "SupConModule", *flags_of("eurosat quick"))
    assert "--model.temperature" in capsys.readouterr().out


def test_evaluate_reads_the_ood_section_of_a_file_with_a_recipe(run):
    Path("mine.yaml").write_text("recipe: erm\nood: {detectors: [energy], percentiles: []}")
    dfc("evaluate", run, "--config=mine.yaml")
    assert set(table(run, "results")["detector"]) == {"energy"}
