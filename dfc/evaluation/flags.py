"""`--ood.*` flags, laid over the settings that a finished run was evaluated with."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentError, ArgumentParser, Namespace

from dfc.errors import DfcError, UsageError, parsing_error, suggestion
from dfc.evaluation.settings import EvaluationSettings
from dfc.runs.configs import read_yaml
from dfc.runs.settings import Settings


def evaluation_parser() -> ArgumentParser:
    """It knows `--ood.*`, and `--config` files that hold an `ood` section."""
    parser = ArgumentParser(prog="dfc evaluate", exit_on_error=False, allow_abbrev=False, add_help=False)
    parser.add_argument("-c", "--config", action="config", help="A YAML file with an `ood` section.")
    parser.add_class_arguments(EvaluationSettings, "ood")
    return parser


def with_flags(saved: Settings, flags: Sequence[str]) -> Settings:
    """The run's settings, with the flags (each `--name=value`) applied to its evaluation."""
    parser = evaluation_parser()
    known = [flag for flag in parser._option_string_actions if not flag.endswith("+")]
    for name in (flag.partition("=")[0].rstrip("+") for flag in flags):
        if not any(name == flag or (flag != "--ood" and name.startswith(f"{flag}.")) for flag in known):
            is_trainings = name.startswith(("--model", "--trainer", "--data", "--seed", "--optimizer"))
            hint = " Only --ood.* settings can change without training." if is_trainings else suggestion(name, known)
            raise UsageError(f"`evaluate` has no option {name}.{hint}")
    options = _parse(parser, saved, [_evaluation_alone(flag) for flag in flags])
    make_paths_absolute(options)
    return saved.with_evaluation(yaml.safe_load(parser.dump(options, skip_unset=False))["ood"])


def evaluation_settings(settings: Settings, *, with_custom: bool = True) -> EvaluationSettings:
    """The `ood` section as an object, with any custom detectors built."""
    parser = evaluation_parser()
    try:
        return parser.instantiate(_parse(parser, settings if with_custom else _without_custom(settings), [])).ood
    except ValueError as error:  # jsonargparse wraps what a constructor raises
        raise DfcError(str(error)) from error


def make_paths_absolute(options: Namespace, paths: Iterable[str] = (), names: Iterable[str] = ()) -> None:
    """In place: the evaluation's own, and any further keys. A network's name is a path only if something is there."""
    local_names = [key for key in (*names, "ood.filter_model") if _is_local_network(options.get(key))]
    for key in (*paths, "ood.filter_weights", *local_names):
        if isinstance(options.get(key), str):
            options[key] = _absolute(options[key])
    for folders in filter(None, [options.ood.folders, options.ood.shifted_folders]):
        folders.update({name: _absolute(folder) for name, folder in folders.items()})


def _without_custom(settings: Settings) -> Settings:
    return Settings.of({"ood": settings.config["ood"] | {"custom": None}})


def _evaluation_alone(flag: str) -> str:
    """A config file's other sections are passed over, so that the one given to `fit` serves here too."""
    name, _, value = flag.partition("=")
    if name != "--config":
        return flag
    section = {key: values for key, values in read_yaml(Path(value)).items() if str(key).partition(".")[0] == "ood"}
    if not section:
        raise DfcError(f"{value} has no `ood` section, and nothing else can change without training.")
    return f"--config={Settings.of(section).text}"


def _parse(parser: ArgumentParser, saved: Settings, flags: Sequence[str]) -> Namespace:
    try:
        return parser.parse_args([f"--config={Settings.of({'ood': saved.config['ood']}).text}", *flags])
    except ArgumentError as error:
        raise parsing_error(str(error)) from error


def _is_local_network(name: Any) -> bool:
    path = Path(name).expanduser() if isinstance(name, str) and name else None
    return path is not None and (path.is_file() or any(path.glob("*.json")))


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())
