"""The calls that every kind of runtime builds on its own `generate`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextvars import copy_context
from functools import cached_property, partial
from typing import Any, TypeVar, Unpack, overload

from maskloop.runtime.intake.options import Options, validate
from maskloop.runtime.jobs.classify import Classifier, Examples, Labels
from maskloop.runtime.jobs.classify.task import Task, check_options, check_text, read_task
from maskloop.runtime.jobs.extract import ExtractOptions, extract
from maskloop.runtime.jobs.protocol import Generate, Means, Measure
from maskloop.runtime.threads import run_apart
from maskloop.types import Prompt, Result

T = TypeVar("T")


class Jobs(ABC):
    @abstractmethod
    async def generate(self, prompt: Prompt, *, output: object, **options: Unpack[Options]) -> Result[Any]: ...

    @abstractmethod
    async def _measure(self, prompt: Prompt, output: object, options: Options) -> Measure:
        """Counts a prompt of a few pages at most."""

    async def classify(
        self,
        text: str,
        labels: Labels,
        instructions: str | None = None,
        examples: Examples | None = None,
        many: bool = False,
        **options: Unpack[Options],
    ) -> Result[Any]:
        """The label that fits `text` best as `value`, and each label's probability in `probabilities`.

        `labels` is a list of strings, a mapping from them to descriptions, a `Literal`, or an Enum, whose member is
        then the value. `examples` are (text, label) pairs. With `many`, an example has a list of labels, `value` lists
        those that apply, in the labels' order, and each probability stands alone.

        The first call with a set of labels, instructions and examples measures the model's bias, and later calls reuse
        that. `usage` leaves that out. Labels are scored and not written, so nothing is overruled, and only the options
        `system`, `timeout`, `context`, `cache_salt` and `confidence` apply. The timeout is for the whole call.

        Cancelling the task cancels all its requests, and no other caller's. Raises `ValueError` for a bad argument.
        """
        checked = validate(options)
        check_options(checked)
        check_text(text)
        return await self._classify(text, read_task(labels, instructions, examples, many), checked)

    @overload
    async def extract(self, text: str, *, output: type[T], **options: Unpack[ExtractOptions]) -> Result[T]: ...
    @overload
    async def extract(self, text: str, *, output: object, **options: Unpack[ExtractOptions]) -> Result[Any]: ...
    async def extract(self, text: str, *, output: object, **options: Unpack[ExtractOptions]) -> Result[Any]:
        """Fill `output`, a type or a JSON Schema, from a document of any length, as the `instructions` say.

        The document is read in overlapping pieces of `piece_tokens`, all in one batch, whose answers are merged:

        - A list has the document's order, without the overlap's duplicates or items whose quote stands in for an
          invention. An item's own lists are joined too. Past `maxItems`, the surest items stay.
        - Where a list's items stand alike, as under headings, similar lines that gave no item are read again. Doubted
          records that stand otherwise, with no other values of their own, are dropped.
        - Any other value, or a union, comes from the surest piece, but first from one that really has it.
        - A doubted date that its piece lacks is null, if that is allowed.

        `result.spans` are offsets in `text`. A piece that fails is cut smaller, and if that fails too, so does the
        call. `timeout` is for the whole call, and `max_tokens` for each piece. A long call shows a bar on a terminal,
        unless `progress` is False.
        """
        return await extract(Means(self._one_call(), self._measure, self._apart), text, output, options)

    async def _apart(self, call: Callable[[], T]) -> T:
        return await run_apart(partial(copy_context().run, call))

    def _one_call(self) -> Generate:
        """`generate`, for the many requests of one job. Together they should take no more room than one caller's."""
        return self.generate

    async def _classify(self, text: str, task: Task, options: Options) -> Result[Any]:
        """The arguments have been checked."""
        return await self._classifier(text, task, options)

    @cached_property
    def _classifier(self) -> Classifier:
        return Classifier(self.generate)
