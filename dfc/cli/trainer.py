"""`fit`, `validate`, `test` and `predict`, on LightningCLI."""

import logging
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar, TQDMProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.plugins import LayerSync
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import MisconfigurationException

import dfc.datamodules
import dfc.models  # noqa: F401 - lets `--model` and `--data` take bare class names
from dfc.callbacks.ood import OODEvaluation
from dfc.cli.identity import MACHINE_TRAINER_KEYS, identify, refuse_conflicts
from dfc.datamodules.base import ImageDataModule
from dfc.errors import DfcError
from dfc.models.base import ClassifierModule
from dfc.networks.weights import find_weights
from dfc.records import is_finished, is_run, read_record
from dfc.training import layering
from dfc.training.batch_norm import SyncBatchNorm
from dfc.training.checkpoints import AtomicCheckpointIO, BestAndLast, read_checkpoint
from dfc.training.interruption import Interruptible, end_on_sigterm
from dfc.training.progress_lines import ProgressLines
from dfc.training.quick import resolve_quick
from dfc.training.run_folder import RunFolder
from dfc.training.tracking import WandbTracking

log = logging.getLogger(__name__)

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
_ONE_TIME_KEYS = ("config", "ckpt_path", "weights_only", "run_name", "resume", "verbose")
# Advice that does not apply: the store needs no workers, values are logged by epoch and are equal on all ranks,
# and layering one method over another is meant to drop arguments.
_NOISE = (
    *("LightningCLI's args parameter", "does not have many workers", "smaller than the logging interval"),
    *("sync_dist=True", "WeightAveraging callback", "Due to class_path change", "but have no logger configured"),
    *("DistributedSampler", "LeafSpec", "callbacks used to create the checkpoint"),
)


class _AlreadyFinished(Exception):
    pass


def main(command: str, arguments: Sequence[str]) -> int:
    end_on_sigterm()
    for phrase in _NOISE:
        warnings.filterwarnings("ignore", f"(?s).*{phrase}")
    for name in ("lightning.pytorch.utilities.rank_zero", "timm"):
        logging.getLogger(name).setLevel(logging.WARNING)
    try:
        DfcCLI(command, layering.split_flags(arguments))
    except _AlreadyFinished as folder:
        log.info(f"The run in {folder} has already finished.")
    except MisconfigurationException as error:
        raise DfcError(str(error)) from error
    return 0


