"""The layers that a command line implies. They are added before parsing, so that `--print_config` shows what is run.

From the weakest: the classes' defaults, the method's recipe, and then the configs and flags in their order. The quick
setting stands where it is asked for, and never overrides a flag.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from dfc import models
from dfc.common.locations import packaged_configs
from dfc.datamodules.multi_source import MultiSourceDataModule
from dfc.errors import DfcError, suggestion
from dfc.networks import dinov2
from dfc.networks.backbone import Backbone
from dfc.networks.finished import published_view
from dfc.networks.weights import find_weights
from dfc.runs.configs import RECIPE_SECTIONS, flatten, plain_key, read_yaml
from dfc.runs.settings import LENGTHS, method_name
from dfc.runs.weights import resolve_network
from dfc.training.classes import arguments_of, chosen_class, class_named, users_arguments
from dfc.training.layering import Flag, Flags, given_values, last_place, last_value, layer_of

log = logging.getLogger(__name__)

DEFAULT_METHOD, _DEFAULT_MULTI_SOURCE_METHOD = "ce_resnet", "erm"
_CLASS, _BACKBONE, _WEIGHTS = "model.class_path", "model.backbone", "model.weights"

Values = dict[str, Any]  # by plain key, except that a list to be extended keeps its `+`


@dataclass(frozen=True)
class _Method:
    """A file of configs/method."""

    name: str
    module: type
    essentials: Values  # the rest of what makes it that method, such as its network
    recipe: Values
    quick_recipe: Values


def with_presets(flags: Flags, *, is_fit: bool, saved: Flag | None = None) -> Flags:
    """All the layers to parse. `saved` is the config of a run or a checkpoint, which the flags are laid over."""
    layers = [saved, *flags] if saved else [*_class_first(flags), *flags]
    classes = {section: chosen_class(layers, section) for section in ("model", "data")}
    method, place = _method_of(layers, classes)
    if saved is None:
        layers.append(layer_of(_suiting(_left_open(method.essentials, _standing(layers, place)), classes)))
    if is_fit and given_values(flags).keys() & {_BACKBONE, _WEIGHTS}:
        layers += _run_as_network(layers, classes["model"])
    quick = _quick(layers, method, classes) if _asks_for_quick(given_values(flags)) else {}
    recipe = _recipe(layers, method, classes)
    external = _external(layers, classes) if issubclass(classes["model"] or object, models.ExternalModule) else {}
    return [*layers, layer_of(recipe | quick | external | {"method": _name(layers, method, classes["model"])})]


def _class_first(flags: Flags) -> Flags:
    """The parser wants a class before its arguments, but a dataset's config may leave the class to the method's."""
    first = next((flag for flag in flags if any(key.startswith("model.") for key in flag.sets)), None)
    named = last_value(flags, _CLASS)
    return [Flag("--model", named, {})] if first and named and _CLASS not in first.sets else []


def _method_of(layers: Flags, classes: Mapping[str, type | None]) -> tuple[_Method, int]:
    """The method whose recipe applies, and the position from which it counts as given."""
    place = max((place for place, layer in enumerate(layers) if "recipe" in layer.recipes), default=None)
    stated = {} if place is None else layers[place].recipes["recipe"]
    if place is not None and isinstance(stated, str):
        if stated not in _shipped():
            hint = suggestion(stated, _shipped()) or f" They are {', '.join(_shipped())}."
            raise DfcError(f"In {layers[place].file}, `recipe` names {stated!r}, which is no shipped method.{hint}")
        method = _shipped()[stated]
    elif place is not None:
        method = _nearest_shipped(layers, classes)
        method = replace(method, essentials={}, recipe=method.recipe | _values(stated))
    else:
        method, place = _nearest_shipped(layers, classes), last_place(layers, _CLASS)
        if last_value(layers, "method") == method.name:
            place = max(place, last_place(layers, "method"))
    quick = [layer.recipes["quick_recipe"] for layer in layers if "quick_recipe" in layer.recipes] or [{}]
    return replace(method, quick_recipe=method.quick_recipe | _values(quick[-1])), place


def _nearest_shipped(layers: Flags, classes: Mapping[str, type | None]) -> _Method:
    """The one that is named, or that the class derives from, or else the baseline on that kind of dataset."""
    module, named = classes["model"] or object, _shipped().get(last_value(layers, "method") or "")
    if named is not None and named.module is module:
        return named
    for method in _shipped().values():
        if method.module is not models.CrossEntropyModule and issubclass(module, method.module):
            return method
    return _shipped()[_DEFAULT_MULTI_SOURCE_METHOD if _is_multi_source(classes) else DEFAULT_METHOD]


def _name(layers: Flags, method: _Method, module: type | None) -> Any:
    """What the run will be called."""
    named = given_values(layers).get("method", method.name)
    if module is None or not isinstance(named, str):
        return named
    is_shipped = getattr(models, module.__name__, None) is module
    return method_name(named, f"dfc.models.{module.__name__}" if is_shipped else str(last_value(layers, _CLASS)))


def _recipe(layers: Flags, method: _Method, classes: Mapping[str, type | None]) -> Values:
    """What of it nobody has set: no config, no flag, and no default in the user's own classes."""
    declared = {f"{section}.{name}" for section, kind in classes.items() for name in users_arguments(kind)}
    recipe = {key: value for key, value in _suiting(method.recipe, classes).items() if key not in declared}
    if stating := next((layer for layer in reversed(layers) if isinstance(layer.recipes.get("recipe"), dict)), None):
        # What a file says of its own class is for the parser to judge, and so is a mistyped key.
        is_own = class_named("model", stating.sets.get(_CLASS)) is classes["model"]
        for key, value in _values(stating.recipes["recipe"]).items():
            is_mistyped = key.startswith("data.") and key[5:] not in arguments_of(MultiSourceDataModule)
            recipe |= {key: value} if is_mistyped or (is_own and key.startswith("model.")) else {}
        _tell_of_replaced(recipe, layers[: layers.index(stating)], stating)
    if last_value(layers, _WEIGHTS):
        recipe.pop("model.pretrained", None)
    return _left_open(recipe, given_values(layers))


