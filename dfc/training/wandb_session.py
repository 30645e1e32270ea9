"""A Weights & Biases run that never prompts, never raises and never waits for long."""

import logging
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 20
_FINISH_SECONDS = 300  # W&B's own default is to wait for ever
_LONGEST_NAME = 128


def locate(project: str | None, entity: str | None) -> tuple[str, str | None]:
    """The project and the entity. As in W&B's addresses, `team/project` names both."""
    team, _, given = (project or os.environ.get("WANDB_PROJECT") or "dfc").rstrip("/").rpartition("/")
    name = re.sub(r"[\\#?%:]", "-", given)[:_LONGEST_NAME] or "dfc"
    if name != given:
        log.warning(f"W&B allows no project called {given!r}, so it is {name!r}.")
    if team and entity not in (None, team):
        log.warning(f"The W&B project names the entity {team}, but {entity} is given too, and is used.")
    return name, entity or team or None


def _is_wanted_online() -> bool:
    """Whether the user is logged in, and has not asked to stay offline."""
    import wandb

    return os.environ.get("WANDB_MODE") not in ("offline", "dryrun") and wandb.login(prompt=False, verify=False)


def account() -> str | None:
    """The user's entity, from the server, or None if runs would not go online. It makes no run."""
    import wandb

    return wandb.Api(timeout=_CONNECT_SECONDS).default_entity if _is_wanted_online() else None


class WandbSession:
    """Online if that works, or else offline. If neither does, `run` is None and a warning has said why."""

    def __init__(self, **options: Any) -> None:
        self.run: Any = None
        self._has_warned = False
        with self.shielded():
            self.run = self._start_online(options) or self._start_offline(options)
            self.run.define_metric("epoch")
            self.run.define_metric("*", step_metric="epoch")

    @contextmanager
    def shielded(self) -> Iterator[None]:
        """A failure in the block loses what it would have logged, and nothing else."""
        try:
            yield
        except Exception as error:  # its service, its settings and the network each have their own kinds
            if not self._has_warned:
                log.warning(f"W&B has failed, and will lack some or all of this run, which goes on: {_reason(error)}")
            self._has_warned = True

    def finish(self, exit_code: int) -> None:
        """Upload what is left, for a limited time."""
        run, self.run = self.run, None
        if run is None:
            return
        upload = f"wandb sync --include-online {_quoted(Path(run.dir).parent)}"
        try:
            run.finish(exit_code=exit_code)
        except Exception as error:
            log.warning(f"W&B may lack the end of this run: {_reason(error)}\nTo upload it: {upload}")
            _forget_service()

    def _start_online(self, options: dict[str, Any]) -> Any:
        try:
            if not _is_wanted_online():
                return None
            run = _init(options)
        except Exception as error:
            log.warning(f"W&B could not be reached: {error}")
            _forget_service()
            return None
        log.info(f"W&B: {run.url}")
        return run

    def _start_offline(self, options: dict[str, Any]) -> Any:
        run = _init(options | {"mode": "offline"})
        folder = _quoted(Path(run.dir).parents[1])
        log.info(f"W&B is offline. To upload this run: wandb login && wandb sync {folder}/offline-run-*")
        return run


def _init(options: dict[str, Any]) -> Any:
    import wandb

    settings = wandb.Settings(
        silent=True,
        console="off",
        init_timeout=_CONNECT_SECONDS,
        finish_timeout=_FINISH_SECONDS,
        finish_timeout_raises=True,
    )
    # `resume` offline too: without it, uploading a resumed run's second part would start its curves again.
    return wandb.init(resume="allow", settings=settings, **options)


def _forget_service() -> None:
    """A start or a finish that failed keeps its run's ID in use in W&B's background process."""
    import wandb

    with suppress(Exception, SystemExit):  # it exits with the status of a background process that died
        wandb.teardown(exit_code=1)
    wandb.run = None  # or the next run of this process would be taken for it


def _reason(error: Exception) -> str:
    return str(error) or type(error).__name__


def _quoted(path: Path) -> str:
    return shlex.quote(str(path))
