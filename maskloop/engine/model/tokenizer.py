"""The model's tokenizer: prompts to tokens, and the table of token bytes."""

import json
import math
import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import tokenizers
from tokenizers import AddedToken

from maskloop import limits
from maskloop.engine.model.template import Template
from maskloop.errors import ContextError, ModelError
from maskloop.grammar.protocol import Thought, Vocabulary
from maskloop.grammar.tools.history import SHOWN, Message
from maskloop.images.vision import ImageWriter
from maskloop.process import throttle

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    """Wraps mlx-lm's tokenizer for logits of a given `width`. Any number of threads may share it. A method that takes
    `most` raises `ContextError` early for a text that has far more tokens."""

    def __init__(self, inner: Any, width: int) -> None:
        self._inner = inner
        if not hasattr(inner, "backend_tokenizer"):
            raise ModelError("the tokenizer has no tokenizer.json, so the bytes of its tokens are unknown")
        backend = inner.backend_tokenizer
        added = backend.get_added_tokens_decoder()
        self._encoder = Encoder(backend)
        self.special_ids = self._encoder.special_ids

        decoder = json.loads(backend.decoder.__getstate__()) if backend.decoder else {}
        kinds = {step.get("type") for step in decoder.get("decoders", [decoder])}
        if not kinds & {"ByteLevel", "Metaspace", "Replace"}:
            raise ModelError("the tokenizer is neither byte-level BPE nor SentencePiece")
        byte_of = _byte_level_alphabet()
        table: dict[int, bytes] = {}
        for piece, i in backend.get_vocab().items():
            if "ByteLevel" not in kinds:
                byte = _BYTE_TOKEN.fullmatch(piece)
                table[i] = bytes.fromhex(byte[1]) if byte else piece.replace("\u2581", " ").encode()
            elif i not in added and byte_of.keys() >= set(piece):
                table[i] = bytes(byte_of[character] for character in piece)
            else:
                table[i] = piece.encode()
        stop_ids = frozenset(i for i in inner.eos_token_ids if 0 <= i < width)
        pieces = {token.content: i for i, token in added.items() if i < width}
        self._template = Template(inner, pieces, [piece for piece, i in pieces.items() if i in stop_ids])
        self.dialect = self._template.dialect
        if end := self._template.answer_end:
            stop_ids |= {pieces[end]}
        table |= dict.fromkeys([*self.special_ids.values(), *stop_ids], b"")
        tokens, padding_ids = [table.get(i, b"") for i in range(width)], [i for i in range(width) if i not in table]
        self.vocabulary = Vocabulary(tokens=tokens, stop_ids=stop_ids, padding_ids=padding_ids)
        self.longest_token = max(*map(len, table.values()), *map(len, self.special_ids))
        spaced = next((i for i, piece in table.items() if piece[:1] == b" " and piece[1:].isalpha()), None)
        self.drops_leading_space = spaced is not None and not backend.decode([spaced]).startswith(" ")

    def encode_raw(self, text: str, most: float = math.inf) -> list[int]:
        """The caller wrote the whole prompt, so special tokens in it are special."""
        bos = self._inner.bos_token
        return self._encoder.encode(text, most, add_special_tokens=not (bos and text.startswith(bos)))

    def encode_text(self, text: str, most: float, *, reads_special: bool) -> list[int]:
        """The text's tokens, with none added. If it `reads_special`, a special token's name is that token."""
        return (self._encoder.encode if reads_special else self._encoder.encode_plain)(text, most)

    def token_name(self, token: int) -> str | None:
        """The token as tokenizer.json spells it, or None if that has no such id."""
        name: str | None = self._inner.backend_tokenizer.id_to_token(token)
        return name

    def encode_exact(self, text: str, most: float = math.inf) -> list[int] | None:
        """Tokens whose bytes are exactly the text's, if there are any: the tokenizer's own, or else the longest."""
        wanted, table = text.encode(errors="surrogatepass"), self.vocabulary.tokens
        with suppress(TypeError, UnicodeError):  # The tokenizer refuses half a surrogate pair.
            own = self._encoder.encode_plain(text, most)
            if b"".join(table[token] for token in own) == wanted:
                return own
        ids, tokens, start = self.vocabulary.ids, [], 0
        while start < len(wanted):
            pieces = (wanted[start : start + size] for size in range(self.longest_token, 0, -1))
            if (piece := next(filter(ids.__contains__, pieces), None)) is None:
                return None
            tokens.append(ids[piece])
            start += len(piece)
        return tokens

    def encode_chat(
        self,
        messages: list[Message],
        tools: Sequence[Message] | None,
        variables: dict[str, Any],
        most: int,
        *,
        think: bool,
        images: ImageWriter | None = None,
    ) -> tuple[list[int], Thought | None]:
        """The prompt's tokens under the chat template. `tools` is None if the model may call none. A special token's
        name inside a message, a tool or a variable stays text, and ends no turn."""
        marker, encoder = secrets.token_hex(8), self._encoder
        hidden: dict[str, int] = {}

        def stand_in(name: re.Match[str]) -> str:
            return f"{marker}{hidden.setdefault(name[0], len(hidden))}{marker}"

        def hide(value: Any) -> Any:
            if isinstance(value, dict):
                return {hide(key): hide(item) for key, item in value.items()}
            if isinstance(value, list):
                return list(map(hide, value))
            return encoder.special_names.sub(stand_in, value) if isinstance(value, str) else value

        turns = [turn | {key: hide(turn[key]) for key in SHOWN if key in turn} for turn in messages]
        if images and self._template.writes_images_as(images.placeholder):
            turns = [
                turn | {"content": images.as_parts(turn["content"])} if turn["role"] == "user" else turn
                for turn in turns
            ]
        prompt = self._template.prompt(turns, hide(tools), hide(variables), think=think)
        if images:
            prompt = prompt._replace(text=images.written(prompt.text))
        if hidden:
            names, aliased = list(hidden), encoder.alias(prompt.text)
            tokens = encoder.encode_plain(re.sub(rf"{marker}(\d+?){marker}", lambda m: names[int(m[1])], aliased), most)
        else:
            tokens = encoder.encode(prompt.text, most)
        if not prompt.closing:
            return tokens, None
        opening, closing = tuple(encoder.encode(prompt.opening)), tuple(encoder.encode(prompt.closing))
        line_break = tuple(self.encode_exact(prompt.before_closing) or ())
        return tokens, Thought(opening, closing, 0 if prompt.is_unwanted else None, line_break)


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable Latin-1 byte as itself, and the others, in order, from U+0100 on."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    others = (byte for byte in range(256) if byte not in printable)
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}


