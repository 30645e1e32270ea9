"""Every use of Lightning's private names. The upper bound on Lightning in pyproject.toml is there for this file."""

from collections.abc import Callable

from lightning.pytorch import Trainer


def after_signal_handlers(trainer: Trainer, action: Callable[[], None]) -> None:
    """Call `action` once the Trainer has set its handlers. The next hook comes too late: a barrier lies between."""
    connector = trainer._signal_connector
    register = connector.register_signal_handlers

    def register_and_act() -> None:
        register()
        action()

    connector.register_signal_handlers = register_and_act  # type: ignore[method-assign]


def resume_at_next_epoch(trainer: Trainer) -> None:
    """Under max_steps, Lightning would re-enter the saved epoch, skip the next one's start and miscount its steps."""
    trainer.fit_loop._iteration_based_training = lambda: False  # type: ignore[method-assign]
