"""The requests that one call to `classify` makes, and the result that it makes of them."""

import hashlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import anyio

from maskloop import limits
from maskloop.errors import DeadlineError, ModelError
from maskloop.runtime.intake.options import Options, validate
from maskloop.runtime.jobs.classify import calibration
from maskloop.runtime.jobs.classify.cache import SharedCache
from maskloop.runtime.jobs.classify.calibration import PLAIN_TEXTS, Scores, Thresholds
from maskloop.runtime.jobs.classify.prompts import Prompts, Question
from maskloop.runtime.jobs.classify.task import Task
from maskloop.runtime.jobs.protocol import Generate
from maskloop.runtime.jobs.requests import at_once, total
from maskloop.types import Choice, Confidence, Result, Usage


class Classifier:
    """Classifies with one model, whose calibrations it keeps. Any thread or event loop may call it."""

    def __init__(self, generate: Generate) -> None:
        self._generate = generate
        self._biases = SharedCache[tuple[Scores, Scores]](limits.KEPT_CALIBRATIONS)
        self._thresholds = SharedCache[Thresholds](limits.KEPT_CALIBRATIONS)

    async def __call__(self, text: str, task: Task, options: Options, /) -> Result[Any]:
        passed = validate({name: options.get(name) for name in ("system", "context", "cache_salt")})
        scorer, prompts, key = _Scorer(self._generate, passed), Prompts(task), _key(task, options)
        with anyio.move_on_after(timeout := options.get("timeout")):
            if task.many:
                thresholds = await self._thresholds.get(key, partial(_measure_thresholds, scorer, prompts, task))
                scored = await scorer.score(prompts.each(text))
                found = thresholds.probabilities([each.odds for each in scored])
            else:
                biases = await self._biases.get(key, partial(_measure_biases, scorer, prompts, task))
                unlisted, listed = scored = await scorer.score([prompts.open(text), prompts.listed(text)])
                found = calibration.shares(unlisted.scores, listed.scores, biases)
            return _result(task, dict(zip(task.names, found, strict=True)), [each.usage for each in scored], options)
        raise DeadlineError(f"the call to classify did not end within its timeout of {timeout:g} s")


def confidences(probabilities: Mapping[str, float], chosen: Sequence[str]) -> dict[str, Confidence]:
    """For many labels: the confidence in each that was chosen, and under "" that every label was decided rightly."""
    whole = math.prod(share if name in chosen else 1 - share for name, share in probabilities.items())
    by_pointer = {"": whole} | {f"/{index}": probabilities[name] for index, name in enumerate(chosen)}
    return {place: Confidence(probability=share, masked=0.0) for place, share in by_pointer.items()}


class _Scored(NamedTuple):
    scores: list[float]
    """The log-probability of each of the question's answers."""
    usage: Usage

    @property
    def odds(self) -> float:
        yes, no = self.scores
        return yes - no


class _Scorer(NamedTuple):
    generate: Generate
    options: Options

    async def score(self, questions: Iterable[Question]) -> list[_Scored]:
        return await at_once(self._ask, questions, limits.CLASSIFY_REQUESTS)

    async def _ask(self, question: Question) -> _Scored:
        # Every option is scored however little is written, so one token spares the passes that would write the rest.
        options = self.options | {"confidence": True, "describe": False, "max_tokens": 1}
        result = await self.generate(question.messages, output=Choice(question.answers), **options)
        shares = [(result.probabilities or {}).get(answer, math.nan) for answer in question.answers]
        if not all(map(math.isfinite, shares)):
            raise ModelError("the model gave no probabilities for the labels, so the text can't be classified")
        return _Scored(calibration.logarithms(shares), result.usage)


async def _measure_biases(scorer: _Scorer, prompts: Prompts, task: Task) -> tuple[Scores, Scores]:
    names = task.names
    own = {index: prompts.about(names[index]) for index in calibration.sampled(len(names))}

    async def bias(question: Callable[[str], Question]) -> Scores:
        scores = [each.scores for each in await scorer.score(map(question, [*own.values(), *PLAIN_TEXTS]))]
        return calibration.bias(scores[len(own) :], dict(zip(own, scores, strict=False)))

    return await bias(prompts.open), await bias(prompts.listed)


async def _measure_thresholds(scorer: _Scorer, prompts: Prompts, task: Task) -> Thresholds:
    plain = [[each.odds for each in await scorer.score(prompts.each(text))] for text in PLAIN_TEXTS]
    own = await scorer.score(prompts.whether(prompts.about(name), name) for name in task.names)
    return calibration.thresholds(plain, [each.odds for each in own])


def _key(task: Task, options: Options) -> bytes:
    """A digest, so that the cache holds no examples. With the salt in it, no user can time another's labels."""
    parts = (task.names, task.descriptions, task.instructions, task.examples)
    return hashlib.blake2b(ascii((parts, options.get("system"), options.get("cache_salt") or None)).encode()).digest()


def _result(task: Task, probabilities: dict[str, float], usages: list[Usage], options: Options) -> Result[Any]:
    if task.many:
        chosen = [name for name, share in probabilities.items() if share > 0.5]
        confidence = confidences(probabilities, chosen)
    else:
        chosen = [max(probabilities, key=probabilities.__getitem__)]
        confidence = {"": Confidence(probability=probabilities[chosen[0]], masked=0.0)}
    text, value = task.answer(chosen)
    return Result(
        text=text,
        value=value,
        finish_reason="stop",
        usage=total(usages),
        logprobs=None,
        confidence=confidence if options.get("confidence", True) else None,
        probabilities=probabilities,
    )
