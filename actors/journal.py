"""A request's phases: which it is in, and how long each took. The queue and the compile overlap with the rest."""

from collections.abc import Callable
from typing import Any, Literal

import anyio

from maskloop.engine.protocol import RequestId
from maskloop.log import logger
from maskloop.types import Result

Phase = Literal["admission", "queue", "compile", "prefill", "decode", "paused", "delivery"]

Observer = Callable[[RequestId, str], None]
"""Hears each phase as it begins, and then how the request ended."""


class Journal:
    """It logs names and numbers. An error's message can quote the prompt or the answer, so it logs only the type."""

    def __init__(self, request: RequestId, observe: Observer | None) -> None:
        self.current: dict[Phase, float] = {}
        self._request = request
        self._observe = observe
        self._started = anyio.current_time()
        self._seconds: dict[Phase, float] = {}
        self._log = logger().bind(request=request)

    def enter(self, phase: Phase, *, leaving: Phase | None = None) -> None:
        if leaving:
            self.leave(leaving)
        self.current[phase] = anyio.current_time()
        self._log.debug("phase began", phase=phase)
        if self._observe:
            self._observe(self._request, phase)

    def leave(self, *phases: Phase) -> None:
        for phase in phases:
            if phase in self.current:
                self._seconds[phase] = self._seconds.get(phase, 0) + anyio.current_time() - self.current.pop(phase)

    def end(self, ending: str, outcome: Result[Any] | Exception) -> None:
        details: dict[str, Any] = {"phase": "+".join(self.current)}
        if isinstance(outcome, Result):
            usage = outcome.usage
            details = {"prompt_tokens": usage.prompt_tokens, "completion_tokens": usage.completion_tokens}
        elif ending == "error":
            details["error"] = type(outcome).__name__
        self.leave(*self.current)
        times = {f"{phase}_ms": seconds for phase, seconds in self._seconds.items()}
        times["total_ms"] = anyio.current_time() - self._started
        if self._observe:
            self._observe(self._request, ending)
        self._log.info("request ended", outcome=ending, **details, **{k: round(s * 1e3, 1) for k, s in times.items()})
