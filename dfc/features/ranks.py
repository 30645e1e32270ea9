"""Sharing work between the processes of a DDP run. Without a process group there is one rank."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from torch import distributed

Item = TypeVar("Item")


def _is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def rank() -> int:
    """This process's number."""
    return distributed.get_rank() if _is_distributed() else 0


def world_size() -> int:
    """The number of ranks."""
    return distributed.get_world_size() if _is_distributed() else 1


def own_share(items: Sequence[Item]) -> Sequence[Item]:
    """This rank's items, taken in turn."""
    return items[rank() :: world_size()]


def of_every_rank(items: Iterable[Item]) -> Iterator[Item]:
    """All ranks' items. A lone rank's pass as they come, and are not held."""
    for share in [items] if world_size() == 1 else gather(list(items)):
        yield from share


def gather(item: Item) -> list[Item]:
    """Every rank's item, on every rank. As objects, because `all_gather` aborts on uneven shapes."""
    if world_size() == 1:
        return [item]
    items = [item] * world_size()
    distributed.all_gather_object(items, item)
    return items