def _tell_of_replaced(recipe: Values, earlier: Flags, stating: Flag) -> None:
    """This is the one exception to later settings winning."""
    for layer in earlier:
        changes = [key for key in recipe if layer.file and layer.sets.get(key, recipe[key]) != recipe[key]]
        if changes:
            listed = ", ".join(f"{key} {layer.sets[key]} (not {recipe[key]})" for key in changes)
            log.info(f"{layer.file} takes priority over the recipe in {stating.file}: {listed}.")


def _quick(layers: Flags, method: _Method, classes: Mapping[str, type | None]) -> Values:
    values = _quick_values("every_method") | method.quick_recipe
    if values.get("trainer.max_epochs") not in (None, -1, 0):  # the others have lengths that suit them alone
        for_dinov2 = _shipped()["ce_dinov2"].quick_recipe if last_value(layers, _BACKBONE) == dinov2.NAME else {}
        if values.get(_BACKBONE) != dinov2.NAME:
            values |= for_dinov2
        if _is_multi_source(classes):
            values |= {key: value for key, value in _quick_values("multi_source").items() if key not in for_dinov2}
    standing = _standing(layers, last_place(layers, "quick"))
    standing |= given_values([layer for layer in layers if layer.file and _asks_for_quick(layer.sets)])
    values = _suiting(_left_open(values, standing), classes)
    weights = last_value(layers, _WEIGHTS)
    if weights and _BACKBONE in values and not _fits(weights, values[_BACKBONE]):
        log.warning(f"The quick setting's {values.pop(_BACKBONE)} is not used, since {weights} does not fit it.")
    return values


