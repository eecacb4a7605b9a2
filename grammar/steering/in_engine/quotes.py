"""Quotes: where the model would leave the source, the piece of the source that it means is written for it.

Masks alone would take the likeliest token that the source has next, and so cut the quote short, or copy some other
phrase. Instead the model finishes its string with no mask. If the source says nearly the same, that piece is the value.
If it doesn't, the model had nothing to quote, and the value is `null`, or is left out of its list.
"""

import codecs
import json
import re
from collections.abc import Iterator

from maskloop import limits
from maskloop.grammar.match.quotes.source import escaped
from maskloop.grammar.steering.in_engine import respelling
from maskloop.grammar.steering.in_engine.alignment import nearest
from maskloop.grammar.steering.in_engine.context import AnswerContext, Ids
from maskloop.grammar.steering.in_engine.free_strings import closing_quote
from maskloop.grammar.steering.in_engine.inquiry import Inquiry, Path, Reconsidering, Revision, WrittenText
from maskloop.grammar.steering.in_engine.respelling import Picks
from maskloop.grammar.steering.in_engine.value import Value

_NOTHING = re.compile(
    r"\W*(?:n/?a|none|null|nil|unknown|unspecified|(?:not|no \w[\w ]*?) "
    r"(?:applicable|available|found|given|known|mentioned|provided|specified|stated)\b.*)?\W*",
    re.IGNORECASE | re.DOTALL,
)
_ESCAPE = re.compile(r'(?:\\u[0-9a-fA-F]{4})+|\\["\\/bfnrt]')
_UNFINISHED_ESCAPE = re.compile(rb"((?:[^\\]|\\u....|\\[^u])*+).*", re.DOTALL)
_NEXT_STRING = re.compile(rb'"\s*(?:,\s*(?:"|\Z)|\Z)')


def requote(context: AnswerContext, value: Value, path: Path) -> Inquiry[tuple[Picks, bool] | None]:
    """The picks for the value that comes nearest to the string that the path begins, and whether it says the same. In
    a list, if nothing comes near, the model's next few strings are tried in its place."""
    kept = _decoded(value.tree.root.text.partition(b'"')[2])
    for index in range(limits.SKIPPED_QUOTES + 1 if value.slot.in_array and not kept else 1):
        path, body = yield from _read_string(context, value, path, index)
        if body is None:
            return None
        end = closing_quote(body)
        said, ends = _decoded(body[:end]), end is not None or not context.piece(path[-1])
        if found := (yield from _write(context, value, said, kept, ends=ends)):
            return found[0], found[1] and not index
        if end is None:
            break
    return None


def _read_string(context: AnswerContext, value: Value, path: Path, index: int) -> Inquiry[tuple[Path, bytes | None]]:
    """Lets the model write on to the end of the value's string, or of the one that many after it. Gives the longer
    path, and that string from its opening mark on, or None if the model writes no such string."""
    written, room = value.tree.root.text, min(len(path) + limits.OWN_QUOTE_TOKENS, context.spec.reach - value.start)

    def body(tokens: Path) -> bytes | None:
        text = (written + context.text(tokens)).partition(b'"')[2]
        for _ in range(index):
            if not (found := _NEXT_STRING.match(text, closing_quote(text) or 0)):
                return None
            text = text[found.end() :]
        return text

    def goes_on(tokens: Path) -> bool:
        text = body(tokens)
        return (
            len(tokens) < room and bool(context.piece(tokens[-1])) and text is not None and closing_quote(text) is None
        )

    path = yield from context.read_ahead(value.start, path, written, goes_on)
    return path, body(path)


def _write(
    context: AnswerContext, value: Value, said: str, kept: str, *, ends: bool
) -> Inquiry[tuple[Picks, bool] | None]:
    """`kept` is the start of `said` that can't be taken back. Unless the string `ends`, the model goes on from it."""
    written, lead, source = value.tree.root.text, value.taken.text.partition(b'"')[0], context.spec.source
    assert source is not None
    is_nothing, pieces = not kept and _NOTHING.fullmatch(said) is not None, list[str | None]()

    def texts() -> Iterator[tuple[bytes, Ids | None]]:
        """It is read where the masks are asked, which keeps the search of the source off the model's thread."""
        near = nearest(said[len(kept) :], source, kept)
        if is_nothing:  # "Not found" may be the source's own words.
            near = [piece for piece in near if _plain(piece).casefold() == _plain(said).casefold()]
        for piece in [*near, kept or None]:
            text = lead + (b"null" if piece is None else b'"' + escaped(piece))
            if text.startswith(written):
                pieces.append(piece)
                yield text[len(written) :], context.classes.quotes if piece and (ends or piece == kept) else None

    if not (found := (yield from respelling.spell(context, value.start, texts()))):
        return None
    if (piece := pieces[found[0]]) is None:
        return found[1], is_nothing
    short, long = sorted(map(_plain, (piece, said)), key=len)
    return found[1], long == short if ends else long.startswith(short)


def _plain(text: str) -> str:
    return " ".join(text.rstrip(" .,;:").split())


def end_list(context: AnswerContext, written: WrittenText, value: Value) -> Reconsidering:
    """A revision that ends a list in place of the item that the value began, if all of that item is still unsent."""
    opening = written.offsets[value.start] - len(value.tree.root.text)
    before = written.between(0, opening).rstrip()
    if not (value.slot.in_array and before.endswith((b"[", b","))):
        return None
    if (keep := written.token_at(len(before) - 1)) < written.floor:
        return None
    kept = before[written.offsets[keep] :].removesuffix(b",")
    if not (found := (yield from respelling.spell(context, keep, [(kept + b"]", None)]))):
        return None
    return Revision(keep, found[1], mark=written.offsets[keep] + len(kept))


def _decoded(body: bytes) -> str:
    """The text of a string's body, which may have bare line breaks, and may end inside a character or an escape."""
    whole = found[1] if (found := _UNFINISHED_ESCAPE.fullmatch(body)) else body
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(whole)
    return _ESCAPE.sub(lambda escape: json.loads(f'"{escape[0]}"'), text)
