"""Lightning's `--optimizer` and `--lr_scheduler`, in the place of a module's own."""

from dataclasses import dataclass
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LightningCLI, instantiate_class
from torch.optim import Optimizer

from dfc.errors import DfcError
from dfc.models.base import ClassifierModule


@dataclass
class ChosenOptimizers:
    """Each a class_path with its init_args. As in Lightning, `optimizer` alone keeps a constant rate."""

    module: LightningModule
    optimizer: dict[str, Any] | None
    scheduler: dict[str, Any] | None

    def configure(self) -> Any:
        """Stands for the module's `configure_optimizers`."""
        try:
            optimizer = self._optimizer()
            scheduler = instantiate_class(optimizer, self.scheduler) if self.scheduler else None
        except (TypeError, ValueError) as error:
            raise DfcError(f"--optimizer or --lr_scheduler cannot be built: {error}") from error
        return LightningCLI.configure_optimizers(self.module, optimizer, scheduler)

    def _optimizer(self) -> Optimizer:
        module = self.module
        if self.optimizer:
            groups = module.parameter_groups() if isinstance(module, ClassifierModule) else module.parameters()
            return instantiate_class(groups, self.optimizer)
        own = (
            module.build_optimizer()
            if isinstance(module, ClassifierModule)
            else type(module).configure_optimizers(module)
        )
        if not isinstance(own, Optimizer):
            raise DfcError(
                "Your module returns more than one optimiser or a schedule, so --lr_scheduler needs --optimizer."
            )
        return own
