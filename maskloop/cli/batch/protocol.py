"""What a run needs of its model, which is loaded here or served elsewhere."""

from collections.abc import Callable, Collection
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

from maskloop.cli.batch.lines import Answers, Line, ValidLine
from maskloop.cli.batch.records import Origin
from maskloop.client.api import Client
from maskloop.runtime.api import Runtime
from maskloop.runtime.bulk import BulkRunner


class OpenModel(Protocol):
    @property
    def runtime(self) -> Runtime | Client: ...

    @property
    def origin(self) -> Origin: ...

    @property
    def is_lost(self) -> bool:
        """Whether it is known that no line can be answered now."""

    def runner(self) -> BulkRunner[Any]: ...

    async def answer(self, line: ValidLine) -> Answers:
        """Raises `MaskloopError`."""


class Model(Protocol):
    def check(self, line: Line) -> None:
        """Raises `ArgumentError` if this model can't be asked such a line."""

    def sees_images(self) -> bool:
        """It loads no model."""

    def others(self, origins: Collection[Origin], *, to_prune: bool) -> set[Origin]:
        """The origins that are not this model. It makes sure of those whose answers will be deleted."""

    def difference(self, other: Origin) -> str:
        """How `other` differs from this model and what to do about it, as the end of a sentence."""

    def open(
        self, origins: Collection[Origin], refusal: Callable[[set[Origin]], Exception]
    ) -> AbstractAsyncContextManager[OpenModel]:
        """Raises the `refusal` of any of the `origins` that only now prove to be other models."""
