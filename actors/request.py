"""RequestActor: owns one request, from validation to the last token. `_serve` is a request's whole life."""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, Protocol

import anyio

from maskloop import limits
from maskloop.actors import messages
from maskloop.actors.messages import Addresses, Answer, GrammarPhase, Mailbox, Outcome, ToRequest
from maskloop.actors.policy.admission import Seat
from maskloop.actors.policy.fairness import Party
from maskloop.engine.protocol import Attach, Fault, Progress, RequestId
from maskloop.errors import (
    IncompleteError,
    MaskloopError,
    TooFewTokensError,
    UnavailableError,
    request_fault,
    timeout_fault,
)
from maskloop.grammar.protocol import Grammar, GrammarSpec, SequenceSpec, Unconstrained
from maskloop.images.tiles import Tile
from maskloop.types import CallPiece, Chunk, Confidence, Logprob, Result, Span, ToolCall, Usage, with_partial


class CallReader(Protocol):
    """Tells what a model says from the calls that it makes, as the text comes."""

    def feed(self, text: str) -> tuple[str, Sequence[CallPiece]]: ...

    def finish(self, calls: Sequence[ToolCall]) -> tuple[str, Sequence[CallPiece]]:
        """Returns what was held back, given the calls that the final check found."""


class ValidRequest(Protocol):
    """A request that has been validated and tokenised. The runtime makes it, and a simulation can replace it."""

    @property
    def row(self) -> SequenceSpec: ...

    @property
    def grammar(self) -> GrammarSpec | Unconstrained: ...

    @property
    def prefill(self) -> str:
        """The start of the answer, if the caller wrote it."""

    async def tiles(self) -> tuple[Tile, ...]:
        """Decodes the prompt's images, or raises `ArgumentError`."""

    def call_reader(self) -> CallReader | None:
        """Returns None if no tool may be called."""

    async def value(self, text: str, calls: Sequence[ToolCall]) -> Any:
        """Turns an answer that has passed its grammar's check into the caller's type, or raises `AnswerError`."""

    def partials(self) -> Callable[[str], Callable[[], Any]]:
        """Returns a reader for one stream, which takes each chunk's text and gives what makes its `partial`."""

    async def confidence(self, text: str, last: Progress) -> tuple[dict[str, Confidence], dict[str, float] | None]:
        """The confidence in each value of the text that the grammar saw, and each option's probability."""


@dataclass(frozen=True)
class Order:
    """What a caller asks of the runtime, before any of it is validated."""

    prepare: Callable[[], Awaitable[ValidRequest]]
    timeout: float | None = None
    streamed: bool = False
    """Somebody reads the answer as it comes."""
    patient: bool = False
    """The caller would rather wait than be refused."""
    party: Party = field(default_factory=Party)


class RowPhase(Enum):
    """How far the request's row has got. Its compile goes on beside the first two phases. Logs show the values."""

    ADMISSION = "admission"
    PREFILL = "prefill"
    DECODE = "decode"
    PAUSED = "paused"
    DELIVERY = "delivery"


