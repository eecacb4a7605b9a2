"""From a caller's prompt and options to tokens, and to a request that the actors can run."""

import hashlib
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from maskloop import limits
from maskloop.engine.protocol import Progress
from maskloop.errors import ArgumentError, ConstraintError, ContextError
from maskloop.grammar import protocol
from maskloop.grammar.match.answers.confidence import by_option, by_pointer
from maskloop.grammar.protocol import GrammarSpec, SequenceSpec, Thought, Unconstrained, Weight
from maskloop.grammar.spec.constraint import Constraint, resolve
from maskloop.grammar.tools.declarations import Tool, read_tools
from maskloop.grammar.tools.offer import Offer
from maskloop.grammar.tools.reader import Reader
from maskloop.images.tiles import ImageBytes, Tile
from maskloop.images.vision import Blind, Vision
from maskloop.process import throttle
from maskloop.process.threads import SerialThread
from maskloop.runtime.intake import messages
from maskloop.runtime.intake.attachments import Attachments
from maskloop.runtime.intake.images import PlacedImage, PromptImages
from maskloop.runtime.intake.options import Options
from maskloop.runtime.intake.prefill import Prefill, with_markers
from maskloop.runtime.intake.prompt import PromptEncoder, PromptTokenizer, check_utf8
from maskloop.runtime.intake.values import ValueReader
from maskloop.runtime.threads import run_on
from maskloop.sizing.context import answer_room
from maskloop.types import QUOTE_KEYWORD, Confidence, Prompt


@dataclass(frozen=True)
class PreparedRequest(ValueReader):
    row: SequenceSpec
    grammar: GrammarSpec | Unconstrained
    constraint: Constraint | Unconstrained
    """The constraint on an answer that calls no tool."""
    offer: Offer | None = None
    tools: Mapping[str, Tool] = field(default_factory=dict)
    options: Mapping[str, str] = field(default_factory=dict)
    """The options of a choice, keyed by their text in an answer."""
    prefill: str = ""
    images: Sequence[PlacedImage] = ()
    decoding: SerialThread | None = None
    """The thread that decodes images. Requests take turns there, an image at a time."""

    async def tiles(self) -> tuple[Tile, ...]:
        run = partial(run_on, self.decoding) if self.decoding else self._apart
        return tuple([tile for image in self.images for tile in await run(image.tiles)])

    def call_reader(self) -> Reader | None:
        return Reader(self.offer) if self.offer else None

    async def confidence(self, text: str, last: Progress) -> tuple[dict[str, Confidence], dict[str, float] | None]:
        given = len(self.row.prefill_text.encode())
        weights = (Weight(0, 0, given), *last.weights) if given else last.weights  # The caller's own text is certain.
        explain = partial(by_pointer, self.grammar, text, weights, last.wanted, finished=last.finish == "stop")
        fields = await self._apart(explain)
        if not last.scores:
            return fields, None
        probabilities = by_option(list(self.options.values()), last.scores)
        if text in self.options and "" in fields:
            fields[""] = replace(fields[""], probability=probabilities[self.options[text]])
        return fields, probabilities


