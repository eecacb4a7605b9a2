"""Text to token ids, for any number of threads at once.

Whether a special token's name is read as that token is a mode of the whole tokenizer, which transformers switches for
each call. Threads that shared it would get each other's mode. So there are two tokenizers here, and neither changes
after it is built: the model's own, and a second over the same vocabulary that knows the special tokens only by secret
aliases. To the second, their names are ordinary text.
"""

import math
import re
import secrets
from collections.abc import Mapping

from tokenizers import AddedToken, Tokenizer

from maskloop import limits
from maskloop.errors import ContextError
from maskloop.process import throttle


class Encoder:
    """A method that takes `most` raises `ContextError` for a text that has far more tokens, without reading it all."""

    def __init__(self, own: Tokenizer) -> None:
        own.no_truncation()  # A tokenizer.json may have been saved with these on.
        own.no_padding()
        own.encode_special_tokens = False
        added = own.get_added_tokens_decoder()
        self.special_ids: Mapping[str, int] = {token.content: id_ for id_, token in added.items() if token.special}
        self.special_names = re.compile(
            "|".join(map(re.escape, sorted(self.special_ids, key=len, reverse=True))) or "(?!)"
        )
        secret = secrets.token_hex(12)
        self._aliases = {name: f"<{secret}:{id_}>" for name, id_ in self.special_ids.items()}
        renamed = {
            id_: AddedToken(self._aliases[token.content], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            if token.special
            else token
            for id_, token in added.items()
        }
        self._own, self._aliased = own, Tokenizer(own.model)
        self._aliased.normalizer, self._aliased.pre_tokenizer = own.normalizer, own.pre_tokenizer
        self._aliased.add_tokens(list(renamed.values()))
        self._own_ids = {self._aliased.token_to_id(token.content): id_ for id_, token in renamed.items()}

    def encode(self, text: str, most: float = math.inf, *, add_special_tokens: bool = False) -> list[int]:
        """A special token's name is that token."""
        _check_length(self._own, text, most)
        return _ids(self._own, text, add_special_tokens=add_special_tokens)

    def alias(self, text: str) -> str:
        """The text with each special token written as `encode_plain` knows it."""
        return self.special_names.sub(lambda name: self._aliases[name[0]], text)

    def encode_plain(self, text: str, most: float = math.inf) -> list[int]:
        """A special token's name is text, and its alias is the token."""
        _check_length(self._aliased, text, most)
        return [self._own_ids.get(id_, id_) for id_ in _ids(self._aliased, text)]


def _ids(tokenizer: Tokenizer, text: str, *, add_special_tokens: bool = False) -> list[int]:
    """The batch call lets go of the GIL while it works."""
    (encoding,) = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    return list(encoding.ids)


def _check_length(tokenizer: Tokenizer, text: str, most: float) -> None:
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