def _external(layers: Flags, classes: Mapping[str, type | None]) -> Values:
    """It sees images as its model says, and is not trained, whatever length a sweep gives its other methods."""
    given, values = given_values(layers), {}
    keys = ("data.image_size", "data.fit", "data.crop_fraction", "data.interpolation")
    forced: Values = {"trainer.max_epochs": 0, "trainer.max_steps": -1}
    name, weights = last_value(layers, _BACKBONE), last_value(layers, _WEIGHTS)
    if weights and Path(weights, "config.json").expanduser().is_file():  # a model's folder says more than a name
        name = forced[_BACKBONE] = weights
    if not given.keys() >= set(keys):
        view = published_view(name or arguments_of(classes["model"])["backbone"])
        values = dict(zip(keys, (view.size, view.fit, view.crop_fraction, view.interpolation), strict=True))
    return _suiting(_left_open(values, given), classes) | forced


def _run_as_network(layers: Flags, module: type | None) -> Flags:
    """Flags for the backbone and the checkpoint that a finished run, given in the place of either, stands for."""
    arguments = arguments_of(module)
    if not issubclass(module or object, models.ClassifierModule) or not {"backbone", "weights"} <= arguments.keys():
        return []
    given = last_value(layers, _BACKBONE) or arguments["backbone"], last_value(layers, _WEIGHTS)
    is_named = any(_BACKBONE in layer.sets for layer in layers if layer.name != "--config")
    found = resolve_network(*given, named=is_named)
    pairs = zip((_BACKBONE, _WEIGHTS), found, strict=True)
    return [Flag(f"--{key}", value, {key: value}) for key, value in pairs if found != given]


def _standing(layers: Flags, place: int) -> dict[str, Any]:
    """What a preset at that position must leave alone: every flag, and the configs from there on."""
    return given_values([layer for at, layer in enumerate(layers) if layer.name != "--config" or at >= place])


def _left_open(values: Values, standing: Mapping[str, Any]) -> Values:
    """Those that are not among the `standing` ones. A length in epochs also replaces one in steps, and conversely."""
    if any(str(standing.get(key)) not in ("None", "null", "-1") for key in LENGTHS):
        values = values | dict.fromkeys(values.keys() & set(LENGTHS), -1)
    return {key: value for key, value in values.items() if plain_key(key) not in standing}


def _suiting(values: Values, classes: Mapping[str, type | None]) -> Values:
    """Without the arguments that the model or the data does not take."""
    parts = {key: key.split(".") for key in values}
    return {
        key: values[key]
        for key, (section, *names) in parts.items()
        if section not in classes or (names and names[0] in arguments_of(classes[section]))
    }


def _asks_for_quick(values: Mapping[str, Any]) -> bool:
    return str(values.get("quick")).lower() in ("true", "yes", "on")


def _is_multi_source(classes: Mapping[str, type | None]) -> bool:
    return issubclass(classes["data"] or object, MultiSourceDataModule)


def _fits(weights: str, backbone: str) -> bool:
    file = find_weights(backbone, weights)
    try:
        with torch.random.fork_rng(devices=[]):
            Backbone(backbone, 224, file)
    except DfcError:
        return False
    return True


def _values(section: dict[str, Any]) -> Values:
    return {str(key).replace(".init_args", ""): value for key, value in flatten(section).items()}


def _quick_values(name: str) -> Values:
    return _values(read_yaml(packaged_configs() / "quick" / f"{name}.yaml"))


@cache
def _shipped() -> dict[str, _Method]:
    methods = {}
    for file in sorted(packaged_configs().glob("method/*.yaml")):
        content = read_yaml(file)
        recipe, quick_recipe = (content.pop(section, {}) for section in RECIPE_SECTIONS)
        essentials = _values(content)
        name, path = essentials.pop("method", file.stem), str(essentials.pop(_CLASS, ""))
        # In a checkout, the folder may hold a user's files too.
        if recipe and isinstance(recipe, dict) and path.startswith("dfc.") and (module := class_named("model", path)):
            methods[name] = _Method(name, module, essentials, _values(recipe), _values(quick_recipe))
    return methods
