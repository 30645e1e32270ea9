"""A `fit`, `validate`, `test` or `predict` command line, parsed by LightningCLI into settings. Nothing is run."""

import logging
import pydoc
from argparse import ArgumentError
from dataclasses import replace
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

import dfc.datamodules
import dfc.models  # noqa: F401 - lets `--model` and `--data` take bare class names
from dfc.callbacks.ood import OODEvaluation
from dfc.errors import DfcError
from dfc.evaluation.flags import make_paths_absolute
from dfc.models.base import ClassifierModule
from dfc.runs.configs import parse_yaml
from dfc.runs.contents import contents_of
from dfc.runs.settings import ADDED, Settings
from dfc.training import layering
from dfc.training.mistakes import explain, refuse_nulls
from dfc.training.presets import DEFAULT_METHOD, with_presets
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
_ONE_TIME_KEYS = ("config", "ckpt_path", "weights_only", "run_name", "resume", "verbose", "allow", "slim")
_PATHS = (
    "data.init_args.path",
    "data.init_args.image_root",
    "model.init_args.weights",
    "model.init_args.teacher_weights",
)
_NETWORKS = ("model.init_args.backbone", "model.init_args.teacher")


class Command(LightningCLI):
    """Lightning's CLI in its mode without subcommands: it parses the flags and seeds the process, and runs nothing.

    Args:
        name: The Trainer's method that the flags are for.
        flags: The command line.
        base: A saved config, which the flags are laid over.
    """

    def __init__(self, name: str, flags: layering.Flags, base: Settings | None = None) -> None:
        self.name, self.flags = name, flags
        self._left_out: set[str] = set()
        saved = None if base is None else layering.Flag("--config", base.text, base.values)
        self._layers = with_presets(flags, is_fit=name == "fit", saved=saved)
        logging.getLogger("lightning.fabric.utilities.seed").setLevel(logging.WARNING)
        super().__init__(
            run=False,
            seed_everything_default=0,
            trainer_defaults=_TRAINER_DEFAULTS,
            save_config_callback=None,
            load_from_checkpoint_support=False,
            # The presets would take an abbreviated flag for one that was not given.
            parser_kwargs={"prog": f"dfc {name}", "allow_abbrev": False, "exit_on_error": False},
        )

    def settings(self) -> Settings:
        """What is saved as config.yaml."""
        dumped = parse_yaml(self.parser.dump(self.config.clone(), skip_unset=False))
        for key in self._left_out:
            section, _, name = key.partition(".")
            del dumped[section]["init_args"][name]
        config = {key: value for key, value in dumped.items() if key not in _ONE_TIME_KEYS}
        kept = Settings.of(config)
        values = kept.values
        if values["method"] != config["method"]:
            kept = Settings.of(config | {"method": values["method"]})
        return replace(kept, given=frozenset(layering.given_values(self.flags)), contents=contents_of(values))

    def continue_as(self, earlier: Settings) -> None:
        """Model and data options that are newer than a run do what was done then, and stay out of its config."""
        for key, added in ADDED.items():
            section, _, name = key.partition(".")
            full, is_new = f"{section}.init_args.{name}", section in ("model", "data") and key not in earlier.values
            if is_new and self.config.get(full, "absent") == added.default:
                self.config[full] = added.before
                self._left_out.add(key)

    def instantiate(self) -> Namespace:
        """The model, the data and the callbacks."""
        try:
            return self.parser.instantiate(self.config)
        except ValueError as error:  # jsonargparse wraps what a constructor raises
            raise DfcError(str(error)) from error

    def _check(self) -> None:
        options = self.config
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

    # What follows is called by LightningCLI.

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        # These two act on what stands before them, and expect nothing after.
        layers = sorted(self._layers, key=lambda flag: flag.name.endswith(("--print_config", ".help")))
        try:
            self.config = parser.parse_args(layering.join_flags(list(map(layering.without_recipes, layers))))
        except ArgumentError as error:
            raise explain(str(error), layers, parser) from error
        self._check()
        paths = [key for key in _PATHS if _is_path(self.config, key)]
        make_paths_absolute(self.config, paths, _NETWORKS)  # so that the saved config repeats from any working folder

    def instantiate_classes(self) -> None:
        """`instantiate` does so later, since a run that is already there may change the options, or need no objects."""

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_method_arguments(Trainer, self.name, skip={*self.subcommands()[self.name], "verbose"})
        parser.add_argument("--method", type=str, default=DEFAULT_METHOD, help="The method's name in results.")
        parser.add_argument("--quick", type=bool, default=False, help="Shrink the run to minutes on two cores.")
        parser.add_argument("--allow", type=str | list[str] | None, help="Your classes that a checkpoint may import.")
        parser.add_lightning_class_args(OODEvaluation, "ood")
        parser.add_lightning_class_args(WandbTracking, "wandb")
        if self.name in ("fit", "test"):  # a grid's tests get the flags of its training
            slim = "Once the run has finished, delete what only further training needs. A sweep does so by default."
            parser.add_argument("--slim", type=bool, default=False, help=slim)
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
