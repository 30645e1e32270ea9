"""A `fit`, `validate`, `test` or `predict` command line, parsed by LightningCLI into settings. Nothing is run."""

import pydoc
import warnings
from argparse import ArgumentError
from dataclasses import replace
from pathlib import Path

import yaml
from jsonargparse import Namespace
from lightning.pytorch import seed_everything
from lightning.pytorch.cli import LightningArgumentParser

import dfc.datamodules
import dfc.models  # noqa: F401 - lets `--model` and `--data` take bare class names
from dfc.callbacks.ood import OODEvaluation
from dfc.errors import DfcError
from dfc.evaluation.flags import make_paths_absolute
from dfc.models.base import ClassifierModule
from dfc.runs.contents import contents_of
from dfc.runs.settings import ADDED, Settings
from dfc.runs.weights import resolve_network
from dfc.training import layering
from dfc.training.internals import ParsingCLI
from dfc.training.mistakes import explain, refuse_nulls
from dfc.training.quick import resolve_quick
from dfc.training.tracking import WandbTracking

_TRAINER_DEFAULTS = {
    "max_epochs": 300,
    "default_root_dir": "runs",
    "logger": False,  # the run folder brings its own
    "sync_batchnorm": True,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
}
# Weights and evaluation stay in float32. The short names are Lightning's older ones.
_PRECISIONS = ("32-true", "bf16-mixed", "16-mixed", "32", "bf16", "16")
_POSITIVE = ("val_check_interval", "check_val_every_n_epoch", "accumulate_grad_batches")
_ONE_TIME_KEYS = ("config", "ckpt_path", "weights_only", "run_name", "resume", "verbose", "allow")
_PATHS = (
    "data.init_args.path",
    "data.init_args.image_root",
    "model.init_args.weights",
    "model.init_args.teacher_weights",
)
_BACKBONE, _WEIGHTS = "model.init_args.backbone", "model.init_args.weights"