class DfcCLI(LightningCLI):
    datamodule: ImageDataModule

    def __init__(self, command: str, flags: layering.Flags) -> None:
        self.command, self.flags = command, flags
        self.fixed_folder: Path | None = None
        self.checkpoint: dict[str, Any] | None = None
        first: layering.Flags = []
        if resumed := layering.last_value(flags, "resume"):
            self.fixed_folder = Path(resumed)
            if not is_run(self.fixed_folder):
                raise DfcError(f"{resumed} is not a run folder: it has no run.json.")
            first = [("--config", _portable((self.fixed_folder / "config.yaml").read_text(encoding="utf-8"), command))]
        elif path := layering.last_value(flags, "ckpt_path"):
            self.checkpoint = read_checkpoint(path)
            if "dfc" in self.checkpoint:
                first = [("--config", _portable(self.checkpoint["dfc"]["config"], command))]
        elif not flags:
            raise DfcError("Give --config (such as configs/eurosat.yaml) to fit, or --ckpt_path to use a checkpoint.")
        super().__init__(
            args=[command, *layering.join_flags([*first, *flags])],
            seed_everything_default=0,
            trainer_defaults=_TRAINER_DEFAULTS,
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            # An abbreviated flag would not be recognised as explicit, and `quick` would override it.
            parser_kwargs={"prog": "dfc", "allow_abbrev": False, command: {"allow_abbrev": False}},
        )

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        return {self.command: super().subcommands()[self.command] | {"verbose"}}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--method", type=str, default="ce_resnet", help="The method's name in results.")
        parser.add_argument("--quick", type=bool, default=False, help="Shrink the run to minutes on two cores.")
        parser.add_lightning_class_args(OODEvaluation, "ood")
        parser.add_lightning_class_args(WandbTracking, "wandb")
        if self.command == "fit":
            parser.add_argument("--resume", type=str | None, help="Continue the run in this folder.")
            parser.add_argument("--run_name", type=str | None, help="The run's folder; the same command resumes it.")
        if self.command == "predict":
            parser.add_argument("--images", type=str | None, help="A file or folder. By default the test split.")
            parser.add_argument("--out", type=str, default="predictions.csv", help="The CSV file to write.")

    @property
    def options(self) -> Any:
        return self.config[self.command]

    def _parse_ckpt_path(self) -> None:
        """Lightning would let the checkpoint override the user's settings silently; conflicts are refused instead."""

    def before_instantiate_classes(self) -> None:
        options = self.options
        if options.get("data") is None:
            raise DfcError("No dataset is set. Put a dataset's config first, such as --config configs/eurosat.yaml.")
        if options.seed_everything is False:
            raise DfcError("Splits follow from the seed, so --seed_everything must be a number.")
        if str(options.trainer.precision or "32") not in _PRECISIONS:
            raise DfcError(f"--trainer.precision must be 32, bf16-mixed or 16-mixed, not {options.trainer.precision}.")
        if options.quick and layering.asks_for_quick(self.flags):  # a checkpoint's own config is resolved already
            resolve_quick(options, layering.explicit_keys(self.flags))
        for key in (
            "data.init_args.path",
            "data.init_args.image_root",
            "model.init_args.weights",
            "ood.filter_weights",
        ):
            if isinstance(options.get(key), str):  # so that the run resumes from any working folder
                options[key] = str(Path(options[key]).expanduser().absolute())
        for name, folder in (options.ood.folders or {}).items():
            options.ood.folders[name] = str(Path(folder).expanduser().absolute())
        dumped = yaml.safe_load(self._parser(self.command).dump(options, skip_unset=False))
        kept = {key: value for key, value in dumped.items() if key not in _ONE_TIME_KEYS}
        self.saved_config = yaml.safe_dump(kept, sort_keys=False, allow_unicode=True)
        if self.command == "fit":
            self._find_earlier_run()
        elif options.ckpt_path is None:
            raise DfcError(f"`{self.command}` needs --ckpt_path, such as runs/<run>/checkpoints/best.ckpt.")
        if options.ckpt_path is not None:
            self.checkpoint = self.checkpoint or read_checkpoint(options.ckpt_path)
            if "dfc" in self.checkpoint:
                saved = self.checkpoint["dfc"]["config"]
                refuse_conflicts(self.saved_config, saved, options.ckpt_path, resuming=self.command == "fit")

    def _find_earlier_run(self) -> None:
        options = self.options
        if options.run_name and not self.fixed_folder:
            self.fixed_folder = Path(options.trainer.default_root_dir or "") / options.run_name
        if options.ckpt_path and not self.fixed_folder:
            given = Path(options.ckpt_path).absolute()
            if given.name == "last.ckpt" and is_run(given.parents[1]):
                self.fixed_folder = given.parents[1]
        if self.fixed_folder and is_run(self.fixed_folder):
            saved = (self.fixed_folder / "config.yaml").read_text(encoding="utf-8")
            refuse_conflicts(self.saved_config, saved, self.fixed_folder, resuming=True)
            last = self.fixed_folder / "checkpoints" / "last.ckpt"
            if last.exists() and not is_finished(self.fixed_folder):
                options.ckpt_path, self.checkpoint = str(last), None
                log.info(f"Resuming from {last}")

    def instantiate_classes(self) -> None:
        """Long preparation happens here, before any process group exists whose timeout it could run into."""
        try:
            self.config_init = self.parser.instantiate(self.config)
        except ValueError as error:  # jsonargparse wraps what a constructor raises
            raise DfcError(str(error)) from error
        parts = self.config_init[self.command]
        self.datamodule, self.model = parts.data, parts.model
        if not isinstance(self.datamodule, ImageDataModule):
            raise DfcError("The DataModule must derive from SingleDomainDataModule or MultiSourceDataModule.")
        if self.fixed_folder and is_finished(self.fixed_folder):
            if read_record(self.fixed_folder)["splits_fingerprint"] != self.datamodule.splits.fingerprint:
                raise DfcError(f"The run in {self.fixed_folder} had other images or labels. Choose a new --run_name.")
            raise _AlreadyFinished(self.fixed_folder)
        if isinstance(self.model, ClassifierModule):
            if self.checkpoint is not None:
                self.model.on_load_checkpoint(self.checkpoint)
            elif self.model.hparams["pretrained"]:  # missing weights stop the run before any download of data
                find_weights(self.model.hparams["backbone"], self.model.hparams["weights"])
        if self.command == "predict":
            return
        parts.ood.check_weights(self.datamodule)
        self.trainer = self._make_trainer(parts)
        self.datamodule.setup(self.command)
        if isinstance(self.model, ClassifierModule):
            self.model.build_for(self.datamodule)
            parts.ood.prepare(self.datamodule, self.model)

    def _make_trainer(self, parts: Any) -> Trainer:
        settings = vars(parts.trainer).copy()
        identity = identify(self.saved_config, self.datamodule)
        self._compare_data(identity)
        callbacks: list[Callback] = [*_as_list(settings["callbacks"]), Interruptible(identity["seed"]), parts.ood]
        if self.command != "validate" and not settings["fast_dev_run"]:
            run = parts.ood.run_folder = parts.wandb.run_folder = RunFolder(
                self.fixed_folder, self.saved_config, identity
            )
            parts.ood.listeners.append(parts.wandb.log_outcome)
            callbacks += [run, parts.wandb]
            if self.command == "fit" and settings["enable_checkpointing"] is not False:
                callbacks.insert(0, BestAndLast(run))
        if self.command != "fit":
            settings["enable_checkpointing"] = False
        if settings["enable_progress_bar"] is not False and not any(isinstance(c, ProgressBar) for c in callbacks):
            callbacks.append(TQDMProgressBar() if sys.stdout.isatty() else ProgressLines())
        plugins = [*_as_list(settings["plugins"]), AtomicCheckpointIO()]
        if SLURMEnvironment.detect() and len(plugins) == 1:
            plugins.append(SLURMEnvironment(auto_requeue=False))  # its checkpoints are shared by all runs of a root
        if settings["sync_batchnorm"] and not any(isinstance(plugin, LayerSync) for plugin in plugins):
            plugins.append(SyncBatchNorm())
        settings |= {"callbacks": callbacks, "plugins": plugins, "sync_batchnorm": False}
        try:
            return Trainer(**settings)
        except (ValueError, TypeError) as error:
            raise DfcError(str(error)) from error

    def _compare_data(self, identity: dict[str, Any]) -> None:
        trained_on = (self.checkpoint or {}).get("dfc", identity)["splits_fingerprint"]
        if trained_on != identity["splits_fingerprint"]:
            if self.command == "fit":
                raise DfcError(
                    "The images or labels have changed since this run began. Restore them or start a new run."
                )
            log.warning("The data has changed since training, so some test images may have been trained on.")

    def _prepare_subcommand_kwargs(self, subcommand: str) -> dict[str, Any]:
        self.checkpoint = self.checkpoint if subcommand == "predict" else None  # Lightning reads its own copy
        arguments = super()._prepare_subcommand_kwargs(subcommand)
        return arguments | ({"verbose": False} if subcommand == "test" else {})

    def _run_subcommand(self, subcommand: str) -> None:
        if subcommand != "predict":
            super()._run_subcommand(subcommand)
            return
        from dfc.cli.predict import predict

        assert self.checkpoint is not None
        self.model.load_state_dict(self.checkpoint["state_dict"])
        images = self.options.images or layering.last_value(self.flags, "data.path")
        predict(self.model, self.datamodule, Path(self.options.ckpt_path), images, Path(self.options.out))


def _portable(saved_config: str, command: str) -> str:
    """A saved config, as text for `--config`. Only a resumed fit keeps the devices that it was trained on."""
    config = yaml.safe_load(saved_config)
    if command != "fit":
        for key in set(MACHINE_TRAINER_KEYS) - {"default_root_dir", "enable_progress_bar"}:
            config["trainer"].pop(key, None)
    return yaml.safe_dump(config)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