@dataclass(frozen=True)
class Intake:
    """Validates and tokenises requests. That may be slow, so `IntakeThreads` does it off the event loop."""

    tokenizer: PromptTokenizer
    context: int
    vision: Vision | Blind = Blind()  # noqa: RUF009

    def prepare(self, prompt: Prompt, output: object, options: Options) -> PreparedRequest:
        """Raises `ArgumentError`, `ConstraintError` or `ContextError`."""
        prompt, images = self._open_images(prompt, options)
        context = min(options.get("context") or self.context, self.context)
        if images and images.tokens >= context:
            raise ContextError(
                f"the images take {images.tokens:,} tokens, and the context holds {context:,}; "
                'give fewer, or set image_detail to "low"'
            )
        prompt, prefill = Prefill.split(prompt)
        constraint, tools, offer = self._shapes(prompt, prefill, output, options)
        tokens, begun, thought = self._encode(prompt, images, prefill, constraint, tools, offer, options)
        placed = images.placed(tokens, self.tokenizer.special_ids) if images else ()
        tokens += begun
        if not tokens:
            raise ArgumentError("the prompt is empty")
        if max(tokens) >= self._width:
            raise ArgumentError(f"the prompt holds token {max(tokens)}, which the tokenizer has but the model lacks")

        # A special token has no text for a stop string to match, so it stops the answer by its id.
        stops, special = options.get("stop") or (), self.tokenizer.special_ids
        markers = {token: name.encode() for name, token in offer.markers.items()} if offer else {}
        named = {special[stop]: stop for stop in stops if special.get(stop, self._width) < self._width}
        stop_ids = frozenset(named).difference(markers, thought.opening + thought.closing if thought else ())
        grammar = offer.spec() if offer else constraint.spec if isinstance(constraint, Constraint) else constraint
        free, scope = isinstance(grammar, Unconstrained), _scope(options.get("cache_salt"))
        if not isinstance(grammar, Unconstrained):
            grammar = replace(grammar, scope=scope)
        room, confidence = context - len(tokens), bool(options.get("confidence"))
        max_tokens = answer_room(context, len(tokens), options.get("max_tokens"))
        labels = constraint.options() if isinstance(constraint, Constraint) and not (offer or begun) else {}
        encoded = self._encode_options(labels, room, scored=confidence)
        overrun = 0 if free else max([limits.WANTED_TOKENS if confidence else limits.VALUE_TOKENS, *map(len, encoded)])
        starts_with_space = not options.get("raw") and self.tokenizer.drops_leading_space
        row = SequenceSpec(
            prompt=tuple(tokens),
            max_tokens=max_tokens,
            asked_tokens=options.get("max_tokens"),
            guide=Unconstrained() if free else protocol.GrammarPending(),
            sampling=self._sampling(options),
            stop_strings=tuple(stops),
            stop_ids=stop_ids,
            stop_names={token: named[token] for token in stop_ids},
            drop_leading_space=free and (prefill.text.endswith(" ") if prefill.text else starts_with_space),
            prefill=() if free else tuple(begun),
            prefill_text="" if free else prefill.under_grammar(constraint, offer),
            thought=thought,
            markers=markers,
            closes=not free and options.get("on_limit") == "close",
            options=encoded,
            overrun=min(overrun, room - max_tokens),
            source=_source(grammar, prompt, images, options),
            scope=scope,
            image_bytes=images.nbytes if images else ImageBytes(),
        )
        return PreparedRequest(row, grammar, constraint, offer, tools, labels, prefill.text, placed)

    def tokens(self, prompt: Prompt, output: object, options: Options) -> list[int]:
        """The prompt's tokens, even if they don't fit the context."""
        prompt, images = self._open_images(prompt, options)
        prompt, prefill = Prefill.split(prompt)
        unbounded, shapes = replace(self, context=limits.COUNTED_TOKENS), self._shapes(prompt, prefill, output, options)
        tokens, begun, _ = unbounded._encode(prompt, images, prefill, *shapes, options)
        return tokens + begun

    def count(self, prompt: Prompt, output: object, options: Options) -> int:
        return len(self.tokens(prompt, output, options))

    @property
    def _encoder(self) -> PromptEncoder:
        return PromptEncoder(self.tokenizer, self.context)

    def _open_images(self, prompt: Prompt, options: Options) -> tuple[Prompt, PromptImages | None]:
        """The prompt with a mark in place of each image."""
        prompt = (found := Attachments()).take(prompt, options.get("images") or ())
        return prompt, PromptImages.open(found, self.vision, options.get("image_detail")) if found.images else None

    def _shapes(
        self, prompt: Prompt, prefill: Prefill, output: object, options: Options
    ) -> tuple[Constraint | Unconstrained, dict[str, Tool], Offer | None]:
        constraint = Unconstrained() if output is None else prefill.laid_out(resolve(output))
        tools = read_tools(options.get("tools") or ())
        offer = self._encoder.offer(tools, constraint, options)
        if offer and offer.output and messages.ends_with_results(prompt):
            offer = replace(offer, after_results=True)
        return constraint, tools, offer

    def _encode(
        self,
        prompt: Prompt,
        images: PromptImages | None,
        prefill: Prefill,
        constraint: Constraint | Unconstrained,
        tools: dict[str, Tool],
        offer: Offer | None,
        options: Options,
    ) -> tuple[list[int], list[int], Thought | None]:
        """The tokens before the answer, those of the prefill that begins it, and the thinking that may still come."""
        if options.get("raw") and prefill != Prefill():
            raise ArgumentError("raw=True takes one string and no messages; put the answer's start at its end")
        if prefill.text and not prefill.thinking:  # The answer has begun, so it is too late to think.
            options = options | {"think": False}
        tokens, thought = replace(self._encoder, images=images).encode(prompt, constraint, tools, offer, options)
        thinking, thought = prefill.after_thinking(thought, self._encode_prefill)
        if offer or isinstance(constraint, Constraint):
            markers = offer.markers if offer else {}
            begun = with_markers(prefill.under_grammar(constraint, offer), markers, self._encode_prefill)
        else:
            begun = prefill.as_free_text(self._encode_prefill, after_space=self.tokenizer.drops_leading_space)
        return tokens + thinking, begun, thought

    def _encode_prefill(self, text: str) -> list[int]:
        throttle.spend(8 + len(text) // 32)
        tokens = self.tokenizer.encode_exact(text, self.context) if text else []
        if tokens is None:
            raise ArgumentError(f"the model's tokens can't spell the prefill {text!r:.80}")
        return tokens

    def _encode_options(self, options: Collection[str], room: int, *, scored: bool) -> tuple[tuple[int, ...], ...]:
        """Each option's tokens. Unless all must be `scored`, a choice that is too large or unencodable gets none."""
        if scored:
            return tuple(self._encode_option(option, room) for option in options)
        with suppress(ConstraintError, ContextError):
            return self._encode_options(options, room, scored=True) if len(options) <= limits.SEARCHED_OPTIONS else ()
        return ()

    def _encode_option(self, option: str, room: int) -> tuple[int, ...]:
        throttle.spend(8 + len(option) // 32)
        tokens = self.tokenizer.encode_exact(option, self.context)
        if tokens is None:
            raise ConstraintError(f"the model's tokens can't spell the option {option!r:.80}, so it can't be scored")
        if len(tokens) > room:
            raise ContextError(
                f"scoring the option {option!r:.80} takes {len(tokens):,} tokens, but the prompt leaves room for "
                f"{room:,}; shorten one of them"
            )
        return tuple(tokens)

    @property
    def _width(self) -> int:
        return len(self.tokenizer.vocabulary.tokens)

    def _sampling(self, options: Options) -> protocol.Sampling:
        for token in options.get("logit_bias") or ():
            if not 0 <= token < self._width:
                raise ArgumentError(f"logit_bias names token {token}, but ids run from 0 to {self._width - 1}")
        names = protocol.Sampling.__dataclass_fields__
        given: dict[str, Any] = {name: value for name, value in options.items() if name in names}
        given["seed"] = given.get("seed", secrets.randbits(64)) % 2**64
        return protocol.Sampling(**given)


def _source(
    grammar: GrammarSpec | Unconstrained, prompt: Prompt, images: PromptImages | None, options: Options
) -> str | None:
    """The text that the answer's quotes are pieces of, or None if it has no quotes."""
    if (
        isinstance(grammar, Unconstrained)
        or grammar.kind not in ("schema", "tools")
        or QUOTE_KEYWORD not in grammar.text
    ):
        return None
    if (source := options.get("source")) is None:
        source = "\n".join(turn["content"] for turn in messages.normalised(prompt) if turn["role"] == "user")
        source = images.attachments.without_marks(source) if images else source
    if len(source) > limits.SOURCE_CHARACTERS:
        raise ArgumentError(
            f"the source has {len(source):,} characters, and the limit is {limits.SOURCE_CHARACTERS:,}; "
            "for a long document, use extract"
        )
    check_utf8(source, "the source")
    return source


def _scope(salt: str | None) -> str:
    """Only requests with the same scope share cached prefixes and grammars."""
    return hashlib.blake2b(salt.encode(errors="surrogatepass"), digest_size=16).hexdigest() if salt else ""


class IntakeThreads:
    """Ordinary requests are read on one thread. Larger ones move to others, and take turns with the model."""

    def __init__(self, intake: Intake, model_is_busy: Callable[[], bool]) -> None:
        self._intake = intake
        self._busy = model_is_busy
        self._slices = {SerialThread("intake"): slices for slices in limits.INTAKE_SLICES}
        self._decoding = SerialThread("images") if isinstance(intake.vision, Vision) else None
        self._working: set[SerialThread] = set()

    async def prepare(self, prompt: Prompt, output: object, options: Options) -> PreparedRequest:
        call = partial(self._intake.prepare, prompt, output, options)
        wanted = True
        try:
            for thread in self._slices:
                if prepared := await run_on(thread, partial(self._attempt, thread, call, lambda: wanted)):
                    return replace(prepared, decoding=self._decoding) if prepared.images else prepared
        finally:
            wanted = False
        raise AssertionError("the last thread has no limit")

    def close(self) -> None:
        for thread in filter(None, (*self._slices, self._decoding)):
            thread.close()

    def _attempt(
        self, thread: SerialThread, call: Callable[[], PreparedRequest], wanted: Callable[[], bool]
    ) -> PreparedRequest | None:
        self._working.add(thread)
        try:
            return throttle.within(self._slices[thread], call, lambda: len(self._working) * self._busy(), wanted)
        finally:
            self._working.remove(thread)