class Command(ParsingCLI):
    """`base` is a saved config, which the flags are laid over."""

    def __init__(self, name: str, flags: layering.Flags, base: Settings | None = None) -> None:
        self.name, self.flags = name, flags
        self._left_out: set[str] = set()
        layers = flags if base is None else [layering.Flag("--config", base.text, {}), *flags]
        # An abbreviated flag would not be recognised as explicit, and `quick` would override it.
        strict = {"allow_abbrev": False, "exit_on_error": False}
        # Lightning prints both lists, config and all, if the process has arguments of its own.
        warnings.filterwarnings("ignore", "LightningCLI's args parameter")
        try:
            super().__init__(
                args=[name, *layering.join_flags(layers)],
                seed_everything_default=0,
                trainer_defaults=_TRAINER_DEFAULTS,
                save_config_callback=None,
                load_from_checkpoint_support=False,
                parser_kwargs={"prog": "dfc", **strict, name: dict(strict)},
            )
        except ArgumentError as error:
            raise explain(str(error), flags, base, self.parser_of(name)) from error
        self._check()
        self._resolve()

    @property
    def options(self) -> Namespace:
        """Every value, by its full key."""
        return self.config[self.name]

    def settings(self) -> Settings:
        """What is saved as config.yaml."""
        options = self.options.clone()
        dumped = yaml.safe_load(self.parser_of(self.name).dump(options, skip_unset=False))
        for key in self._left_out:
            section, _, name = key.partition(".")
            del dumped[section]["init_args"][name]
        config = {key: value for key, value in dumped.items() if key not in _ONE_TIME_KEYS}
        values = Settings.of(config).values
        kept = Settings.of(config | {"method": values["method"]})
        return replace(kept, given=frozenset(layering.given_values(self.flags)), contents=contents_of(values))

    def continue_as(self, earlier: Settings) -> None:
        """Model and data options that are newer than a run do what was done then, and stay out of its config."""
        for key, added in ADDED.items():
            section, _, name = key.partition(".")
            full, is_new = f"{section}.init_args.{name}", section in ("model", "data") and key not in earlier.values
            if is_new and self.options.get(full, "absent") == added.default:
                self.options[full] = added.before
                self._left_out.add(key)

    def instantiate(self) -> Namespace:
        """The model, the data and the callbacks. Seed the process first."""
        try:
            return self.parser.instantiate(self.config)[self.name]
        except ValueError as error:  # jsonargparse wraps what a constructor raises
            raise DfcError(str(error)) from error

    def _check(self) -> None:
        options = self.options
        if options.get("data") is None:
            raise DfcError("No dataset is set. Put a dataset's config first, such as --config configs/eurosat.yaml.")
        if not all(isinstance(options.get(section), Namespace) for section in ("model", "data", "trainer", "ood")):
            raise DfcError("--model, --data, --trainer and --ood each need a class or settings, such as --ood.k 50.")
        for section in ("model", "data"):
            refuse_nulls(section, options[section])
        for key in _POSITIVE:
            if isinstance(value := options.trainer[key], int | float) and not value > 0:
                raise DfcError(f"--trainer.{key} must be above 0, not {value}.")
        if options.seed_everything is True:
            options.seed_everything = seed_everything(verbose=False)  # the launcher's, on the ranks that it starts
        if options.seed_everything is False or not 0 <= options.seed_everything < 2**32:
            raise DfcError("The seed chooses the splits, so --seed_everything must be a number from 0 to 2^32 - 1.")
        if str(options.trainer.precision or "32") not in _PRECISIONS:
            raise DfcError(f"--trainer.precision must be 32, bf16-mixed or 16-mixed, not {options.trainer.precision}.")
        limit = {"test": "limit_test_batches", "validate": "limit_val_batches"}.get(self.name)
        if limit and options.trainer[limit] == 0:
            raise DfcError(f"With --trainer.{limit} 0, `{self.name}` would do nothing.")

    def _resolve(self) -> None:
        """So that the saved config repeats as it is, from any working folder."""
        options, explicit = self.options, layering.explicit_keys(self.flags)
        paths = [key for key in _PATHS if _is_path(options, key)]
        make_paths_absolute(options, paths, names=[_BACKBONE, "model.init_args.teacher"])
        asked = layering.given_values(self.flags)
        takes_network = _is_dfcs(options.model) and _BACKBONE in options and _WEIGHTS in options
        if takes_network and self.name == "fit" and asked.keys() & {"model.backbone", "model.weights"}:
            given = (options[_BACKBONE], options[_WEIGHTS])
            options[_BACKBONE], options[_WEIGHTS] = resolve_network(*given, named="model.backbone" in explicit)
            if (options[_BACKBONE], options[_WEIGHTS]) != given:
                explicit.add("model.backbone")
            if options[_WEIGHTS] is not None and layering.asks_for_weights(self.flags):
                options["model.init_args.pretrained"] = True
        if options.quick and "quick" in asked:  # a checkpoint's own config is resolved already
            resolve_quick(options, explicit)

    # What follows is called by LightningCLI.

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        return {self.name: super().subcommands()[self.name] | {"verbose"}}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--method", type=str, default="ce_resnet", help="The method's name in results.")
        parser.add_argument("--quick", type=bool, default=False, help="Shrink the run to minutes on two cores.")
        parser.add_argument("--allow", type=str | list[str] | None, help="Your classes that a checkpoint may import.")
        parser.add_lightning_class_args(OODEvaluation, "ood")
        parser.add_lightning_class_args(WandbTracking, "wandb")
        if self.name == "fit":
            parser.add_argument("--resume", type=str | None, help="Continue the run in this folder.")
            parser.add_argument("--run_name", type=str | None, help="Name the run's folder; repeat to resume it.")
        if self.name == "predict":
            parser.add_argument("--images", type=str | None, help="A file or folder. By default the test split.")
            parser.add_argument("--out", type=str, default="predictions.csv", help="The CSV file to write.")


def _is_path(options: Namespace, key: str) -> bool:
    """In a user's own class, an argument of that name may be anything, such as torchvision's `DEFAULT`."""
    value, owner = options.get(key), options[key.partition(".")[0]]
    return isinstance(value, str) and (_is_dfcs(owner) or Path(value).expanduser().exists())


def _is_dfcs(chosen: Namespace) -> bool:
    """Whether a class is one of dfc's, or takes its arguments from ClassifierModule."""
    kind = pydoc.locate(chosen.class_path)
    return chosen.class_path.startswith("dfc.") or (isinstance(kind, type) and issubclass(kind, ClassifierModule))
