"""Lightning's `--optimizer` and `--lr_scheduler`, in the place of a module's own."""

from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LightningCLI, instantiate_class
from torch.optim import Optimizer

from dfc.errors import DfcError
from dfc.models.base import ClassifierModule


def configure_chosen(module: LightningModule, optimizer: dict | None, scheduler: dict | None) -> Any:
    """Stands for `configure_optimizers`. As in Lightning, an `optimizer` alone keeps a constant rate."""
    try:
        built = _optimizer(module, optimizer)
        schedule = instantiate_class(built, scheduler) if scheduler else None
    except (TypeError, ValueError) as error:
        raise DfcError(f"--optimizer or --lr_scheduler cannot be built: {error}") from error
    return LightningCLI.configure_optimizers(module, built, schedule)


def _optimizer(module: LightningModule, chosen: dict | None) -> Optimizer:
    if isinstance(module, ClassifierModule):
        return instantiate_class(module.parameter_groups(), chosen) if chosen else module.build_optimizer()
    own = instantiate_class(module.parameters(), chosen) if chosen else type(module).configure_optimizers(module)
    if not isinstance(own, Optimizer):
        raise DfcError(
            "Your module returns more than one optimiser or a schedule, so --lr_scheduler needs --optimizer."
        )
    return own
