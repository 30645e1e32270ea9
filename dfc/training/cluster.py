"""Who starts the ranks: torchrun, srun, or else Lightning. Processes that would not form one run are refused."""

import os
import re
import signal

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from dfc.errors import DfcError


class SrunTasks(SLURMEnvironment):
    """The tasks of one srun, however they were counted out. Lightning accepts only --ntasks-per-node."""

    def __init__(self) -> None:
        self.auto_requeue = False  # its checkpoints are shared by all runs of a root
        self.requeue_signal = signal.SIGUSR1

    def world_size(self) -> int:
        return int(os.environ["SLURM_STEP_NUM_TASKS"])

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """`check_processes` has done so, by the step's counts rather than the whole allocation's."""


def choose_environment() -> ClusterEnvironment | None:
    """None leaves it to Lightning, which would take any process in a SLURM allocation for a task of srun."""
    if TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    if _is_one_of_sruns_tasks():
        return SrunTasks()
    return LightningEnvironment() if "SLURM_NTASKS" in os.environ else None


def check_processes(trainer: Trainer, environment: ClusterEnvironment | None) -> None:
    """Lightning checks nothing with one device, and each process that was started would then train alone."""
    if isinstance(environment, TorchElasticEnvironment):
        on_this_node = int(os.environ["LOCAL_WORLD_SIZE"])
        _compare(trainer, "torchrun", "--nproc-per-node", [on_this_node] * (environment.world_size() // on_this_node))
    elif isinstance(environment, SrunTasks):
        _compare(trainer, "srun", "--ntasks-per-node", _tasks_by_node())
    elif environment is not None and trainer.num_nodes > 1 and not _is_placed_by_hand():
        raise DfcError(
            f"--trainer.num_nodes is {trainer.num_nodes}, but SLURM started one process, which would wait for ever. "
            f"Start the command with `srun --nodes {trainer.num_nodes} --ntasks-per-node {trainer.num_devices}`."
        )


def _is_placed_by_hand() -> bool:
    return "NODE_RANK" in os.environ


def _is_one_of_sruns_tasks() -> bool:
    """A batch script has SLURM_NTASKS too, but is no step. With a terminal, the first task alone runs the command."""
    is_in_step = "SLURM_NTASKS" in os.environ and int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1
    return is_in_step and "SLURM_PTY_PORT" not in os.environ and not _is_placed_by_hand()


def _tasks_by_node() -> list[int]:
    """SLURM writes [4, 4, 1] as `4(x2),1`."""
    stretches = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])
    return [int(tasks) for tasks, nodes in stretches for _ in range(int(nodes or 1))]


def _compare(trainer: Trainer, launcher: str, option: str, started: list[int]) -> None:
    if started == [trainer.num_devices] * trainer.num_nodes:
        return
    if len(set(started)) > 1:
        raise DfcError(
            f"{launcher} started {started} processes on its nodes, but all need the same number. Set {option}."
        )
    raise DfcError(
        f"{launcher} started {started[0]} process(es) on each of {len(started)} node(s), but the Trainer has "
        f"{trainer.num_devices} device(s) on each of {trainer.num_nodes}. Give --trainer.devices {started[0]} "
        f"--trainer.num_nodes {len(started)}, or change {launcher}'s {option}. Each process must see all of its "
        "node's GPUs. For separate runs, use `dfc sweep`."
    )