class Encoder:
    """Text to token ids. A method raises `ContextError` early for a text that has far more than `most` tokens.

    Whether a special token's name is read as that token is a mode of the whole tokenizer, which transformers switches
    for each call. Threads that shared it would get each other's mode. So there are two tokenizers here, and neither
    changes after it is built: the model's own, and a second over the same vocabulary that knows the special tokens
    only by secret aliases. To the second, their names are ordinary text.
    """

    def __init__(self, own: tokenizers.Tokenizer) -> None:
        own.no_truncation()  # A tokenizer.json may have been saved with these on.
        own.no_padding()
        own.encode_special_tokens = False
        added = own.get_added_tokens_decoder()
        self.special_ids: Mapping[str, int] = {token.content: id_ for id_, token in added.items() if token.special}
        longest_first = sorted(self.special_ids, key=len, reverse=True)
        self.special_names = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        secret = secrets.token_hex(12)
        self._aliases = {name: f"<{secret}:{id_}>" for name, id_ in self.special_ids.items()}
        renamed = added | {
            id_: AddedToken(self._aliases[token.content], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            for id_, token in added.items()
            if token.special
        }
        self._own, self._aliased = own, tokenizers.Tokenizer(own.model)
        self._aliased.normalizer, self._aliased.pre_tokenizer = own.normalizer, own.pre_tokenizer
        self._aliased.add_tokens(list(renamed.values()))
        self._own_ids = {self._aliased.token_to_id(token.content): id_ for id_, token in renamed.items()}

    def encode(self, text: str, most: float = math.inf, *, add_special_tokens: bool = False) -> list[int]:
        """Reads a special token's name as that token."""
        _check_length(self._own, text, most)
        return _ids(self._own, text, add_special_tokens=add_special_tokens)

    def alias(self, text: str) -> str:
        """The text with each special token written as `encode_plain` knows it."""
        return self.special_names.sub(lambda name: self._aliases[name[0]], text)

    def encode_plain(self, text: str, most: float = math.inf) -> list[int]:
        """Reads a special token's name as text, and its alias as the token."""
        _check_length(self._aliased, text, most)
        return [self._own_ids.get(id_, id_) for id_ in _ids(self._aliased, text)]


def _ids(tokenizer: tokenizers.Tokenizer, text: str, *, add_special_tokens: bool = False) -> list[int]:
    """Uses the batch call, which lets go of the GIL while it works."""
    (encoding,) = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    return list(encoding.ids)


def _check_length(tokenizer: tokenizers.Tokenizer, text: str, most: float) -> None:
    """Tokenising takes hundreds of bytes for each character, so a text that may be too long is first counted in
    slices. A cut can add tokens, so each slice's count is lowered by more than a cut can add."""
    size, count = limits.PROMPT_SLICE, 0
    if len(text) <= size or len(text.encode()) <= most * limits.TOKEN_BYTES:
        return
    for start in range(0, len(text), size):
        throttle.spend()
        count += max(len(_ids(tokenizer, text[start : start + size])) - limits.PROMPT_CUT_TOKENS, 0)
        if count > most:
            raise ContextError(
                f"the text has over {count:,} tokens in the first {min(start + size, len(text)):,} of its "
                f"{len(text):,} characters, more than fit the context of {most:,}; shorten it"
            )
