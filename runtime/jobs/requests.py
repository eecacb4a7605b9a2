"""The many requests of one job: running them together, and adding up what they cost."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import fields
from typing import TypeVar

import anyio
import anyio.lowlevel

from maskloop.types import Usage

T = TypeVar("T")
V = TypeVar("V")


async def at_once(work: Callable[[T], Awaitable[V]], items: Iterable[T], most: int) -> list[V]:
    """The work's value for each item, in their order. Items are read lazily, and `most` of them run at a time.

    The first error cancels the rest, and is raised as it is.
    """
    numbered, values, errors = enumerate(items), dict[int, V](), list[Exception]()

    async def run(spare: int) -> None:
        """A task starts the next once it has an item, so the event loop goes on between one start and another."""
        await anyio.lowlevel.checkpoint_if_cancelled()
        try:
            for index, item in numbered:
                if spare:
                    tasks.start_soon(run, spare - 1)
                    spare = 0
                values[index] = await work(item)
        except Exception as error:
            errors.append(error)
            tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run, most - 1)
    if errors:
        raise errors[0]
    return [values[index] for index in range(len(values))]


def total(usages: Sequence[Usage]) -> Usage:
    return Usage(**{field.name: sum(getattr(usage, field.name) for usage in usages) for field in fields(Usage)})
