"""The scripted tokenizer, compiler and engine. The actors can't tell them from the real ones."""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, Protocol

import anyio

from maskloop import limits
from maskloop.engine.protocol import Adopt, Attach, Change, Close, Fault, Feed, Open, Pause, Progress, RequestId, Run
from maskloop.errors import MaskloopError, compile_fault, step_fault
from maskloop.grammar.protocol import GrammarSpec, SequenceSpec, Unconstrained, Vocabulary
from maskloop.grammar.tools.history import Dialect
from maskloop.testing import judge
from maskloop.testing.script import tokens
from maskloop.types import FinishReason, ToolCall

Work = Literal["intake", "compile", "step", "mask", "check"]

_WIDTH = 2**18
"""As wide as any real vocabulary, so that a program's `logit_bias` is in range."""


class World(Protocol):
    """Decides how long the doubles' work takes, and whether it fails."""

    async def do(self, work: Work, spec: GrammarSpec | None = None, rows: Sequence[RequestId] = ()) -> None: ...

    def mask_is_late(self, row: RequestId, spec: GrammarSpec) -> bool:
        """May raise the row's `MaskloopError`."""


class Tokenizer:
    vocabulary = Vocabulary([b""] * _WIDTH, frozenset())
    longest_token = 16
    drops_leading_space = False
    dialect = Dialect()

    @property
    def special_ids(self) -> Mapping[str, int]:
        return {}

    def encode_raw(self, text: str, most: float = math.inf) -> list[int]:
        return [zlib.crc32(token.encode(errors="replace")) % _WIDTH for token in tokens(text)]

    def encode_exact(self, text: str, most: float) -> list[int]:
        return self.encode_raw(text)

    def encode_chat(
        self, messages: list[dict[str, Any]], tools: object, most: int, *, think: bool, effort: str | None
    ) -> tuple[list[int], None]:
        return self.encode_raw("".join(f"{message['role']}: {message['content']}\n" for message in messages)), None


@dataclass(frozen=True)
class Grammar:
    spec: GrammarSpec
    world: World
    repairable = False

    @property
    def nbytes(self) -> int:
        return len(self.spec.text)

    def matcher(self, stop_ids: frozenset[int]) -> NoReturn:
        raise AssertionError("the scripted engine fills no masks")

    async def shortest(self, room: int) -> int:
        await self.world.do("check", self.spec)
        return 0

    async def check(self, text: str) -> list[ToolCall]:
        await self.world.do("check", self.spec)
        return judge.check(self.spec, text)


@dataclass(frozen=True)
class Compiler:
    world: World

    def start(self, spec: GrammarSpec) -> "Compilation":
        return Compilation(self.world, spec)


@dataclass(frozen=True)
class Compilation:
    """It keeps the slot to its end, so that a scenario decides the order of compiles."""

    world: World
    spec: GrammarSpec
    spent = 0.0

    async def run(self) -> Grammar:
        with anyio.move_on_after(limits.COMPILE_SECONDS) as deadline:
            await self.world.do("compile", self.spec)
        if deadline.cancelled_caught:
            raise compile_fault(self.spec.kind, f"took over {limits.COMPILE_SECONDS:g} s")
        judge.vet(self.spec)
        return Grammar(self.spec, self.world)

    def suspend(self) -> None:
        pass

    def close(self) -> None:
        pass


@dataclass(frozen=True, kw_only=True)
class ScriptedRow(SequenceSpec):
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
class _Row:
    spec: ScriptedRow
    unfed: int
    may_sample: bool
    grammar: object = None
    answered: int = 0
    cached: int = 0

    def adopt(self, tokens: int) -> None:
        self.unfed = len(self.spec.prompt) + self.answered - tokens
        self.cached = self.cached if self.answered else tokens


class Engine:
    """Like a real model, it keeps to a constraint only under that constraint's grammar."""

    def __init__(self, world: World) -> None:
        self.rows: dict[RequestId, _Row] = {}
        self._world = world
        self._passes = 0

    async def step(
        self, changes: Sequence[Change], feeds: Sequence[Feed], run: Run | None = None
    ) -> list[Progress | Fault]:
        for change in changes:
            match change:
                case Open(row, ScriptedRow() as spec):
                    self.rows[row] = _Row(spec, len(spec.prompt), isinstance(spec.guide, Unconstrained))
                case Attach(row, grammar):
                    self.rows[row].may_sample, self.rows[row].grammar = True, grammar
                case Adopt(row, _, tokens):
                    self.rows[row].adopt(tokens)
                case Pause(row, evict=True):
                    self.rows[row].unfed = len(self.rows[row].spec.prompt) + self.rows[row].answered
                case Close(row):
                    self.rows.pop(row, None)
        try:
            if feeds:
                await self._world.do("step", rows=[feed.row for feed in feeds])
        except Exception as error:
            return [Fault(feed.row, step_fault(error)) for feed in feeds]
        self._passes += any(feed.tokens for feed in feeds)
        reports: list[Progress | Fault] = []
        for feed in feeds:
            try:
                reports.append(self._advance(feed, self.rows[feed.row]))
            except MaskloopError as error:
                reports.append(Fault(feed.row, error))
        return reports

    def _advance(self, feed: Feed, row: _Row) -> Progress:
        spec, constraint = row.spec, row.spec.constraint
        row.unfed = max(row.unfed - feed.tokens, 0)
        text, finish, late, before = "", None, False, row.answered
        if row.may_sample and not row.unfed:
            late = isinstance(constraint, GrammarSpec) and self._world.mask_is_late(feed.row, constraint)
            if not late:
                text, finish = self._sample(row)
        finish = finish or ("length" if row.answered >= spec.max_tokens else None)
        return Progress(
            row=feed.row,
            unfed=row.unfed,
            tokens=(_WIDTH,) * (row.answered - before),  # In no prompt.
            text=text,
            completion_tokens=row.answered,
            cached_tokens=row.cached,
            forward_passes=row.answered,
            finish=finish,
            closed_early=finish == "stop" and spec.is_closed_early,
            scores=spec.scores if finish and 0 in spec.scores else (),
            passes=self._passes,
            slow=late,
        )

    def _sample(self, row: _Row) -> tuple[str, FinishReason | None]:
        spec = row.spec
        guided = row.grammar.spec if isinstance(row.grammar, Grammar) else Unconstrained()
        if guided != spec.constraint:
            return "Sure! Here is some free text.", "stop"
        text = spec.pieces[row.answered] if row.answered < len(spec.pieces) else ""
        row.answered, row.unfed = row.answered + 1, 1
        if spec.is_closed_early and row.answered == spec.max_tokens:
            return "".join(spec.pieces[row.answered - 1 :]), "stop"
        if not isinstance(spec.ending, MaskloopError):
            return text, spec.ending if row.answered >= len(spec.pieces) else None
        if not text:
            raise spec.ending
        return text, None