class RequestActor:
    """`observe` is called after each change of phase, and when the request has ended."""

    def __init__(
        self, id_: RequestId, order: Order, others: Addresses, observe: Callable[["RequestActor"], None]
    ) -> None:
        self.id = id_
        self.answer = Answer()
        self.row_phase: RowPhase | None = None
        """A row that has finished its prefill, and waits for its grammar, is in no phase."""
        self.grammar_phase: GrammarPhase | None = None
        self.cancelled = False
        self.ending = ""
        """How the request ended, in the log's words."""
        self._order = order
        self._others = others
        self._observe = observe
        self._inbox = Mailbox[ToRequest]()
        deadline = math.inf if order.timeout is None else anyio.current_time() + order.timeout
        self._scope = anyio.CancelScope(deadline=deadline)

    @property
    def phases(self) -> list[str]:
        return [phase.value for phase in (self.row_phase, self.grammar_phase) if phase and not self.ending]

    def cancel(self) -> None:
        """This never waits, so a task that is being cancelled can call it. It does nothing to an ended request."""
        if self.answer.outcome is None:
            self.cancelled = True
            self._scope.cancel()

    async def __aenter__(self) -> Answer:
        """When the caller leaves the block, it cancels the request and waits the few turns that this takes."""
        return self.answer

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if not self.answer.owner.is_here:
            return
        self.cancel()
        if kind is not GeneratorExit:  # A coroutine that is being closed may not wait.
            with anyio.CancelScope(shield=True):
                await self.answer.wait()

    async def run(self) -> None:
        """However the request ends, everything is released and the caller gets an outcome."""
        try:
            with self._inbox, self._scope:
                result = await self._serve()
                self.end(result.finish_reason, result)
            if self.cancelled:
                self.end("cancelled", IncompleteError("the request was cancelled before its answer ended"))
            elif self._scope.cancelled_caught:
                assert self._order.timeout is not None
                self.end("timeout", timeout_fault(self._order.timeout))
        except MaskloopError as error:
            self.end("error", error)
        except Exception as error:
            self.end("error", request_fault(error))
        finally:
            self.close()

    def close(self) -> None:
        self.end("closed", UnavailableError("the runtime closed before the answer ended"))

    def end(self, ending: str, outcome: Outcome) -> None:
        """Only the first ending counts. The other actors hear of it before the caller does."""
        if self.answer.outcome is None:
            self.ending = ending
            self._release()
            self.answer.end(outcome)
            self._observe(self)

    def _release(self) -> None:
        for inbox in (self._others.batch, self._others.compile, self._others.sizing):
            inbox.send(messages.Release(self.id))

    def _enter(self, row_phase: RowPhase | None, grammar_phase: GrammarPhase | None = None) -> None:
        self.row_phase, self.grammar_phase = row_phase, grammar_phase
        if not self.ending:  # The runtime can close a request whose task has yet to hear of it.
            self._observe(self)

    async def _serve(self) -> Result[Any]:
        self._enter(RowPhase.ADMISSION)
        request = await self._order.prepare()
        grammar = await self._join(request)
        self.answer.start()
        parts = _AnswerParts(request, streamed=self._order.streamed)
        last, seconds = await self._decode(parts)
        self._release()
        self._enter(RowPhase.DELIVERY)
        # An answer that has ended by itself is checked against its whole constraint.
        assert last.finish is not None
        written, sampling, finished = "".join(parts.written), request.row.sampling, last.finish == "stop"
        found, spans = await _checked(grammar, written, request.row.source) if finished else ((), {})
        chunk, calls = parts.finish(found)
        text = "".join(parts.text)
        value = await request.value(text, calls) if finished else text
        confidence, probabilities = await request.confidence(written, last) if sampling.confidence else (None, None)
        self.answer.write(chunk)
        return Result(
            text=text,
            thinking="".join(parts.thinking) or None,
            tool_calls=calls,
            finish_reason="tool_calls" if calls else last.finish,
            usage=Usage(
                prompt_tokens=len(request.row.prompt),
                completion_tokens=last.completion_tokens,
                cached_tokens=last.cached_tokens,
                forward_passes=last.forward_passes,
                thinking_tokens=last.thinking_tokens,
            ),
            logprobs=None if sampling.logprobs is None else tuple(parts.logprobs),
            closed_early=last.closed_early,
            overruled=dict(last.overruled),
            confidence=confidence,
            probabilities=probabilities,
            spans=spans,
            value=value,
            _decode_seconds=seconds,
            _prefill=request.prefill,
            _stop=last.stop,
        )

    async def _join(self, request: ValidRequest) -> Grammar | Unconstrained:
        """Compiles beside admission and the prefill. The row can't sample until it is sent its grammar."""
        row = request.row
        grammar: Grammar | GrammarSpec | Unconstrained = request.grammar
        party = replace(self._order.party, caller=(*self._order.party.caller, row.scope))
        if isinstance(grammar, GrammarSpec):
            want = messages.WantGrammar(self.id, grammar, self._inbox, self._order.patient, party.caller)
            self._others.compile.send(want)
        self._others.sizing.send(messages.Admit(self.id, row, isinstance(grammar, GrammarSpec), self._inbox, party))
        while self.row_phase is RowPhase.ADMISSION or isinstance(grammar, GrammarSpec):
            match await self._inbox.receive():
                case messages.Admitted(max_tokens):
                    overrun = row.overrun if max_tokens == row.max_tokens else 0  # A limit set by memory is strict.
                    row = replace(row, max_tokens=max_tokens, overrun=overrun, streamed=self._order.streamed)
                    row = replace(row, tiles=await request.tiles()) if row.image_bytes.held else row
                    self._others.batch.send(messages.Join(self.id, row, self._inbox))
                    self._enter(RowPhase.PREFILL, self.grammar_phase)
                case GrammarPhase() as phase:
                    self._enter(self.row_phase, phase)
                case messages.Compiled(grammar):
                    self._enter(self.row_phase)
                    self._others.sizing.send(messages.HasGrammar(self.id))
                case Progress(unfed=0):
                    self._enter(None, self.grammar_phase)
                case Fault(_, error):
                    raise error
        if not isinstance(grammar, Unconstrained):
            if row.prefill:
                await grammar.check_prefill(row.prefill, row.source)
            self._others.batch.send(Attach(self.id, grammar, await _shortest(row, grammar) if row.closes else 0))
        if self.row_phase is None:
            self._enter(RowPhase.DECODE)
        return grammar

    async def _decode(self, parts: "_AnswerParts") -> tuple[Progress, float]:
        """Relays the row's progress to the caller. Returns the last, and the seconds since the first token."""
        first_token, claimed = math.inf, 0
        seat: Seat | None = Seat.ORDINARY
        running_seat = Seat.ORDINARY
        while True:
            match await self._inbox.receive():
                case Progress(completion_tokens=answered) as progress:
                    if self.row_phase is RowPhase.PREFILL and (answered or not progress.unfed):
                        self._enter(RowPhase.DECODE)
                    self.answer.write(parts.take(progress))
                    if answered and first_token == math.inf:
                        first_token = anyio.current_time()
                    if progress.finish:
                        return progress, max(anyio.current_time() - first_token, 0)
                    if answered // limits.GROWTH_REPORT > claimed // limits.GROWTH_REPORT:
                        self._others.sizing.send(messages.Grew(self.id, claimed := answered))
                    running_seat = Seat.SLOW if progress.slow else Seat.ORDINARY
                    self._pause_if_unread()
                case messages.CaughtUp():
                    self._enter(RowPhase.DECODE)
                case Fault(_, error):
                    raise error
            if (wanted := None if self.row_phase is RowPhase.PAUSED else running_seat) is not seat:
                self._others.sizing.send(messages.WantSeat(self.id, seat := wanted))

    def _pause_if_unread(self) -> None:
        if self._order.streamed and self.answer.unread >= limits.UNREAD_CHUNKS and self.row_phase is RowPhase.DECODE:
            self._enter(RowPhase.PAUSED)
            self.answer.on_catching_up = lambda: self._inbox.send(messages.CaughtUp())


