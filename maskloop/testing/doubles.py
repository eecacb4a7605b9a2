"""The scripted compiler and engine, which hold scripted answers to their real constraints."""

import functools
import json
import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NoReturn

import anyio

from maskloop import limits
from maskloop.engine.protocol import Adopt, Attach, Change, Close, Fault, Feed, Open, Pause, Progress, RequestId, Run
from maskloop.errors import AnswerError, MaskloopError, compile_fault, step_fault
from maskloop.grammar.compile import lowering
from maskloop.grammar.match import checks
from maskloop.grammar.match.quotes.source import Source
from maskloop.grammar.match.quotes.spans import of_quotes
from maskloop.grammar.protocol import BYTES, GrammarSpec, SequenceSpec, Unconstrained
from maskloop.grammar.spec.constraint import Constraint
from maskloop.grammar.tools import parsing
from maskloop.testing.tokenizer import WIDTH
from maskloop.testing.world import InstantWorld, World
from maskloop.types import FinishReason, Span, ToolCall

if TYPE_CHECKING:
    from maskloop.grammar.compile.compiler import LoadedGrammar

(_STOP,) = BYTES.stop_ids
_CLOSERS = list(b'}]",):@.1nat')
_PRINTABLE = range(33, 127)
_WALKS = 40
_LONGEST_WALK = 2000


@dataclass(frozen=True)
class ScriptedGrammar:
    spec: GrammarSpec
    world: World | InstantWorld
    repairable = False

    @property
    def nbytes(self) -> int:
        return len(self.spec.text)

    def matcher(self, stop_ids: frozenset[int], source: str | None) -> NoReturn:
        raise AssertionError("the scripted engine fills no masks")

    async def check_prefill(self, prefill: Sequence[int], source: str | None) -> None:
        """These tokens have no text, so a prefill that doesn't fit shows only in the final check."""
        await self.world.do("check", self.spec)

    async def shortest(self, room: int, source: str | None, prefill: Sequence[int]) -> int:
        await self.world.do("check", self.spec)
        return 0

    async def check(self, text: str, source: str | None) -> list[ToolCall]:
        await self.world.do("check", self.spec)
        return check(self.spec, text, source)

    async def spans(self, text: str, source: str) -> dict[str, Span]:
        return of_quotes(self.spec, text, Source(source))


@dataclass(frozen=True)
class ScriptedCompiler:
    world: World | InstantWorld

    def start(self, spec: GrammarSpec) -> "ScriptedCompilation":
        return ScriptedCompilation(self.world, spec)


@dataclass(frozen=True)
class ScriptedCompilation:
    """A compile keeps the slot to its end, so that a scenario decides the order of compiles."""

    world: World | InstantWorld
    spec: GrammarSpec
    spent = 0.0

    async def run(self) -> ScriptedGrammar:
        with anyio.move_on_after(limits.COMPILE_SECONDS) as deadline:
            await self.world.do("compile", self.spec)
        if deadline.cancelled_caught:
            raise compile_fault(self.spec.kind, f"took over {limits.COMPILE_SECONDS:g} s")
        vet(self.spec)
        return ScriptedGrammar(self.spec, self.world)

    def suspend(self) -> None:
        pass

    def close(self) -> None:
        pass


@dataclass(frozen=True, kw_only=True)
class ScriptedSpec(SequenceSpec):
    """What the real engine would be told of a request, and the answer that the script gives it."""

    pieces: Sequence[str]
    """The answer, a token at a time."""
    ending: FinishReason | MaskloopError
    constraint: GrammarSpec | Unconstrained
    scores: tuple[float, ...] = ()

    @property
    def is_closed_early(self) -> bool:
        """Nothing here can shorten an answer, so the scripted one stands for what closing would make of it."""
        return self.closes and self.ending == "stop" and len(self.pieces) > self.max_tokens


@dataclass
class _ScriptedSequence:
    """Like a real model, it keeps to a constraint only under that constraint's grammar."""

    spec: ScriptedSpec
    unfed: int
    may_sample: bool
    grammar: object = None
    answered: int = 0
    cached: int = 0
    slow: bool = False
    finish: FinishReason | None = None
    new_text: str = ""
    new_tokens: int = 0

    def rewind(self, cached: int) -> None:
        self.unfed = len(self.spec.prompt) + self.answered - cached

    def sample(self) -> None:
        spec = self.spec
        if (self.grammar.spec if isinstance(self.grammar, ScriptedGrammar) else Unconstrained()) != spec.constraint:
            self.new_text, self.finish = "Sure! Here is some free text.", "stop"
            return
        text = spec.pieces[self.answered] if self.answered < len(spec.pieces) else ""
        self.answered, self.new_tokens, self.unfed = self.answered + 1, self.new_tokens + 1, 1
        if spec.is_closed_early and self.answered == spec.max_tokens:
            text, self.finish = "".join(spec.pieces[self.answered - 1 :]), "stop"
        elif not isinstance(spec.ending, MaskloopError):
            self.finish = spec.ending if self.answered >= len(spec.pieces) else None
        elif not text:
            raise spec.ending
        self.new_text += text
        self.finish = self.finish or ("length" if self.answered >= spec.max_tokens else None)

    def report(self, row: RequestId, passes: int) -> Progress:
        text, count, self.new_text, self.new_tokens = self.new_text, self.new_tokens, "", 0
        return Progress(
            row=row,
            unfed=self.unfed,
            tokens=(WIDTH,) * count,  # No prompt has this token.
            text=text,
            completion_tokens=self.answered,
            cached_tokens=self.cached,
            forward_passes=self.answered,
            finish=self.finish,
            closed_early=self.finish == "stop" and self.spec.is_closed_early,
            scores=self.spec.scores if self.finish and 0 in self.spec.scores else (),
            passes=passes,
            slow=self.slow,
        )


