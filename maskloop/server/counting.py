"""Tokenising for a client that asks, off the event loop, and in turns with the model."""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import anyio.to_thread

from maskloop import limits
from maskloop.process import throttle
from maskloop.runtime.intake.options import validate
from maskloop.server.replies import SampledPrompt
from maskloop.server.service import Service

T = TypeVar("T")


async def prompt_tokens(service: Service, ask: SampledPrompt) -> list[int]:
    """The tokens that the prompt would be charged for, whether or not they fit the context."""
    encode = partial(service.runtime._intake.tokens, ask.prompt, ask.output, validate(ask.options))
    return await paced(service, encode, characters=len(repr(ask)))


async def paced(service: Service, work: Callable[[], T], *, characters: int) -> T:
    """Runs `work` on a thread, in the queue for long texts or in that for short ones.

    The work keeps its turn until it ends, even if its client leaves, so that no more than two ever run.
    """
    device = service.runtime._host.device
    turns = service.long_counts if characters > limits.SHORT_COUNT_CHARACTERS else service.short_counts
    throttled = partial(throttle.within, math.inf, work, lambda: device.is_busy, lambda: True)
    done = await anyio.to_thread.run_sync(throttled, limiter=turns)
    assert done is not None, "the work has no limit, and is always wanted"
    return done