class _AnswerParts:
    """Sorts a row's progress into what its caller gets: chunks as they come, and their parts for the result."""

    def __init__(self, request: ValidRequest, *, streamed: bool) -> None:
        self.written: list[str] = []
        """All that the grammar saw: the text, and the calls in the model's own format."""
        self.text: list[str] = []
        self.thinking: list[str] = []
        self.logprobs: list[Logprob] = []
        self._reader = request.call_reader()
        self._partial = request.partials() if streamed else None
        self._trims = request.row.thought is not None and isinstance(request.grammar, Unconstrained)
        """Free text loses the whitespace that parts it from the thinking."""
        self._unread_prefill = request.row.prefill_text
        given = request.prefill.lstrip() if self._reader else request.prefill
        self._prefill_left = len(given) if self._unread_prefill else 0
        """The grammar's text starts with the prefill, which the caller has already. So many characters are left out."""
        self._held_thinking = ""
        self._sent_logprobs = 0
        self._ids: dict[int, str] = {}

    def take(self, progress: Progress) -> Chunk | None:
        written, self._unread_prefill = self._unread_prefill + progress.text, ""
        self.written.append(written)
        self.logprobs += progress.logprobs
        text, pieces = self._reader.feed(written) if self._reader else (written, ())
        return self._chunk(text, self._trimmed(progress.thinking), pieces)

    def finish(self, calls: Sequence[ToolCall]) -> tuple[Chunk | None, tuple[ToolCall, ...]]:
        """The last chunk, and the checked calls with the ids that their pieces had."""
        text, pieces = self._reader.finish(calls) if self._reader else ("", ())
        chunk = self._chunk(text, "", pieces, final=True)
        return chunk, tuple(replace(call, id=self._ids[index]) for index, call in enumerate(calls))

    def _trimmed(self, thinking: str) -> str:
        """Drops the whitespace at either end of the whole thinking, so trailing space waits for what follows it."""
        thinking = self._held_thinking + thinking if self.thinking else thinking.lstrip()
        kept = thinking.rstrip()
        self._held_thinking = thinking[len(kept) :]
        return kept

    def _chunk(self, text: str, thinking: str, pieces: Sequence[CallPiece], *, final: bool = False) -> Chunk | None:
        """Returns None if there is nothing to say. Logprobs then wait for the next chunk."""
        text, self._prefill_left = text[self._prefill_left :], max(self._prefill_left - len(text), 0)
        text = text.lstrip() if self._trims and not self.text else text
        if not (text or thinking or pieces or (final and self._sent_logprobs < len(self.logprobs))):
            return None
        self.text += [text] * bool(text)
        self.thinking += [thinking] * bool(thinking)
        self._ids |= {piece.index: piece.id for piece in pieces}
        logprobs, self._sent_logprobs = self.logprobs[self._sent_logprobs :], len(self.logprobs)
        chunk = Chunk(text=text, thinking=thinking, tool_calls=tuple(pieces), logprobs=tuple(logprobs))
        return with_partial(chunk, self._partial(text)) if self._partial else chunk


async def _checked(
    grammar: Grammar | Unconstrained, text: str, source: str | None
) -> tuple[Sequence[ToolCall], dict[str, Span]]:
    """The calls that a finished answer makes, and the places of its quotes. Raises `AnswerError`."""
    if isinstance(grammar, Unconstrained):
        return (), {}
    return await grammar.check(text, source), {} if source is None else await grammar.spans(text, source)


async def _shortest(row: SequenceSpec, grammar: Grammar) -> int:
    """The tokens of the shortest valid answer. Raises `TooFewTokensError` if the row has no room for them."""
    marks = len(row.thought.opening + row.thought.closing) if row.thought else 0
    shortest = await grammar.shortest(row.max_tokens - marks, row.source, row.prefill)
    if shortest + marks <= row.max_tokens:
        return shortest
    if row.asked_tokens == row.max_tokens:
        limit = f"max_tokens is {row.max_tokens}; raise it"
    else:
        limit = f"the prompt leaves room for {row.max_tokens}; shorten it"
    raise TooFewTokensError(f"the shortest valid answer needs {shortest + marks} tokens, but {limit}, or ask for less")
