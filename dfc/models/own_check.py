"""Whether a user's classes are evaluated on the images that they are validated on.

Evaluation and the guard call `forward` alone, and would miss what a batch hook or `validation_step` does to images
first. So a copy of the module validates a few images, and what reaches its first layer is compared.
"""

import contextlib
import copy
import inspect
import logging
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn

from dfc.datamodules.base import ImageDataModule
from dfc.datamodules.own import OwnData
from dfc.errors import DfcError
from dfc.models.base import ClassifierModule
from dfc.models.own import encoder_of
from dfc.networks.modes import trying_out

log = logging.getLogger(__name__)

_STARTS = ("on_validation_start", "on_validation_epoch_start")
_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_STEPS = ("forward", "validation_output", "validation_step")
_IMAGES = 4
_TOLERANCE = 0.02  # relative; pixels in half precision differ a little


def check_evaluation_matches_validation(module: LightningModule, data: ImageDataModule) -> None:
    """Refuse classes that change images outside `forward`, unless they do so in training alone."""
    datamodule = data.own if isinstance(data, OwnData) else data
    hooks = [hook for hook in _HOOKS if _is_users(hook, _owner_of(hook, module, datamodule))]
    if not hooks and not any(_is_users(step, module) for step in _STEPS):
        return
    device = next(module.parameters()).device
    place = "the forward of your network" if isinstance(module, ClassifierModule) else "your module's forward"

    def refusal(culprit: str) -> DfcError:
        return DfcError(
            f"Your {culprit} changes images outside training too, for example by normalising them. Evaluation and "
            f"the guard could not repeat that, so move it into {place}."
        )

    with trying_out(module, device):
        module, datamodule = _validating_copies(module, datamodule)
        batch, loaded, images = _few_images(data)
        batch = _transferred(batch, module, datamodule, device)
        if hooks and not _holds(next(iter(batch)), loaded):
            raise refusal(" or ".join(hooks))

        network, images = encoder_of(module, data).network, images.to(device)
        expected = _layer_inputs(module, "forward", lambda: network(images))[:1]
        arguments = (batch, 0)[: len(inspect.signature(module.validation_step).parameters)]
        ways = {"validation_step": lambda: _validate(module, arguments)}
        if isinstance(module, ClassifierModule):  # whose `network` is evaluated, rather than itself
            ways = {"module's forward": lambda: module(images), **ways}
        for name, run in ways.items():
            seen = _layer_inputs(module, name, run)
            if expected and seen and not any(_holds(values, expected[0]) for values in seen):
                raise refusal(name)


def _is_users(method: str, owner: object) -> bool:
    return not getattr(getattr(owner, method, None), "__module__", "dfc.").startswith(("dfc.", "lightning."))


def _owner_of(hook: str, module: LightningModule, datamodule: LightningDataModule) -> Any:
    """As Lightning chooses."""
    return datamodule if is_overridden(hook, datamodule) else module


def _validating_copies(
    module: LightningModule, datamodule: LightningDataModule
) -> tuple[LightningModule, LightningDataModule]:
    """They log nothing, and what they gather does not reach the real validation."""
    try:
        trainer = copy.copy(module.trainer)
    except RuntimeError:  # it has none yet
        trainer = Trainer(accelerator="cpu", devices=1, barebones=True, plugins=[LightningEnvironment()])
    trainer.state, trainer.loggers = copy.copy(trainer.state), []
    trainer.validating = True
    try:
        stand_in: Any = copy.deepcopy(module)
    except (RuntimeError, TypeError) as error:  # it holds a graph or a lock
        log.warning(f"Your module cannot be copied ({error}), so its validation_step is not checked against forward.")
        stand_in = copy.copy(module)
        for step in (*_STARTS, "validation_step"):
            setattr(stand_in, step, _nothing)
    datamodule = copy.copy(datamodule)
    stand_in.log = stand_in.log_dict = _nothing
    stand_in.trainer = datamodule.trainer = trainer
    trainer.datamodule = datamodule  # type: ignore[attr-defined]
    return stand_in, datamodule


def _nothing(*_: object, **__: object) -> None:
    pass


def _few_images(data: ImageDataModule) -> tuple[Any, Tensor, Tensor]:
    """A held-back batch from the loader, and its images as a step should get them and as evaluation has them."""
    if isinstance(data, OwnData):
        batch = data.held_back_batch(_IMAGES)
        return batch, batch[0].clone(), data.as_batch(batch).images
    batch = data.val_dataloader().dataset[data.splits.indices("val")[:_IMAGES]]
    return batch, batch.images / 255, batch.images / 255


def _transferred(batch: Any, module: LightningModule, datamodule: LightningDataModule, device: torch.device) -> Any:
    for hook in _HOOKS:
        arguments = (device, 0) if hook == "transfer_batch_to_device" else (0,)
        batch = getattr(_owner_of(hook, module, datamodule), hook)(batch, *arguments)
    return batch


def _validate(module: LightningModule, arguments: tuple[Any, ...]) -> None:
    try:
        module.validation_step(*arguments)
    except (AttributeError, TypeError, LookupError):  # it may need what the start of validation prepares
        for hook in _STARTS:
            getattr(module, hook)()
        module.validation_step(*arguments)


def _layer_inputs(module: nn.Module, name: str, run: Callable[[], object]) -> list[Tensor]:
    """Each input of the first layer with weights that `run` reaches. `name` is that of the user's method."""
    seen: dict[nn.Module, list[Tensor]] = {}

    def note(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        if inputs and isinstance(inputs[0], Tensor) and (layer in seen or not seen):
            seen.setdefault(layer, []).append(inputs[0].clone())

    with contextlib.ExitStack() as stack:
        for layer in module.modules():
            if not list(layer.children()) and list(layer.parameters()):
                stack.enter_context(layer.register_forward_pre_hook(note))
        stack.enter_context(torch.random.fork_rng(devices=[]))  # noise that `forward` adds is the same each time
        try:
            run()
        except Exception as error:  # whatever the user's code raises
            failure = f"Your {name} failed when it was tried on a few images before training: {error!r}."
            if not seen:
                raise DfcError(
                    f"{failure} So it is not known whether evaluation would see the same images. Prepare what it needs "
                    "in __init__, setup or on_validation_epoch_start."
                ) from error
            log.warning(f"{failure} It was checked up to there.")
    return next(iter(seen.values()), [])


def _holds(found: object, images: Tensor) -> bool:
    """Whether each of the images is among those found, beside which there may be further views."""
    if not isinstance(found, Tensor) or found.shape[1:] != images.shape[1:]:
        return False
    wanted, rows = (values.flatten(1).float().cpu() for values in (images, found))
    distances = torch.cdist(wanted, rows, compute_mode="donot_use_mm_for_euclid_dist")
    return bool((distances.amin(dim=1) <= _TOLERANCE * wanted.norm(dim=1)).all())
