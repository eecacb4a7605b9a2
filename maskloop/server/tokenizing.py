"""/tokenize and /detokenize, with the fields of both vLLM and llama.cpp."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, cast

from pydantic import Field, StrictInt

from maskloop import limits
from maskloop.engine.model.tokenizer import Tokenizer
from maskloop.process import throttle
from maskloop.server.bodies import Body, Items, Json
from maskloop.server.counting import paced, prompt_tokens
from maskloop.server.faults import HttpError, invalid
from maskloop.server.openai.completions import ChatMessage, ChatRequest
from maskloop.server.replies import LongArray, SampledPrompt, one_line
from maskloop.server.service import Service


class TokenizeRequest(ChatRequest):
    messages: Annotated[Items[ChatMessage], Field(max_length=limits.MESSAGES)] = Field(default_factory=list)
    prompt: str | None = Field(default=None, description="A text, which gets special tokens such as BOS, as in vLLM.")
    content: str | None = Field(default=None, description="A text, which gets none, as in llama.cpp.")
    add_special_tokens: bool | None = None
    add_special: bool | None = None
    parse_special: bool | None = None
    return_token_strs: bool | None = None
    with_pieces: bool | None = None

    def tokens(self, service: Service) -> Callable[[], Awaitable[list[int]]]:
        """The work of tokenising. A conversation or a `prompt` goes the way that it would if it were answered."""
        texts = [text for text in (self.prompt, self.content) if text is not None]
        if len(texts) + bool(self.messages) != 1:
            raise HttpError(400, "invalid_value", 'the request needs exactly one of "prompt", "content" and "messages"')
        switches = self.pick("add_special_tokens", "add_special")
        adds = any(switches.values()) if switches else self.prompt is not None
        if self.messages:
            if adds:
                raise invalid(
                    max(switches, key=switches.__getitem__), "can't go with a chat template, which adds its own"
                )
            return partial(prompt_tokens, service, self.ask(service))
        if self.tools or self.functions:
            raise invalid("tools", 'need "messages", since only the chat template can show them')
        if adds and self.parse_special is False:
            raise invalid("parse_special", "can be false only if no special tokens are added")
        if adds:
            ask = SampledPrompt(texts[0], self.output(), {"raw": True, "describe": self.describe}, [None])
            return partial(prompt_tokens, service, ask)
        if self.describe:
            raise invalid("describe", "counts a whole prompt, so it needs the special tokens to be added")
        encode = partial(_tokenizer(service).encode_text, reads_special=self.parse_special is not False)
        return partial(paced, service, partial(encode, texts[0], limits.COUNTED_TOKENS), characters=len(texts[0]))


class DetokenizeRequest(Body):
    tokens: Items[Annotated[StrictInt, Field(ge=0, lt=2**32)]]


def tokenize(request: TokenizeRequest, service: Service) -> Callable[[], Awaitable[Json]]:
    """Gives the tokens of a text, or those that a chat completion with the same body would be charged for."""
    find, tokenizer = request.tokens(service), _tokenizer(service)

    async def reply() -> Json:
        tokens = await find()
        listed = LongArray(tokens, partial(_with_piece, tokenizer) if request.with_pieces else one_line)
        names = (
            LongArray(tokens, lambda token: one_line(tokenizer.token_name(token)))
            if request.return_token_strs
            else None
        )
        context = service.runtime.stats().context
        return {"count": len(tokens), "max_model_len": context, "tokens": listed, "token_strs": names}

    return reply


def detokenize(request: DetokenizeRequest, service: Service) -> Callable[[], Awaitable[Json]]:
    """Gives the text of some tokens, with a special token as its name."""
    decode = partial(_text, _tokenizer(service), request.tokens)

    async def reply() -> Json:
        text = await paced(service, decode, characters=len(request.tokens))
        return {"prompt": text, "content": text}

    return reply


def _text(tokenizer: Tokenizer, tokens: list[int]) -> str:
    data = bytearray()
    for index, token in enumerate(tokens):
        throttle.spend()
        if tokenizer.token_name(token) is None:
            raise invalid(f"tokens.{index}", f"is {token}, which is not one of the model's tokens")
        data += _piece(tokenizer, token)
        if len(data) > limits.DETOKENIZED_BYTES:
            raise invalid("tokens", f"spell more than the limit of {limits.DETOKENIZED_BYTES:,} bytes; send fewer")
    return data.decode(errors="replace").removeprefix(" " if tokenizer.drops_leading_space else "")


def _with_piece(tokenizer: Tokenizer, token: int) -> bytes:
    """llama.cpp gives part of a character as a list of its bytes."""
    piece = _piece(tokenizer, token)
    try:
        return one_line({"id": token, "piece": piece.decode()})
    except UnicodeDecodeError:
        return one_line({"id": token, "piece": list(piece)})


def _piece(tokenizer: Tokenizer, token: int) -> bytes:
    """The vocabulary has no bytes for a special token, which is written as its name."""
    table = tokenizer.vocabulary.tokens
    return (table[token] if token < len(table) else b"") or (tokenizer.token_name(token) or "").encode()


def _tokenizer(service: Service) -> Tokenizer:
    return cast(Tokenizer, service.runtime._intake.tokenizer)