class ScriptedEngine:
    """It takes runs of steps as the real engine does, and each step of a run is a step of the world's."""

    def __init__(self, world: World | InstantWorld) -> None:
        self.rows: dict[RequestId, _ScriptedSequence] = {}
        self._world = world
        self._passes = 0

    async def step(
        self, changes: Sequence[Change], feeds: Sequence[Feed], run: Run | None = None
    ) -> list[Progress | Fault]:
        for change in changes:
            self._apply(change)
        fed = {feed.row: self.rows[feed.row] for feed in feeds}
        before = {id_: (row.answered, row.slow) for id_, row in fed.items()}

        def needs_decision(id_: RequestId, tokens: int) -> bool:
            row, (answered, slow) = fed[id_], before[id_]
            return bool(row.finish) or row.slow != slow or row.answered >= answered + (tokens if answered else 1)

        while True:
            faults = await self._advance(feeds) if feeds else {}
            if faults or run is None or run.ended or any(needs_decision(id_, run.tokens) for id_ in fed):
                return [faults.get(id_) or row.report(id_, self._passes) for id_, row in fed.items()]
            streamed = [(id_, row) for id_, row in fed.items() if row.spec.streamed and row.new_text]
            if news := [row.report(id_, self._passes) for id_, row in streamed]:
                run.deliver(news)
            feeds = [replace(feed, tokens=fed[feed.row].unfed) for feed in feeds]

    def _apply(self, change: Change) -> None:
        match change:
            case Open(id_, ScriptedSpec() as spec):
                self.rows[id_] = _ScriptedSequence(spec, len(spec.prompt), isinstance(spec.guide, Unconstrained))
            case Attach(id_, grammar):
                self.rows[id_].may_sample, self.rows[id_].grammar = True, grammar
            case Adopt(id_, _, tokens):
                (row := self.rows[id_]).rewind(tokens)
                row.cached = row.cached if row.answered else tokens
            case Pause(id_, evict=True):
                self.rows[id_].rewind(0)
            case Close(id_):
                self.rows.pop(id_, None)

    async def _advance(self, feeds: Sequence[Feed]) -> dict[RequestId, Fault]:
        try:
            await self._world.do("step", rows=[feed.row for feed in feeds])
        except Exception as error:
            return {feed.row: Fault(feed.row, step_fault(error)) for feed in feeds}
        self._passes += any(feed.tokens for feed in feeds)
        faults = {}
        for feed in feeds:
            row = self.rows[feed.row]
            row.unfed, row.slow = max(row.unfed - feed.tokens, 0), False
            try:
                if row.may_sample and not row.unfed:
                    constraint = row.spec.constraint
                    row.slow = isinstance(constraint, GrammarSpec) and self._world.mask_is_late(feed.row, constraint)
                    if not row.slow:
                        row.sample()
            except MaskloopError as error:
                faults[feed.row] = Fault(feed.row, error)
        return faults


@functools.lru_cache(1024)
def vet(spec: GrammarSpec) -> None:
    """Raises `ConstraintError` if the constraint is malformed. A test's own are trusted, so no worker is needed."""
    if spec.kind in lowering.KINDS:
        lowering.vet(spec)
    else:
        _grammar(spec)


def check(spec: GrammarSpec, text: str, source: str | None = None) -> list[ToolCall]:
    """Raises `AnswerError` unless the constraint accepts `text`. Gives the calls that it makes."""
    if spec.kind == "tools":
        return parsing.check(spec, text, source)
    if spec.kind in ("schema", "regex"):
        checks.check(spec, text, source)
    elif not (text in json.loads(spec.text) if spec.kind == "choice" else _grammar(spec).admits(text)):
        raise AnswerError(f"the scripted answer {text!r:.80} doesn't fit the {spec.kind}", text)
    return []


def example(constraint: Constraint) -> str:
    """Makes up a short answer, the same each time, for a simulation with no script. Raises `ConstraintError`."""
    spec = constraint.spec
    if spec.kind == "choice":
        return str(json.loads(spec.text)[0])
    for attempt in range(_WALKS):
        with suppress(AnswerError):
            check(spec, text := _walk(spec, attempt))
            constraint.value(text)
            return text
    raise AssertionError(f"found no answer for the {spec.kind} {spec.text!r:.80}; script one")


@functools.lru_cache(1024)
def _walk(spec: GrammarSpec, attempt: int) -> str:
    """The first walk closes whatever is open as soon as it can. Later ones wander more."""
    matcher, rng = _grammar(spec).matcher(), random.Random(attempt)
    while not matcher.terminated and len(matcher.tokens) < _LONGEST_WALK:
        wanders = rng.random() < attempt / _WALKS
        first = rng.sample(_PRINTABLE, len(_PRINTABLE)) if wanders else _CLOSERS
        if not any(map(matcher.accept, [_STOP] * bool(matcher.tokens) + [*first, *_PRINTABLE, *range(_STOP + 1)])):
            break
    return bytes(token for token in matcher.tokens if token != _STOP).decode(errors="replace")


@functools.lru_cache(256)
def _grammar(spec: GrammarSpec) -> "LoadedGrammar":
    """xgrammar takes seconds to import, so it is used only where nothing lighter will do."""
    from maskloop.grammar.compile.compiler import Compiler

    return Compiler(BYTES).compile(spec)
